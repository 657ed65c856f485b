import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import aioloader.mindspore as ds
from aioloader._formats.mindrecord import MindRecordNode
from aioloader.mindspore import _placement
from tests.mindspore_door.sets import epochs, ids


def test_each_loop_is_an_epoch_and_one_too_many_raises(plain):
    rows = plain.create_tuple_iterator(["label", "id"], num_epochs=2, output_numpy=True)
    assert next(rows) == [2, 0]
    assert [len(list(rows)), len(list(rows))] == [9, 10]
    with pytest.raises(RuntimeError, match="2 epochs"):
        next(rows)


async def test_async_for_gives_what_for_gives(ten):
    ds.config.set_seed(3)
    dataset = ds.MindDataset(ten, ["id"]).shuffle(3).batch(4).repeat(2)
    rows = dataset.create_dict_iterator(output_numpy=True)
    drawn = [[row["id"].tolist() async for row in rows] for _ in range(2)]
    assert drawn == await asyncio.to_thread(epochs, dataset, 2)
    assert [batch.tolist() async for (batch,) in dataset] == drawn[0]


@pytest.mark.parametrize("stage", [lambda d: d, lambda d: d.skip(0)])
async def test_a_blocked_map_stalls_no_task_and_a_cancelled_wait_loses_no_row(plain, stage):
    entered, released = threading.Event(), threading.Event()
    rows = aiter(stage(plain).map(lambda n: (entered.set(), released.wait(20), n)[2]))
    waiting = asyncio.create_task(anext(rows))
    await asyncio.to_thread(entered.wait)
    waiting.cancel()
    await asyncio.wait([waiting])
    released.set()
    assert [row[0] async for row in rows] == list(range(10))


async def test_an_error_reaches_async_for_and_ends_the_iterator(plain):
    rows = aiter(plain.skip(0).map(lambda n: 1 // int(n - 1), num_parallel_workers=1))
    assert (await anext(rows))[0] == -1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        await anext(rows)
    with pytest.raises(RuntimeError, match="stopped or failed"):
        await anext(rows)


@pytest.mark.parametrize(
    "stage",
    [
        lambda d: d.repeat(),
        lambda d: d.sync_wait("never"),
        lambda d: d.take(1) + d.repeat().filter(lambda *_: False),
    ],
)
def test_a_dropped_iterator_stops_its_thread(plain, stage):
    before = set(threading.enumerate())
    rows = iter(stage(plain))
    next(rows)
    started = {t for t in threading.enumerate() if t.name == "aioloader-mindspore"} - before
    del rows
    for thread in started:
        thread.join(20)
    assert started
    assert not any(thread.is_alive() for thread in started)


async def test_aclose_waits_for_the_row_at_hand_and_stalls_no_task(plain):
    entered, released, threads = threading.Event(), threading.Event(), set()

    def hold_the_second(number):
        threads.add(threading.current_thread())
        if number == 1:
            entered.set()
            assert released.wait(20)
        return number

    dataset = plain.skip(0).map(hold_the_second, num_parallel_workers=1)
    async with contextlib.aclosing(aiter(dataset)) as rows:
        assert (await anext(rows))[0] == 0
        await asyncio.to_thread(entered.wait)
        asyncio.get_running_loop().call_soon(released.set)
    assert released.is_set()
    assert [thread.is_alive() for thread in threads] == [False]
    with pytest.raises(RuntimeError, match="stopped"):
        await anext(rows)


async def test_aclose_may_come_before_the_first_row_and_twice(plain):
    rows = aiter(plain)
    await rows.aclose()
    await rows.aclose()
    with pytest.raises(RuntimeError, match="stopped"):
        await anext(rows)


def test_a_plain_batch_is_gathered_by_column(plain, monkeypatch):
    monkeypatch.delattr(MindRecordNode, "read_rows")
    assert ids(plain.project(["id"]).rename("id", "n").batch(6), "n")[1] == [6, 7, 8, 9]


@pytest.mark.slow
def test_a_large_set_is_read_by_workers_in_the_same_order(ten, monkeypatch):
    ds.config.set_seed(42)
    dataset = ds.MindDataset(ten, ["id"])
    wanted = epochs(dataset.batch(4), 2), ids(dataset.zip(dataset.rename("id", "twin")), "twin")
    monkeypatch.setattr(_placement, "POOL_ROWS", 1)
    monkeypatch.delattr(MindRecordNode, "gather")  # Only this process loses it.
    assert epochs(dataset.batch(4), 2) == wanted[0]
    assert ids(dataset.zip(dataset.rename("id", "twin")), "twin") == wanted[1]


@pytest.mark.slow
def test_workers_stay_up_until_their_map_changes(plain):
    state = SimpleNamespace(shift=0)
    dataset = plain.map(
        lambda n: (n + state.shift, os.getpid(), 1 // int(n - 9 + state.shift)),
        output_columns=["id", "pid", "_"],
        num_parallel_workers=1,
        python_multiprocessing=True,
    )
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ids(dataset)
    state.shift = 10
    (worker,) = set(ids(dataset, "pid"))
    assert worker != os.getpid()
    assert set(ids(dataset, "pid")) == {worker}
    state.shift = 20
    assert ids(dataset) == list(range(20, 30))


SETTINGS = {"scale": 1}


def scaled(number):
    return number * SETTINGS["scale"] + int(os.environ.get("DOOR_SHIFT", "0"))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")
@pytest.mark.slow
def test_worker_processes_see_what_the_program_set_before_each_iterator(plain, monkeypatch):
    dataset = plain.map(scaled, "id", num_parallel_workers=1, python_multiprocessing=True)
    monkeypatch.setitem(SETTINGS, "scale", 10)
    assert ids(dataset)[:3] == [0, 10, 20]
    monkeypatch.setenv("DOOR_SHIFT", "1")
    assert ids(dataset)[:3] == [1, 11, 21]


def test_values_are_numpy_and_mindspore_is_never_imported(ten):
    script = f"""if True:
        import sys, aioloader.mindspore as ds
        for number, *_ in ds.MindDataset({ten!r}).repeat():
            print(type(number).__name__, "mindspore" in sys.modules)
            break
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{np.ndarray.__name__} False\n", "")


def test_a_stalled_consumer_bounds_the_rows_made_and_then_gets_them_all(plain):
    made = []
    dataset = plain.project("id").repeat(4)
    dataset = dataset.map(lambda n: made.append(n) or np.zeros(9 << 20, "u1"), None, None, 1)
    for taken, _ in enumerate(dataset, 1):
        assert len(made) <= taken + 4
    assert taken == 40


async def test_waits_that_time_out_at_once_still_get_every_row(plain):
    rows, seen = aiter(plain), []
    while len(seen) < 10:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                seen.append((await anext(rows))[0])
    assert seen == list(range(10))
