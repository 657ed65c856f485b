import asyncio
import json
import os
import signal
import threading
import time

import anyio
import numpy as np
import pyarrow as pa
import pytest

import aioloader as al
from tests.service.datasets import until


class Gated:
    """Doubles each request once the gate is open, and lists its batches."""

    def __init__(self):
        self.gate, self.batches = asyncio.Event(), []

    async def __call__(self, requests):
        self.batches.append(list(requests))
        await self.gate.wait()
        return [2 * request for request in requests]


def start(batcher, requests):
    return [asyncio.create_task(batcher.submit(request)) for request in requests]


async def outcomes(batcher, requests):
    return await asyncio.gather(*start(batcher, requests), return_exceptions=True)


async def test_a_batch_is_cut_when_the_function_is_free():
    model = Gated()
    async with al.Batcher(model, 3) as batcher:
        asked = start(batcher, [0])
        await until(lambda: model.batches)
        for number in range(1, 5):
            asked += start(batcher, [number])
            await asyncio.sleep(0.001)
        assert batcher.stats()["queued"] == 4
        model.gate.set()
        assert await asyncio.gather(*asked) == [0, 2, 4, 6, 8]
    assert model.batches == [[0], [1, 2, 3], [4]]
    stats = batcher.stats()
    assert json.loads(json.dumps(stats)) == stats
    assert (stats["answered"], stats["batches"], stats["pending"]) == (5, 3, 0)
    assert stats["batch_size"] == {"mean": 5 / 3, "p50": 1, "p90": 3, "p99": 3, "max": 3}
    assert 0 < stats["latency"]["p50"] <= stats["latency"]["max"]


async def test_max_wait_holds_a_batch_until_it_is_full_or_the_time_is_over():
    model = Gated()
    model.gate.set()
    async with al.Batcher(model, 2, max_wait=float("inf")) as batcher:
        (first,) = start(batcher, [1])
        await asyncio.sleep(0.01)
        assert (await batcher.submit(2), await first) == (4, 2)
        (last,) = start(batcher, [3])
    assert (model.batches, last.result()) == ([[1, 2], [3]], 6)
    async with al.Batcher(model, 2, max_wait=0.03) as batcher:
        await batcher.submit(4)
    assert batcher.stats()["latency"]["max"] >= 0.03


def test_plain_functions_never_block_the_loop(run_unblocked):
    threads = set()

    def model(requests):
        threads.add(threading.current_thread())
        time.sleep(0.001)
        return np.array(requests) + 1

    async def main():
        async with al.Batcher(model, 2, prepare=abs, num_workers=1) as batcher:
            return await outcomes(batcher, range(-5, 0))

    assert run_unblocked(main) == [6, 5, 4, 3, 2]
    assert len(threads) == 1


@pytest.mark.parametrize("error", [KeyError, StopIteration, asyncio.CancelledError, SystemExit])
@pytest.mark.falls_back("A batch of requests failed")
async def test_a_bad_request_fails_alone(error):
    def model(requests):
        if 1 in requests:
            raise error
        return requests

    async with al.Batcher(model, 4) as batcher:
        first, bad, last = await outcomes(batcher, range(3))
        (alone,) = await outcomes(batcher, [1])
        assert (first, last, await batcher.submit(5)) == (0, 2, 5)
    assert type(bad) is type(alone) is (KeyError if error is KeyError else RuntimeError)
    assert (batcher.stats()["failed"], batcher.stats()["failed_batches"]) == (2, 1)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ([0], "1 answers"),
        ({"a": 0, "b": 1}, "a dict"),
        (None, "a NoneType"),
        ("ab", "a str"),
        ({0, 1}, "a set"),
        (pa.table({"a": [0, 1], "b": [0, 1]}), "a Table"),
    ],
)
async def test_answers_that_do_not_match_fail_their_batch(result, words):
    async with al.Batcher(
        lambda requests: result if len(requests) == 2 else requests, 2
    ) as batcher:
        first, second, third = await outcomes(batcher, range(3))
    assert f"fn returned {words} for 2 requests" in str(first) == str(second)
    assert third == 2


async def test_a_cancelled_request_leaves_its_batch_and_frees_its_place():
    model = Gated()
    async with al.Batcher(model, 2, max_pending=4) as batcher:
        asked = start(batcher, range(4))
        await until(lambda: model.batches)
        with pytest.raises(asyncio.QueueFull):
            await batcher.submit(9)
        asked[0].cancel()
        asked[2].cancel()
        asked += start(batcher, [4])
        model.gate.set()
    assert model.batches == [[0, 1], [3, 4]]
    assert [task.result() for task in asked if not task.cancelled()] == [2, 6, 8]
    assert (batcher.stats()["cancelled"], batcher.stats()["refused"]) == (2, 1)


async def test_leaving_answers_what_is_pending_even_in_a_cancelled_scope():
    with anyio.CancelScope() as scope:
        async with al.Batcher(list, 2, prepare=abs, num_workers=0) as batcher:
            asked = start(batcher, range(-5, 0))
            scope.cancel()
    assert [task.result() for task in asked] == [5, 4, 3, 2, 1]
    with pytest.raises(RuntimeError, match="not open"):
        await batcher.submit(0)
    async with batcher:
        assert await batcher.submit(-1) == 1


async def test_cancelling_the_drain_fails_what_is_pending():
    model, asked = Gated(), []

    async def serve():
        async with al.Batcher(model, 1) as batcher:
            asked.extend(start(batcher, range(2)))

    serving = asyncio.create_task(serve())
    await until(lambda: model.batches)
    serving.cancel()
    await asyncio.wait([serving, *asked])
    assert serving.cancelled()
    assert all("was stopped" in str(task.exception()) for task in asked)


async def test_a_request_that_fails_or_kills_in_prepare_fails_alone():
    def prepare(request):
        if request == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(50_000, int(request)), os.getpid()

    async with al.Batcher(list, 4, prepare=prepare, num_workers=2) as batcher:
        requests = ["1", "kill", "two", threading.Lock(), *range(20)]
        first, killer, bad, unpicklable, *rest = await outcomes(batcher, requests)
    assert [set(array.tolist()) for array, _ in [first, *rest]] == [{n} for n in [1, *range(20)]]
    assert first[1] != os.getpid()
    assert isinstance(killer, al.WorkerError)
    assert "SIGKILL" in str(killer)
    assert "on_error" not in str(killer)
    assert isinstance(bad, ValueError)
    assert "pickle" in str(unpicklable)


@pytest.mark.parametrize("workers", [0, 1])
async def test_an_exit_in_prepare_fails_its_request_and_not_the_service(workers):
    def prepare(request):
        if isinstance(request, type):
            raise request
        return request

    errors = [SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError]
    async with al.Batcher(list, 4, prepare=prepare, num_workers=workers) as batcher:
        *failed, last = await outcomes(batcher, [*errors, 7])
    assert list(map(str, failed)) == [f"prepare raised {error()!r}." for error in errors]
    assert last == 7


async def test_cancelling_a_request_that_hangs_in_prepare_frees_its_worker(tmp_path):
    def prepare(seconds):
        (tmp_path / str(seconds)).touch()
        time.sleep(seconds)
        return seconds

    async with al.Batcher(list, 4, prepare=prepare, num_workers=1) as batcher:
        (hung,) = start(batcher, [3600])
        await until((tmp_path / "3600").exists)
        hung.cancel()
        assert await batcher.submit(0) == 0


async def test_mistakes_are_refused_early():
    with pytest.raises(TypeError, match="prepare must be a plain function"):
        al.Batcher(list, 2, prepare=Gated())
    for name in ("batch_size", "max_wait", "max_pending", "num_workers"):
        with pytest.raises(ValueError, match=name):
            al.Batcher(list, **{"batch_size": 1, name: -1})
    async with al.Batcher(list, 2) as batcher:
        with pytest.raises(RuntimeError, match="open already"):
            await batcher.__aenter__()
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, batcher.submit(0))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        list,
        lambda rows: [{"vector": row} for row in rows],
        lambda rows: [row.data for row in rows],
    ],
    ids=["array", "rows", "dicts", "buffers"],
)
@pytest.mark.parametrize("awaited", [False, True])
async def test_callers_keep_their_answers_when_the_model_reuses_its_output(wrap, awaited):
    output = np.zeros((2, 3))

    def model(requests):
        output[:] = np.array(requests)[:, None]
        return wrap(output)

    async def remote_model(requests):
        return model(requests)

    async with al.Batcher(remote_model if awaited else model, 2) as batcher:
        answers = await outcomes(batcher, range(6))
    vectors = [answer["vector"] if isinstance(answer, dict) else answer for answer in answers]
    assert [vector.tolist() for vector in vectors] == [[number] * 3 for number in range(6)]


@pytest.mark.parametrize("container", [tuple, list, iter])
@pytest.mark.parametrize("column", [np.array, list])
@pytest.mark.parametrize("count", [1, 2, 3])
async def test_a_models_outputs_are_never_taken_for_answers(container, column, count):
    def model(requests):
        return container(column([scale * n for n in requests]) for scale in (10, 100))

    async with al.Batcher(model, 8) as batcher:
        errors = await outcomes(batcher, range(count))
    assert [type(error) for error in errors] == [ValueError] * count
    assert "list(zip(*outputs))" in str(errors[0])
    async with al.Batcher(lambda batch: list(zip(*model(batch), strict=True)), 8) as batcher:
        assert await outcomes(batcher, range(count)) == [(10 * n, 100 * n) for n in range(count)]


async def test_answers_that_look_like_outputs_cost_one_more_call_in_all():
    calls = []

    def model(requests):
        calls.append(requests)
        return [[number, -number] for number in requests]

    async with al.Batcher(model, 2) as batcher:
        assert await outcomes(batcher, range(4)) == [[number, -number] for number in range(4)]
    assert calls == [[0, 1], [0], [2, 3]]


async def test_concurrency_is_the_most_batches_in_flight():
    model = Gated()
    async with al.Batcher(model, 2, concurrency=3) as batcher:
        asked = start(batcher, range(9))
        await until(lambda: len(model.batches) == 3)
        await asyncio.sleep(0.01)
        assert model.batches == [[0, 1], [2, 3], [4, 5]]
        model.gate.set()
        assert await asyncio.gather(*asked) == [2 * number for number in range(9)]


async def test_a_plain_function_gets_a_thread_for_each_batch_in_flight():
    all_inside = threading.Barrier(3, timeout=30)

    def model(requests):
        all_inside.wait()
        return [threading.get_ident()]

    async with al.Batcher(model, 1, concurrency=3) as batcher:
        assert len(set(await asyncio.gather(*start(batcher, range(6))))) == 3


async def test_a_stuck_batch_holds_up_no_other():
    gate = asyncio.Event()

    async def model(requests):
        if "slow" in requests:
            await gate.wait()
        return requests

    async with al.Batcher(model, 1, concurrency=2) as batcher:
        (slow,) = start(batcher, ["slow"])
        assert await outcomes(batcher, range(5)) == [0, 1, 2, 3, 4]
        gate.set()
        assert await slow == "slow"


def test_concurrency_must_be_a_positive_integer():
    with pytest.raises(ValueError, match="concurrency must be at least 1"):
        al.Batcher(list, 1, concurrency=0)
