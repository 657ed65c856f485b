"""Workers that are threads: ``num_workers=0`` and ``start_method="thread"``."""

import asyncio
import random
import threading

import pytest

import aioloader as al
from aioloader._workers import WorkerLost
from aioloader._workers.threads import ThreadBackend
from tests.promises.kit import batches, epoch, flat
from tests.workers.kit import calls

THREADS = {"num_workers": 3, "start_method": "thread"}


class Calls:
    """A program whose tasks are functions."""

    packs_late = False

    def run_together(self, tasks, allocate):
        return []

    def run(self, task, allocate, progress):
        return task()


async def test_cancelling_a_job_leaves_no_earlier_one_waiting_for_ever():
    backend, gate = ThreadBackend(timeout=None), threading.Event()
    await backend.load(Calls())
    try:
        earlier, later = (
            asyncio.create_task(backend.run([gate.wait, int], worker_id=None, retry=False))
            for _ in range(2)
        )
        await asyncio.sleep(0)
        later.cancel()
        await asyncio.wait([later])
        gate.set()
        with pytest.raises(WorkerLost) as lost:
            await asyncio.wait_for(earlier, 30)
        assert lost.value.place is None  # Nobody is blamed, so the job is run again.
    finally:
        backend.close()


def test_threads_work_at_once_and_each_knows_its_id():
    together, started = threading.Barrier(3, timeout=30), []

    def meet(index):
        together.wait()
        return al.get_worker_info().id

    before = random.getstate()
    ids = flat(epoch(calls(meet, 3), worker_init_fn=started.append, **THREADS))
    assert sorted(ids) == sorted(started) == [0, 1, 2]
    assert al.get_worker_info() is None
    assert random.getstate() == before


def test_threads_give_the_batches_that_any_workers_would():
    data = calls(int, 50).random_map(lambda index, rng: index + rng.random())
    assert epoch(data, 4, True, **THREADS) == epoch(data, 4, True)


def test_a_stuck_thread_is_left_behind_and_the_others_go_on():
    gate = threading.Event()
    data = calls(lambda index: gate.wait() if index == 5 else index, 12)
    try:
        with al.DataLoader(data, 2, timeout=0.5, on_error="skip", **THREADS) as loader:
            assert flat(batches(loader)) == [index for index in range(12) if index != 5]
            gate.set()
    finally:
        gate.set()


def test_an_error_in_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError):
        epoch(calls(int), worker_init_fn=lambda worker: 1 / 0, **THREADS)
