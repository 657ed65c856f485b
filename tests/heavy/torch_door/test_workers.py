import asyncio
import contextlib
import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from aioloader import ArrayDataset, WorkerError, read_npy
from aioloader.torch import DataLoader
from tests.heavy.torch_door.support import Calls, ids
from tests.support import leaks
from tests.support.server import Server

FORK = multiprocessing.get_context("fork")


def mapping_of(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line
    return None


@pytest.mark.parametrize("persistent", [False, True])
def test_only_fresh_workers_see_a_change_between_epochs(persistent):
    dataset = [1, 2]
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
    first = iter(loader)
    dataset[0] = 5
    assert ids(first) == [[1, 2]]
    assert ids(loader) == [[1, 2] if persistent else [5, 2]]


def test_a_dataset_that_needs_fork_works(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(40)))
    lock, reads, queue = threading.Lock(), FORK.Value("i"), FORK.Queue()
    with open(tmp_path / "bytes", "rb") as file, FORK.Manager() as manager:
        cache = manager.dict({index: index for index in range(40)})

        def read(index):
            with lock, reads.get_lock():
                reads.value += 1
            queue.put(index)
            return os.pread(file.fileno(), 1, cache[index])[0]

        assert ids(DataLoader(Calls(40, read), 20, num_workers=2)) == ids(
            torch.arange(40).split(20)
        )
    assert reads.value == 40
    assert sorted(queue.get(timeout=5) for _ in range(40)) == list(range(40))


def test_a_break_lets_workers_release_the_locks_they_share():
    lock, holding = FORK.Lock(), FORK.Event()

    def read(index):
        if index == 1:
            with lock:
                holding.set()
                time.sleep(0.1)
        return index

    batches = iter(DataLoader(Calls(9, read), num_workers=1))
    assert holding.wait(10)
    del batches
    assert lock.acquire(timeout=10)


def test_shared_state_outweighs_spawn_with_a_warning():
    shared = torch.zeros(2).share_memory_()
    dataset = Calls(2, lambda index: shared[index].add_(1))
    with pytest.warns(UserWarning, match="workers are forked"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    assert shared.tolist() == [1, 1]


def test_remote_data_that_this_process_has_read_is_read_by_workers_too(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(600_000).reshape(4, -1))
    with Server(tmp_path) as server:
        dataset = read_npy(server.url("rows.npy"))
        assert len(dataset) == 4
        assert [batch[0, 0] for batch in DataLoader(dataset, num_workers=1)] == [
            *range(0, 600_000, 150_000)
        ]


def test_without_workers_plain_for_stays_on_the_calling_thread():
    loader = DataLoader(Calls(2, lambda _: threading.get_ident()), None)
    assert set(loader) == {threading.get_ident()}


@pytest.mark.parametrize("make", [np.full, torch.full])
def test_large_tensors_are_views_of_slots_that_are_used_again(make):
    loader = DataLoader(Calls(80, lambda index: make((30_000,), index)), 2, num_workers=2)
    addresses = set()
    for _ in range(3):
        for batch in loader:
            assert "aioloader-batches" in mapping_of(batch)
            addresses.add(mapping_of(batch).split()[0])
    assert len(addresses) < 20


@pytest.mark.parametrize("make", [np.full, torch.full])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_kept_view_outlives_later_batches_and_the_loader(make, workers):
    loader = DataLoader(Calls(24, lambda index: make((300_000,), index)), 2, num_workers=workers)
    kept = [batch[1, 5:] for step, batch in enumerate(loader) if step % 3 == 0]
    for batch in loader:
        batch.zero_()
    del loader
    assert [view.unique().tolist() for view in kept] == [[1], [7], [13], [19]]


def test_a_collate_fn_may_keep_what_default_collate_gave_it():
    history = []

    def with_first(samples):
        history.append(data.default_collate(samples))
        return history[-1], history[0]

    dataset = Calls(30, lambda index: torch.full((30_000,), index))
    for step, (now, first) in enumerate(DataLoader(dataset, num_workers=1, collate_fn=with_first)):
        assert (now.unique().item(), first.unique().item()) == (step, 0)


def dies_once_at(culprit, tmp_path):
    def read(index):
        if index == culprit and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    return read


@pytest.mark.parametrize("persistent", [False, True])
def test_a_dead_workers_batches_are_built_again(persistent, tmp_path):
    dataset = Calls(300, dies_once_at(201, tmp_path))
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
    assert ids(loader) == ids(loader) == ids(torch.arange(300).split(2))
    assert (tmp_path / "died").exists()


def test_a_sample_that_always_kills_is_an_error_that_names_its_batch():
    loader = DataLoader(Calls(8, lambda index: index != 5 or os._exit(3)), 2, num_workers=2)
    with pytest.raises(RuntimeError, match=r"code 3.*starts with sample 4") as raised:
        list(loader)
    assert isinstance(raised.value, WorkerError)


@pytest.mark.parametrize("culprit", [0, 5])
def test_a_dead_worker_of_a_stream_raises_and_the_next_epoch_is_whole(culprit, tmp_path):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(dies_once_at(culprit, tmp_path), range(8))

    loader = DataLoader(Stream(), None, num_workers=1, persistent_workers=True)
    with pytest.raises(WorkerError, match="SIGKILL"):
        list(loader)
    assert list(loader) == list(range(8))


def test_a_dead_worker_of_a_dataset_with_a_state_raises_and_a_resume_is_exact(tmp_path):
    class Totals:
        total = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.total += dies_once_at(2, tmp_path)(index)
            return self.total

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    loader, seen = DataLoader(Totals(), None, num_workers=1), []
    with pytest.raises(WorkerError, match="own state"):
        seen.extend(loader)
    loader.load_state_dict(loader.state_dict())
    assert [*seen, *loader] == [0, 1, 3, 6]


def test_an_error_in_worker_init_fn_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError, match="DataLoader worker process 0"):
        list(DataLoader(range(4), num_workers=2, worker_init_fn=lambda worker: 1 / worker))


async def test_a_timeout_raises_and_loses_nothing():
    gate = FORK.Event()
    batches = iter(DataLoader(Calls(1, lambda _: gate.wait()), None, num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(batches)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        await anext(batches)
    batches._timeout = 0
    gate.set()
    assert list(batches) == [True]


@pytest.mark.parametrize("workers", [0, 2])
async def test_a_cancelled_wait_loses_no_batch_and_tasks_may_share_an_iterator(workers):
    gate = FORK.Event()
    batches = aiter(DataLoader(Calls(21, lambda at: gate.wait() * at), None, num_workers=workers))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(batches), 0.05)
    gate.set()
    assert await anext(batches) == 0

    async def drain():
        return [batch async for batch in batches]

    shares = await asyncio.gather(drain(), drain(), drain())
    assert sorted(itertools.chain(*shares)) == list(range(1, 21))


class Pinnable:
    def __init__(self, samples):
        self.thread = None

    def pin_memory(self):
        self.thread = threading.get_ident()
        return self


def test_with_an_accelerator_pinning_is_off_the_consumers_thread(monkeypatch):
    devices = []
    stand_ins = {
        "is_available": lambda: True,
        "current_accelerator": lambda: types.SimpleNamespace(type="cuda"),
        "current_device_index": lambda: 3,
        "set_device_index": devices.append,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    if torch.__version__ < "2.7":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    batches = list(DataLoader(range(4), num_workers=1, collate_fn=Pinnable, pin_memory=True))
    assert not {batch.thread for batch in batches} & {None, threading.get_ident()}
    assert set(devices) == {3}


def test_workers_are_gone_when_the_epoch_ends():
    before = leaks.children()
    loader = DataLoader(range(4), num_workers=2)
    assert len(list(loader)) == 4
    assert leaks.children() <= before


def test_a_script_can_end_persistent_workers_as_it_did_in_torch():
    before = leaks.children()
    loader = DataLoader(range(8), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    loader._iterator._shutdown_workers()
    assert leaks.children() <= before
    assert list(batches) == []
    assert ids(loader) == [[index] for index in range(8)]
    loader._iterator._shutdown_workers()


def test_a_worker_knows_that_it_is_a_child_of_the_script():
    def parent(_):
        process = multiprocessing.parent_process()
        return [process.name, process.pid, process.is_alive()]

    expected = [[multiprocessing.current_process().name, os.getpid(), True]]
    assert list(DataLoader(Calls(1, parent), None, num_workers=1)) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_must_be_awaited_is_sent_to_the_loader_that_can(workers):
    class Awaited(Calls):
        async def __getitem__(self, index):
            return index

    for dataset in (Awaited(2, None), ArrayDataset(np.arange(2)).map(asyncio.sleep)):
        with pytest.raises(TypeError, match=r"Use aioloader\.DataLoader"):
            iter(DataLoader(dataset, num_workers=workers))


def test_a_pass_that_raised_ends_without_a_garbage_collection():
    batches = iter(DataLoader(Calls(8, lambda index: 1 / index), num_workers=1))
    alive = weakref.ref(batches)
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            list(batches)
        del batches
        assert alive() is None
    finally:
        gc.enable()


def test_a_loader_that_has_run_can_be_copied_and_pickled():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    expected = ids(loader)
    assert ids(copy.deepcopy(loader)) == ids(pickle.loads(pickle.dumps(loader))) == expected


def test_without_torch_the_import_names_the_install_command():
    code = "import sys; sys.modules['torch'] = None; import aioloader.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install torch" in done.stderr
