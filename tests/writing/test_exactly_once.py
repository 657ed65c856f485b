"""However a job is stopped and on whatever ranks it goes on, it ends with each row once."""

import asyncio
import contextlib
import itertools
import os
import tempfile
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aioloader as al
from tests.writing import jobs
from tests.writing.jobs import FORMATS, KINDS, parts, read_back, snapshot


def expected(data):
    with al.DataLoader(data, 64, collate_fn=list, num_workers=0) as loader:
        return jobs.tokens_in(itertools.chain.from_iterable(loader))


def in_format(data, format):
    return data.map(jobs.for_tar) if format == "tar" else data


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:Every rank runs the maps")
def test_ranks_write_what_one_loader_gives_and_a_finished_job_does_nothing(kind, tmp_path):
    out, rows = tmp_path / "out", expected(KINDS[kind](400, tmp_path))
    workers = 1 if kind in ("indexed", "stream with steps", "packed generator") else 0
    results = [
        al.write(KINDS[kind](400, tmp_path), out, rank=rank, world_size=3, num_workers=workers,
                 batch_size=size)
        for rank, workers, size in [(2, 0, 30), (0, workers, 256), (1, 0, 50)]
    ]  # fmt: skip
    assert read_back(out) == rows
    assert sum(result.written for result in results) == len(rows)
    assert max(result.written for result in results) < len(rows)
    assert (results[0].finished, results[-1].finished) == (False, True)

    before = snapshot(out)
    again = al.write(KINDS[kind](400, tmp_path), out, num_workers=0)
    assert (again.written, again.skipped, again.finished) == (0, [], True)
    assert snapshot(out) == before


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(move):
    """Let only so many files be moved into place, which is all that a later run can see."""
    moves, replace = itertools.count(), os.replace

    def counted(source, target):
        if str(source).endswith(".draft") and next(moves) >= move:
            raise Killed
        replace(source, target)

    with mock.patch("os.replace", counted), contextlib.suppress(Killed):
        yield


attempts = st.tuples(st.integers(1, 5), st.integers(0, 4), st.integers(0, 12), st.integers(25, 99))


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    kind=st.sampled_from(list(KINDS)),
    format=st.sampled_from(FORMATS),
    rows=st.integers(20, 400),
    attempts=st.lists(attempts, min_size=1, max_size=4),
    ranks=st.integers(1, 3).flatmap(lambda ranks: st.permutations(range(ranks))),
)
def test_any_kills_and_any_ranks_end_with_each_row_once(kind, format, rows, attempts, ranks):
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "out")

        def run(**options):
            data = in_format(KINDS[kind](rows, out.parent), format)
            return al.write(data, out, format=format, num_workers=0, **options)

        whole = expected(KINDS[kind](rows, out.parent))
        for world_size, rank, move, batch_size in attempts:
            with killed_at(move):
                run(rank=rank % world_size, world_size=world_size, batch_size=batch_size)
            # A reader gets every row, or an error.
            with contextlib.suppress(al.DataError, FileNotFoundError):
                assert read_back(out, format) == whole

        kept = {path: one for path, one in snapshot(out).items() if path in parts(out)}
        results = [run(rank=rank, world_size=len(ranks)) for rank in ranks]
        assert results[-1].finished
        assert read_back(out, format) == whole
        now = snapshot(out)
        assert all(now[path] == one for path, one in kept.items() if path.suffix != ".idx")


def test_a_rerun_maps_only_the_rows_of_the_missing_parts(tmp_path):
    seen = []

    def noted(sample):
        seen.append(sample["n"])
        return sample

    data = jobs.indexed(1000).map(noted)
    al.write(data, tmp_path, num_workers=0)
    parts(tmp_path)[2].unlink()
    with pytest.raises(al.DataError, match=r"part-000002\.parquet is missing"):
        len(al.read_parquet(tmp_path))
    seen.clear()
    assert al.write(data, tmp_path, num_workers=0).written == 128
    assert seen == list(range(256, 384))
    assert read_back(tmp_path) == expected(jobs.indexed(1000))


def refused(sample):
    if sample["n"] % 50 == 7 or 200 <= sample["n"] < 420 or sample["n"] >= 680:
        raise ConnectionError("gone")
    return sample


async def refused_later(sample):
    return refused(sample)


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (jobs.indexed, lambda data: data.map(refused)),
        (jobs.indexed, lambda data: data.map(refused_later).filter(bool)),
        (jobs.streamed, lambda data: data.map(refused_later)),
        (jobs.iterable, lambda data: data.map(refused)),
    ],
)
def test_skipped_rows_are_on_record_and_may_empty_whole_parts(source, steps, tmp_path):
    out, options = tmp_path / "out", {"on_error": "skip", "num_workers": 0, "batch_size": 20}
    results = [
        al.write(steps(source(700, tmp_path)), out, rank=rank, world_size=2, **options)
        for rank in range(2)
    ]
    good = [n for n in range(680) if n % 50 != 7 and not 200 <= n < 420]
    assert [tokens[0] for tokens in read_back(out)] == good
    assert sum(len(result.skipped) for result in results) == 700 - len(good)
    assert results[0].skip_reasons[0].startswith("ConnectionError: gone")


async def test_cancelling_awrite_keeps_the_whole_parts(tmp_path):
    reached, loops = asyncio.Event(), set()

    async def embed(batch):
        loops.add(asyncio.get_running_loop())
        if batch[0]["n"] >= 512 and not reached.is_set():
            reached.set()
            await asyncio.Event().wait()
        return batch

    options = {"fn": embed, "collate_fn": list, "num_workers": 0}
    task = asyncio.create_task(al.awrite(jobs.indexed(1000), tmp_path, **options))
    await reached.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await al.awrite(jobs.indexed(1000), tmp_path, **options)).written == 1000 - 512
    assert loops == {asyncio.get_running_loop()}
    rows = await asyncio.to_thread(read_back, tmp_path)
    assert rows == [jobs.document(n)["input_ids"] for n in range(1000)]


async def test_a_plain_fn_leaves_the_loop_of_awrite_free(tmp_path):
    loop, threads = asyncio.get_running_loop(), set()

    def ask_the_loop(batch):
        threads.add(threading.get_ident())
        return asyncio.run_coroutine_threadsafe(jobs.awaited(batch), loop).result(30)

    data = al.dataset([{"n": n} for n in range(300)])
    assert (await al.awrite(data, tmp_path, fn=ask_the_loop, num_workers=0)).written == 300
    assert len(threads) == 1


def test_memory_does_not_grow_with_a_generator_whose_parts_are_done_or_not(tmp_path):
    def peak(rank):
        rows = ({"bin": bytes([n % 256]) * 100_000} for n in range(600))
        tracemalloc.start()
        try:
            al.write(rows, tmp_path, format="tar", batch_size=4, rank=rank, world_size=2,
                     num_workers=0, max_buffer_bytes=1 << 20)  # fmt: skip
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert max(peak(0), peak(1), peak(1)) < 25 << 20  # The rows are 60 MB.
