import asyncio

import pytest

import aioloader as al
from tests.service.datasets import Numbers, Requests, Resident, add_ten, until, values


async def test_a_dataset_is_entered_once_for_all_epochs():
    data = Resident(6)
    async with al.DataLoader(al.Subset(data + data, range(8)).map(add_ten), 2) as loader:
        assert data.events == ["enter"]
        assert await values(loader) == await values(loader)
    assert data.events == ["enter", "exit"]


def test_plain_for_enters_and_close_leaves():
    data = Resident(6)
    with al.DataLoader(data, 2) as loader:
        assert len(list(loader)) == 3
    assert data.events == ["enter", "exit"]


async def test_dropping_the_loader_leaves_the_dataset():
    data = Resident(6)
    assert await values(al.DataLoader(data, 2)) == list(range(6))
    await until(lambda: data.events == ["enter", "exit"])


def test_each_loop_enters_anew_and_leaves_at_its_end():
    data = Resident(4)
    with al.DataLoader(data, 2) as loader:
        for _ in range(2):
            assert asyncio.run(values(loader)) == [0, 1, 2, 3]
    assert data.events == ["enter", "exit"] * 2


async def test_an_error_leaves_the_dataset_after_its_reads_have_unwound():
    data = Resident(50, bad=[1], stuck=range(2, 50))
    with pytest.raises(KeyError):
        await values(al.DataLoader(data, 2))
    assert data.events == ["enter", "exit"]


async def test_loaders_share_an_entered_dataset_until_the_last_one_closes():
    data = Resident(4)
    async with al.DataLoader(data, 2) as outer:
        async with al.DataLoader(data, 4) as inner:
            await values(inner)
        assert await values(outer) == [0, 1, 2, 3]
    assert data.events == ["enter", "exit"]


async def test_a_pass_after_close_waits_for_the_earlier_exit():
    data = Resident(4)
    async with al.DataLoader(data, 2) as loader:
        await values(loader)
        loader.close()
        assert await values(loader) == [0, 1, 2, 3]
    assert data.events in (["enter", "exit"], ["enter", "exit"] * 2)


async def test_a_stream_is_entered_too():
    class Connected(Requests):
        async def __aenter__(self):
            self.put(1, 2, None)

        async def __aexit__(self, *_):
            self.left = True

    stream = Connected()
    async with al.DataLoader(stream.map(add_ten), 2) as loader:
        assert await values(loader) == [11, 12]
    assert stream.left


class Unreachable(Resident):
    async def __aenter__(self):
        raise ConnectionError("The database is down.")


async def test_a_failure_to_enter_is_raised_and_leaves_the_others():
    first = Resident(2)
    with pytest.raises(ConnectionError):
        async with al.DataLoader(first + Unreachable(2)):
            pass
    assert first.events == ["enter", "exit"]
    with pytest.raises(ConnectionError):
        await values(al.DataLoader(Unreachable(2)))


async def test_a_failure_to_leave_is_raised():
    class Clinging(Resident):
        async def __aexit__(self, *_):
            raise ConnectionError("The commit failed.")

    with pytest.raises(ConnectionError):
        async with al.DataLoader(Clinging(2)) as loader:
            await values(loader)


async def test_cancelling_async_with_cancels_the_entering():
    class Hanging(Numbers):
        async def __aenter__(self):
            await asyncio.Event().wait()

        async def __aexit__(self, *_):
            raise AssertionError("It was never entered.")

    tasks, loader = asyncio.all_tasks(), al.DataLoader(Hanging(2))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02), loader:
            pass
    assert asyncio.all_tasks() == tasks
