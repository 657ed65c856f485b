"""Workers that are threads: ``num_workers=0`` and ``start_method="thread"``."""

import asyncio
import threading

import pytest

from aioloader._workers import WorkerLost
from aioloader._workers.thread import ThreadBackend


class Calls:
    """A program whose tasks are functions."""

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
