"""``map_many`` with an ``async def`` awaits one coroutine for each batch."""

import asyncio

import pytest

import aioloader as al
from tests.promises.kit import epoch, flat, told

NUMBERS = al.Subset(range(8), range(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_one_coroutine_gets_each_batch_between_the_plain_maps(workers):
    given = []

    async def negate(numbers):
        given.append(numbers)
        return (-number for number in numbers)

    data = NUMBERS.map(lambda n: n + 1).map_many(negate).map(lambda n: 10 * n)
    assert flat(epoch(data, 4, num_workers=workers)) == list(range(-10, -90, -10))
    assert sorted(given) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert asyncio.run(data[2]) == -30


def test_several_batches_are_in_flight_at_once():
    both = asyncio.Barrier(2)

    async def meet(numbers):
        await both.wait()
        return numbers

    assert flat(epoch(NUMBERS.map_many(meet), 4, timeout=30)) == list(range(8))


@pytest.mark.falls_back("ZeroDivisionError")
def test_after_a_failure_each_sample_is_awaited_alone_and_unchanged():
    async def divide(samples):
        for sample in samples:
            sample["n"] = 60 // (sample["n"] - 6)
        return [sample["n"] for sample in samples]

    data = NUMBERS.map(lambda n: {"n": n}).map_many(divide)
    assert epoch(data, 4, on_error="skip") == [[-10, -12, -15, -20], [-30, -60, 60]]
    with pytest.raises(ZeroDivisionError) as raised:
        epoch(data, 4)
    assert "sample 6" in told(raised.value)


def test_a_sample_that_failed_earlier_is_left_out_of_the_call():
    async def count(numbers):
        return [len(numbers)] * len(numbers)

    data = NUMBERS.map(lambda n: 1 // n).map_many(count)
    assert epoch(data, 4, on_error="skip") == [[3] * 3, [4] * 4]


def test_a_wrong_number_of_results_is_never_skipped():
    async def drop_one(numbers):
        return numbers[1:]

    with pytest.raises(ValueError, match="3 samples for 4"):
        epoch(NUMBERS.map_many(drop_one), 4, on_error="skip")


def test_a_cache_awaits_each_sample_once():
    seen = []

    async def note(numbers):
        seen.extend(numbers)
        return numbers

    data = NUMBERS.map_many(note).cache()
    assert flat(epoch(data, 4)) == flat(epoch(data, 4)) == sorted(seen) == list(range(8))
