import asyncio
import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import aioloader as al
from aioloader._workers import choice
from tests.support import leaks
from tests.support.server import Server


@contextlib.contextmanager
def processes(method="spawn"):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        yield pool


@pytest.fixture(scope="module")
def process_pool():
    with processes() as pool:
        while len({done.result() for done in [pool.submit(os.getpid) for _ in range(9)]}) < 2:
            list(pool.map(time.sleep, [0.02] * 4))
        yield pool


@pytest.fixture(params=["threads", "processes"])
def executor(request, process_pool):
    with ThreadPoolExecutor(2) as threads:
        yield threads if request.param == "threads" else process_pool


def numbers(rows):
    return al.Subset(range(rows), range(rows))


def values(loader):
    with loader:
        return [value for batch in loader for value in batch.tolist()]


def test_an_executor_gives_the_same_batches(executor, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(200_000).reshape(50, -1))
    rows = al.read_npy(tmp_path / "rows.npy")
    for data in (rows, rows.random_map(lambda row, rng: row + rng.integers(1000))):
        with (
            al.DataLoader(data, 4, True, executor=executor) as loader,
            al.DataLoader(data, 4, True, num_workers=0) as reference,
        ):
            for _ in range(2):
                for batch, expected in zip(loader, reference, strict=True):
                    np.testing.assert_array_equal(batch, expected, strict=True)
                    assert batch.flags.writeable
    assert executor.submit(int).result() == 0


async def test_async_data_and_streams_are_finished_on_the_executor(executor):
    async def fetch(value):
        return value + 1

    async def stream():
        for value in range(9):
            yield value

    for data, start in ((numbers(9).map(fetch), 1), (stream(), 0)):
        async with al.DataLoader(data, 3, collate_fn=sum, executor=executor) as loader:
            assert [batch async for batch in loader] == [n + 3 * start for n in (3, 12, 21)]


@pytest.mark.falls_back("Part of a worker's error")
def test_an_error_keeps_its_type_and_its_sample(executor):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def check(value):
        if value == 7:
            raise Odd("this", "that")
        return value

    with pytest.raises(Odd, match=r"(?s)this and that.*sample 7"):
        values(al.DataLoader(numbers(20).map(check), 4, executor=executor))
    loader = al.DataLoader(numbers(9).map(check), 3, executor=executor, on_error="skip")
    assert values(loader) == [0, 1, 2, 3, 4, 5, 6, 8]
    assert loader.stats().skipped == [7]


def test_timeout_names_the_sample_and_does_not_count_the_queue(executor, tmp_path):
    def wait(value):
        while value == 5 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return value

    data = numbers(8).map(wait)
    try:
        for _ in range(2):
            executor.submit(time.sleep, 0.7)
        loader = al.DataLoader(data, 4, executor=executor, timeout=0.5, on_error="skip")
        assert values(loader) == [0, 1, 2, 3, 4, 6, 7]
        with pytest.raises(TimeoutError, match="sample 5"):
            values(al.DataLoader(data, 4, executor=executor, timeout=0.5))
    finally:
        (tmp_path / "go").touch()


class Counted:
    """Leaves a file in ``folder`` each time that it is unpickled, and another when it goes."""

    def __init__(self, folder):
        self.folder, self.ballast = folder, os.urandom(1 << 20)

    def __setstate__(self, state):
        vars(self).update(state, copy=f"{os.getpid()}-{os.urandom(4).hex()}")
        (self.folder / f"loaded-{self.copy}").touch()

    def __del__(self):
        if hasattr(self, "copy"):
            (self.folder / f"freed-{self.copy}").touch()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.001)
        return os.getpid()


class Weighing(Executor):
    def __init__(self, inner):
        self.inner, self.sizes = inner, []

    def submit(self, fn, /, *args):
        self.sizes.append(len(pickle.dumps(args)))
        return self.inner.submit(fn, *args)


def test_a_persistent_dataset_travels_to_each_worker_once(process_pool, tmp_path):
    scales = Weighing(process_pool)
    data = Counted(tmp_path)
    with al.DataLoader(data, executor=scales, num_workers=2, persistent_workers=True) as loader:
        workers = {int(batch[0]) for _ in range(2) for batch in loader}
    loads = [int(path.name.split("-")[1]) for path in tmp_path.glob("loaded-*")]
    assert sorted(loads) == sorted(workers)
    # A copy cannot be aimed, so now and then one lands on a worker that has it.
    assert sum(size > 1 << 20 for size in scales.sizes) <= 12 < len(scales.sizes)


def test_each_pass_sees_the_dataset_as_it_is_then(executor):
    rows = [1, 2]
    with al.DataLoader(rows, 4, executor=executor) as loader:
        assert [batch.tolist() for batch in loader] == [[1, 2]]
        rows[:] = [3, 4, 5]
        assert [batch.tolist() for batch in loader] == [[3, 4, 5]]


def test_a_worker_forgets_a_closed_loaders_dataset(process_pool, tmp_path):
    values(al.DataLoader(Counted(tmp_path), 10, executor=process_pool))
    loaded = len(list(tmp_path.glob("loaded-*")))

    def forgotten():
        values(al.DataLoader(numbers(20), executor=process_pool))
        return len(list(tmp_path.glob("freed-*"))) == loaded

    leaks.wait_for(forgotten)


def test_many_loaders_share_an_executor(process_pool):
    loaders = [al.DataLoader(range(n, n + 4), executor=process_pool) for n in range(10)]
    steps = [[batch[0] for batch in step] for step in zip(*loaders, strict=True)]
    assert steps == [list(range(n, n + 10)) for n in range(4)]


def test_remote_shards_are_fetched_by_the_workers(process_pool, tmp_path):
    rows = np.arange(1 << 18).reshape(64, -1)
    np.save(tmp_path / "rows.npy", rows)
    with Server(tmp_path) as server:
        data = al.read_npy(server.url("rows.npy"))
        assert len(data) == 64
        loader = al.DataLoader(data, 8, executor=process_pool)
        np.testing.assert_array_equal(values(loader), rows)
    stats = loader.stats()
    assert stats.bytes_fetched >= rows.nbytes - 4096
    loader.save_trace(tmp_path / "trace.json")
    assert '"fetch"' not in (tmp_path / "trace.json").read_text()  # This process has no such track.


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="Forking is for Linux.")
def test_forked_workers_are_fetched_for(tmp_path):
    rows = np.arange(1 << 18).reshape(64, -1)
    np.save(tmp_path / "rows.npy", rows)
    with Server(tmp_path) as server, processes("fork") as pool:
        loader = al.DataLoader(al.read_npy(server.url("rows.npy")), 8, executor=pool)
        np.testing.assert_array_equal(values(loader), rows)


@pytest.mark.slow
def test_a_broken_or_closed_executor_is_an_error_and_not_a_short_epoch():
    with processes() as pool, pytest.raises(BrokenExecutor):
        values(al.DataLoader(numbers(4).map(os._exit), executor=pool))
    with ThreadPoolExecutor(1) as threads:
        pass
    with pytest.raises(RuntimeError, match="shutdown"):
        values(al.DataLoader(range(4), executor=threads))


def test_only_processes_need_a_dataset_that_pickles(process_pool):
    lock = threading.Lock()
    data = numbers(2).map(lambda value: lock.locked() + value)
    with ThreadPoolExecutor(1) as threads:
        assert values(al.DataLoader(data, executor=threads)) == [0, 1]
    with pytest.raises(TypeError, match="must be picklable"):
        values(al.DataLoader(data, executor=process_pool))


async def test_closing_withdraws_the_jobs_in_the_executors_queue():
    built, release = [], threading.Event()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(release.wait, 20)
        async with al.DataLoader(numbers(9).map(built.append), executor=threads) as loader:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(aiter(loader)), 0.05)
        release.set()
    assert built == []


PIPES = {"num_workers": 1, "start_method": "spawn"}


@pytest.fixture
def no_pool(monkeypatch):
    monkeypatch.setattr(choice, "_obstacle", lambda: "the test forbids it")
    monkeypatch.setattr(choice, "_warned_of_fallback", True)


@pytest.mark.slow
def test_the_fallback_restarts_workers_and_finds_the_sample_that_kills(no_pool, caplog):
    def fragile(value):
        print("This must stay out of the replies.")
        return os._exit(3) if value == 150 else value

    loader = al.DataLoader(numbers(200).map(fragile), 2, on_error="skip", **PIPES)
    assert values(loader) == [value for value in range(200) if value != 150]
    assert (loader.stats().skipped, loader.stats().restarts) == ([150], 3)
    assert "Worker 0 exited with code 3" in caplog.text


def test_the_fallback_kills_a_stuck_worker(no_pool):
    data = numbers(8).map(lambda value: time.sleep(3600) if value == 5 else value)
    with pytest.raises(TimeoutError, match="sample 5"):
        values(al.DataLoader(data, 2, timeout=0.6, **PIPES))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_fallback_leaves_a_pass_early_and_delivers_the_next_whole(no_pool, persistent):
    data = numbers(6).map(lambda value: np.full(1 << 20, value, np.uint8))
    with al.DataLoader(data, 1, persistent_workers=persistent, **PIPES) as loader:
        next(iter(loader))
        loader.set_epoch(1)
        assert [np.unique(batch).tolist() for batch in loader] == [[value] for value in range(6)]
        assert loader.stats().restarts == 0


def test_the_fallback_raises_what_worker_init_fn_raised(no_pool):
    with pytest.raises(ZeroDivisionError):
        values(al.DataLoader(range(8), worker_init_fn=lambda worker: 1 / worker, **PIPES))


def script(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return [sys.executable, "-W", "error", folder / "train.py"]


def test_another_platform_needs_no_main_guard_and_nothing_of_linux(tmp_path):
    command = script(
        tmp_path,
        """
        import asyncio, os, subprocess, sys
        import numpy as np

        print("started")
        sys.platform = "darwin"
        for name in ("memfd_create", "fork", "sched_getaffinity", "posix_fadvise", "pidfd_open"):
            vars(os).pop(name, None)
        import aioloader as al

        np.save("rows.npy", np.arange(40))
        data = al.read_npy("rows.npy").random_map(lambda row, rng: row + rng.random())
        stamped = data.map(lambda row: (row, os.getpid(), al.get_worker_info().num_workers))
        expected = np.concatenate(list(al.DataLoader(data, 4, True, num_workers=0)))
        for method in (None, "spawn"):
            batches = list(al.DataLoader(stamped, 4, True, num_workers=2, start_method=method))
            rows, pids, sizes = map(np.concatenate, zip(*batches))
            assert (rows == expected).all() and set(sizes) == {2}
            assert (os.getpid() in pids) == (method is None)
        names = ("forking", "spawning", "forkserver")
        linux = {f"aioloader._workers.processes.{name}" for name in names}
        assert not linux & set(sys.modules)
        """,
    )
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n", "")


def test_the_fallbacks_busy_workers_end_with_a_killed_parent(tmp_path):
    command = script(
        tmp_path,
        """
        import os, time, warnings
        del os.fork
        warnings.filterwarnings("ignore", "Workers cannot use shared memory")
        import aioloader as al

        def hang(value):
            open(f"busy-{os.getpid()}", "w").close()
            time.sleep(60)

        data = al.Subset(range(4), [0]).map(hang)
        list(al.DataLoader(data, num_workers=1, start_method="spawn"))
        """,
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as parent:
        (busy,) = leaks.wait_for(lambda: list(tmp_path.glob("busy-*")), 30)
        worker = psutil.Process(int(busy.name.split("-")[1]))
        parent.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        leaks.wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    assert not list(tmp_path.glob("aioloader-*"))
