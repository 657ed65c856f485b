"""The caller's loop is never blocked, and a blocking step stalls only the user's coroutines."""

import asyncio
import os
import threading

import pytest

import aioloader as al
from tests.promises.datasets import Gate, Logged, Trapped, with_pid
from tests.promises.kit import batches, flat, local, plain
from tests.support.leaks import wait_for


class Where:
    """Notes the loop that reads each sample. Its lock cannot be pickled."""

    def __init__(self):
        self.loops, self.lock = set(), threading.Lock()

    def __len__(self):
        return 6

    async def __getitem__(self, index):
        self.loops.add(asyncio.get_running_loop())
        return index


@pytest.mark.parametrize("slow", ["sample", "sample in a worker", "stream", "len", "filter"])
async def test_the_loop_runs_while_users_code_blocks(tmp_path, slow):
    gate = Gate(tmp_path)

    class SlowLength(Logged):
        def __len__(self):
            gate()
            return 1

    data = {
        "stream": (gate() or 0 for _ in range(1)),
        "len": SlowLength(1),
        "filter": al.ConcatDataset([[0]]).filter(lambda _: gate() or True),
    }.get(slow, Trapped(1, {0}, gate))
    async with local(data, num_workers=int("worker" in slow)) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await asyncio.to_thread(wait_for, gate.arrivals)
        gate.open()  # Only a loop that is free gets here.
        assert plain(await first) == [0]


async def test_batches_are_built_during_a_blocking_step():
    data = Logged(100)
    async with local(data, prefetch_factor=4) as loader:
        steps = aiter(loader)
        for taken in range(1, 10):
            await anext(steps)
            assert wait_for(lambda taken=taken: len(data.reads) >= taken + 4)


async def test_coroutines_run_on_the_callers_loop_and_their_dataset_is_never_pickled():
    where = Where()
    async with local(al.ConcatDataset([where]).map(with_pid), 2, num_workers=1) as loader:
        samples = flat([plain(batch) async for batch in loader])
    assert [index for index, pid in samples if pid != os.getpid()] == list(range(6))
    assert where.loops == {asyncio.get_running_loop()}


async def test_under_plain_for_coroutines_run_on_the_loaders_loop():
    where = Where()
    with local(where, 2) as loader:
        assert flat(batches(loader) + batches(loader)) == [*range(6)] * 2
    assert len(where.loops - {asyncio.get_running_loop()}) == len(where.loops) == 1
