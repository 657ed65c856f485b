"""No process, thread, task, descriptor or shared file outlasts a loader, however it ends."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import threading
from collections import Counter

import psutil
import pytest

from tests.promises.datasets import Blocks, Gate, Gated, Trapped, fail, hang
from tests.promises.kit import batches, flat, is_alive, local, output_of, script
from tests.support import leaks
from tests.support.leaks import wait_for

TRAINER = """
    import asyncio, os, pathlib, signal, time
    import aioloader as al

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def spin(index):
        if index:
            pathlib.Path(f"arrived-{{os.getpid()}}").touch()
            sum(range(10**15))  # One call, during which no Python signal handler runs.
        return index

    loader = al.DataLoader(al.ConcatDataset([range(9)]).map(spin), num_workers=2)

    async def train():
        async with loader:
            async for batch in loader:
                pass

    {loop}
"""
LOOPS = {
    "waiting": "for batch in loader: pass",
    "in a step": "for batch in loader: time.sleep(600)",
    "async": "asyncio.run(train())",
}


class Held:
    """What this process holds beyond what it did at first."""

    def __init__(self):
        gc.collect()
        self._before = self._now()

    def __call__(self):
        return sorted(map(str, self._now() - self._before))

    def _now(self):
        # Newer anyio has one pool for the whole process, and ends its idle threads itself.
        threads = [one for one in threading.enumerate() if not hasattr(one, "pool")]
        return Counter([*leaks.descriptors(), *leaks.children(), *threads])


@contextlib.contextmanager
def busy_trainer(folder, loop):
    """Yield a script whose two workers are busy, and the ids of all its descendants."""
    with script(folder, TRAINER.format(loop=LOOPS[loop])) as trainer:
        wait_for(lambda: len(Gate(folder).arrivals()) == 2, 60)
        family = psutil.Process(trainer.pid).children(recursive=True)
        try:
            yield trainer, [process.pid for process in family]
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.slow
def test_with_ends_everything_before_the_next_line():
    held = Held()
    with local(Blocks(100, 1 << 17), num_workers=2) as loader:
        next(iter(loader))
        assert held()
    assert held() == []


@pytest.mark.slow
async def test_async_with_ends_everything_when_its_task_is_cancelled(tmp_path):
    async def train():
        async with local(Trapped(9, {0}, gate), num_workers=1) as loader:
            await anext(aiter(loader))

    gate, held, tasks = Gate(tmp_path), Held(), asyncio.all_tasks()
    training = asyncio.create_task(train())
    while not gate.arrivals():
        await asyncio.sleep(0.005)
    training.cancel()
    await asyncio.wait([training])
    assert (training.cancelled(), held(), asyncio.all_tasks()) == (True, [], tasks)


async def test_closing_ends_the_datasets_coroutines():
    data, tasks = Gated(100, first=1), asyncio.all_tasks()
    async with local(data) as loader:
        steps = aiter(loader)
        await anext(steps)
        await data.reached.wait()
    assert asyncio.all_tasks() == tasks


@pytest.mark.slow
def test_an_error_ends_everything_though_the_loader_is_kept():
    held, loader = Held(), local(Trapped(9, {3}, fail), num_workers=2)
    with pytest.raises(KeyError):
        batches(loader)
    assert held() == []


@pytest.mark.slow
def test_dropping_the_loader_ends_everything_without_the_garbage_collector():
    held = Held()
    gc.disable()
    try:
        for _ in local(Trapped(9, {1}, hang), num_workers=2):
            break
        assert wait_for(lambda: not held())
    finally:
        gc.enable()


async def test_a_break_ends_that_passes_coroutines():
    data, tasks = Gated(100, first=1), asyncio.all_tasks()
    async with local(data) as loader:
        async for _ in loader:
            await data.reached.wait()
            break
        async with asyncio.timeout(10):
            while asyncio.all_tasks() != tasks:
                await asyncio.sleep(0.001)
        data.opened.set()
        assert len([batch async for batch in loader]) == 100


def test_a_sample_left_hanging_by_a_break_does_not_hold_up_the_next_pass(tmp_path):
    gate, keys = Gate(tmp_path), [0, 9]
    with local(Trapped(10, {9}, gate), sampler=keys, num_workers=1) as loader:
        for _ in loader:
            wait_for(gate.arrivals)
            break
        keys[:] = [1, 2, 3]
        assert flat(batches(loader)) == [1, 2, 3]


def test_what_a_worker_started_ends_with_it():
    def start_helper(_):
        return subprocess.Popen(["sleep", "600"]).pid

    with local(range(1), num_workers=1, collate_fn=start_helper) as loader:
        [helper] = loader
        assert is_alive(helper)
    assert wait_for(lambda: not is_alive(helper))


@pytest.mark.parametrize("loop", LOOPS)
def test_ctrl_c_gives_one_traceback_and_leaves_no_process(tmp_path, loop):
    with busy_trainer(tmp_path, loop) as (trainer, family):
        os.killpg(trainer.pid, signal.SIGINT)
        _, errors = trainer.communicate(timeout=10)
        assert not any(map(is_alive, family))
    assert trainer.returncode == -signal.SIGINT
    assert errors.splitlines().count("KeyboardInterrupt") == 1
    # asyncio.run prints the cancellation that it makes of Ctrl-C as well.
    assert errors.count("Traceback") == 1 + (loop == "async")


def test_kill_9_of_the_trainer_takes_its_busy_workers_along(tmp_path):
    with busy_trainer(tmp_path, "waiting") as (trainer, family):
        files = flat(psutil.Process(pid).memory_maps() for pid in [trainer.pid, *family])
        trainer.kill()
        assert wait_for(lambda: not any(map(is_alive, family)), 3)
    assert len(family) == 3
    assert not [file.path for file in files if file.path.startswith("/dev/shm")]


def test_a_script_that_never_closes_its_loader_exits_quietly(tmp_path):
    source = """
        import os, time
        import aioloader as al

        data = al.ConcatDataset([range(9)]).map(lambda at: time.sleep(600 * at) or os.getpid())
        steps = iter(al.DataLoader(data, num_workers=1))
        print(next(steps)[0])
    """
    assert not is_alive(int(output_of(tmp_path, source, PYTHONDEVMODE="1")))
