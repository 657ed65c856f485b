"""The promises about cancelling and cleaning up, for packed and mixed data."""

import asyncio
import gc
import tempfile
import threading

import pytest

import aioloader as al
from tests.packing.kit import documents, job, rows_of
from tests.promises.kit import local, saved


def mixed(tokenize=list, lengths=(5, 0, 12, 3) * 5):
    sources = {"a": documents(lengths).map(tokenize), "b": documents(lengths, 1)}
    return al.mix({name: one.pack(8) for name, one in sources.items()}, {"a": 2, "b": 1})


async def test_a_wait_that_is_cancelled_during_tokenising_loses_nothing():
    loop, began, allowed = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def tokenize(ids):
        loop.call_soon_threadsafe(began.set)
        allowed.wait(60)
        return ids

    async with local(mixed(tokenize), 2) as loader:
        batches = aiter(loader)
        waiting = asyncio.ensure_future(anext(batches))
        await began.wait()  # The caller's loop runs while the map blocks.
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        state = saved(loader)
        allowed.set()
        steps = [sorted(rows_of(await anext(batches))) for _ in range(3)]
    assert steps == job(mixed(), 2, steps=3)[0] == job(mixed(), 2, steps=3, state=state)[0]


@pytest.mark.slow
def test_the_temporary_cache_goes_with_its_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with local(mixed(), 2) as loader:
        next(iter(loader))
    assert list(tmp_path.iterdir())
    del loader
    gc.collect()
    assert not list(tmp_path.iterdir())
