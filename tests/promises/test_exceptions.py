"""Where the promises bend: streams, unordered delivery and a caller's executor."""

import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import aioloader as al
from tests.promises.datasets import Gated, Resumable, fail, with_pid
from tests.promises.kit import batches, epoch, flat, local, plain, saved


class Counting(al.IterableDataset):
    def __init__(self, size):
        self.size, self.passes = size, 0

    def __iter__(self):
        self.passes += 1
        yield from range(self.size)


class AsyncCounting:
    def __init__(self, size):
        self.size = size

    async def __aiter__(self):
        for at in range(self.size):
            yield await asyncio.sleep(0, at)


def state_after(steps, loader):
    with loader:
        list(itertools.islice(loader, steps))
        return saved(loader)


@pytest.fixture
def files(tmp_path):
    for shard, ids in enumerate([range(9), range(9, 14), range(14, 16)]):
        lines = (json.dumps({"id": one}) + "\n" for one in ids)
        (tmp_path / f"part{shard}.jsonl").write_text("".join(lines))
    return al.read_jsonl(tmp_path / "*.jsonl", stream=True).map(lambda sample: sample["id"])


@pytest.mark.parametrize("kind", [Counting, AsyncCounting])
def test_a_rank_keeps_its_rows_of_each_global_batch_of_a_stream(kind):
    shares = [epoch(kind(7), 2, rank=rank, world_size=2, padded_sample=-1) for rank in range(2)]
    assert shares == [[[0, 2], [4, 6]], [[1, 3], [5, -1]]]
    assert epoch(kind(7), 2, rank=1, world_size=2, drop_last=True) == [[1, 3]]


def test_a_stream_has_one_reader_and_workers_only_map():
    stream = Counting(20)
    samples = flat(epoch(stream.map(with_pid), 2, num_workers=2))
    assert [index for index, _ in samples] == list(range(20))
    assert stream.passes == 1
    assert with_pid(0)[1] not in {pid for _, pid in samples}


def test_a_streams_filter_is_lazy():
    with local(Counting(10**12).filter(lambda one: one % 2), 3) as loader:
        assert plain(next(iter(loader))) == [1, 3, 5]


@pytest.mark.parametrize("kind", [Counting, AsyncCounting])
def test_a_stream_resumes_by_replay_on_any_ranks(kind):
    state = state_after(1, local(kind(10), 2, world_size=2))
    assert epoch(kind(10), 1, rank=2, world_size=3, state=state) == [[6], [9]]
    with pytest.raises(al.StateError, match="only 3"):
        epoch(kind(3), state=state)


def test_a_stream_resumes_by_its_own_state_without_a_replay():
    state, stream = state_after(2, local(Resumable(20), 3)), Resumable(20)
    assert flat(epoch(stream, 3, state=state)) == stream.given == list(range(6, 20))


@pytest.mark.parametrize("role", ["stream", "sampler"])
def test_what_was_read_ahead_of_the_first_batch_is_not_in_the_state(role):
    def loader_of(source, **options):
        if role == "stream":
            return local(source, 3, **options)
        return local(range(20), 3, sampler=source, **options)

    with loader_of(Resumable(20), collate_fn=lambda _: fail()) as loader, pytest.raises(KeyError):
        batches(loader)
    with loader_of(Resumable(20)) as restored:
        restored.load_state_dict(saved(loader))
        assert flat(batches(restored)) == list(range(20))


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": [0]}])
def test_a_stream_takes_no_order(options):
    with pytest.raises(ValueError, match="its own order"):
        local(Counting(4), **options)


def test_streamed_files_are_split_between_ranks_and_get_no_index(files, tmp_path):
    shares = [flat(epoch(files, 2, rank=rank, world_size=2)) for rank in range(2)]
    assert list(map(sorted, shares)) == [[*range(9)], [*range(9, 16)]]
    assert len(list(tmp_path.iterdir())) == 3
    with pytest.raises(TypeError, match="no len"):
        len(local(files))


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_ranks_state_of_streamed_files_resumes_on_the_same_ranks_only(files, shuffle):
    state = state_after(2, local(files, 2, shuffle, world_size=2))
    whole = epoch(files, 2, shuffle, world_size=2)
    assert epoch(files, 2, shuffle, world_size=2, state=state) == whole[2:]
    with pytest.raises(al.StateError, match="merge_states"):
        epoch(files, 2, shuffle, world_size=3, state=state)


async def test_out_of_order_a_slow_batch_is_overtaken_and_there_is_no_state_in_mid_epoch():
    data = al.Subset(gated := Gated(4, first=3), [3, 0, 1, 2])
    async with local(data, in_order=False, concurrency=4) as loader:
        steps = aiter(loader)
        assert sorted([(await anext(steps)).item() for _ in range(3)]) == [0, 1, 2]
        with pytest.raises(al.StateError, match="in_order=False"):
            loader.state_dict()
        gated.opened.set()
        assert [batch.item() async for batch in steps] == [3]
        assert loader.state_dict()["done"]


@pytest.mark.parametrize("options", [{}, {"max_buffer_bytes": 1}], ids=str)
def test_out_of_order_there_is_a_state_as_soon_as_the_last_batch_is_taken(options):
    with local(range(6), 2, in_order=False, **options) as loader:
        for _ in range(20):
            steps = iter(loader)
            assert len([next(steps) for _ in range(len(loader))]) == 3
            assert loader.state_dict()["done"]


def test_an_executor_stays_the_callers_to_close():
    with ThreadPoolExecutor(2) as executor:
        assert flat(epoch(range(6), 2, executor=executor, num_workers=None)) == list(range(6))
        assert executor.submit(int, "1").result() == 1
