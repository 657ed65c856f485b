"""Which folders and arguments ``write`` takes, and what it leaves there."""

import dataclasses
import datetime
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from tests.writing import jobs
from tests.writing.jobs import FORMATS, parts, read_back, snapshot

GOLDEN = Path(__file__).parents[1] / "golden" / "written-v1"


@dataclasses.dataclass
class Point:
    x: int
    y: int


def write(data, folder, **options):
    return al.write(data, folder, **{"num_workers": 0} | options)


def numbered(rows, start=0):
    return [jobs.document(start + number) for number in range(rows)]


def lines(folder, start):
    (folder / "in.jsonl").write_text("".join(json.dumps({"n": start + n}) + "\n" for n in range(9)))
    return folder / "in.jsonl"


@pytest.mark.parametrize(
    "make",
    [
        lambda n, _: (jobs.indexed(100 + n), {}),
        lambda n, _: (numbered(100, n), {}),
        lambda n, _: ([Point(n, row) for row in range(9)], {}),
        lambda n, _: ([{"day": datetime.date(2000, 1, 1 + n)}], {}),
        lambda n, _: ([{"x": np.full(3, n)}], {}),
        lambda n, _: ([{"x": {1: n}, "y": 1 << 70}], {"format": "jsonl"}),
        lambda n, _: (iter(numbered(100, n)), {}),
        lambda n, _: (iter(numbered(128 + n)), {}),
        lambda n, _: (iter(numbered(100 - n)), {}),
        lambda n, _: (al.dataset(iter(numbered(99, n))).pack(4), {}),
        lambda n, _: (jobs.indexed(100)[n : 50 + n], {}),
        lambda n, _: (jobs.indexed(100).map([jobs.only_tokens, jobs.for_tar][n]), {}),
        lambda n, _: (jobs.indexed(100).map([lambda _: {"a": 1}, lambda _: {"a": 2}][n]), {}),
        lambda n, _: (jobs.indexed(100).random_map(jobs.drawn), {"seed": n}),
        lambda n, _: (jobs.indexed(100).map(jobs.only_tokens).pack(4 + n), {}),
        lambda n, _: (jobs.indexed(100), {"format": ["parquet", "jsonl"][n]}),
        lambda n, _: (jobs.indexed(100), {"format": "tokens", "dtype": ["int32", "uint16"][n]}),
        lambda n, folder: (al.read_jsonl(lines(folder, n)), {}),
        lambda n, folder: (al.read_jsonl(lines(folder, n), stream=True), {}),
    ],
)
def test_another_job_is_refused_unless_it_overwrites(make, tmp_path):
    def run(number, folder, **more):
        data, options = make(number, tmp_path)
        return write(data, tmp_path / folder, **options, **more)

    run(0, "out")
    before = [path.read_bytes() for path in parts(tmp_path / "out")]
    with pytest.raises(ValueError, match=r"holds another job.*overwrite=True"):
        run(1, "out")
    assert [path.read_bytes() for path in parts(tmp_path / "out")] == before

    assert run(1, "out", overwrite=True) == run(1, "new")
    stored = [[path.read_bytes() for path in parts(tmp_path / name)] for name in ("out", "new")]
    assert stored[0] == stored[1]


def test_rows_that_one_rank_only_copies_make_few_parts_and_any_ranks_go_on(tmp_path):
    rows = numbered(5000)
    write(rows, tmp_path / "alone")
    write(rows, tmp_path / "shared", rank=0, world_size=2)
    assert (len(parts(tmp_path / "alone")), len(parts(tmp_path / "shared"))) == (1, 10)
    assert write(rows, tmp_path / "shared").finished
    parts(tmp_path / "alone")[0].unlink()
    assert write(rows, tmp_path / "alone", rank=0, world_size=2).finished
    for name in ("alone", "shared"):
        assert read_back(tmp_path / name) == jobs.tokens_in(rows)


def test_a_function_may_be_mended_until_its_job_is_finished(tmp_path):
    def job(body):
        exec(f"def step(sample): return {body}", scope := {})
        return write(al.dataset(numbered(200)).map(scope["step"]), tmp_path)

    with pytest.raises(ZeroDivisionError):
        job("sample if sample['n'] != 150 else 1 / 0")
    assert job("sample").written == 200 - 128
    assert job("sample").written == 0
    with pytest.raises(ValueError, match="the code of step has changed"):
        job("{'n': 0}")


def test_ranks_that_overwrite_at_different_times_keep_each_others_parts(tmp_path):
    for offset in (0, 1000, 2000):

        def shifted(sample, offset=offset):
            return {"input_ids": [sample["n"] + offset]}

        for rank in range(3):
            data = jobs.indexed(200).map(shifted)
            result = write(data, tmp_path, overwrite=True, rank=rank, world_size=3)
            assert result.finished == (rank == 2)
        assert read_back(tmp_path) == [[n + offset] for n in range(200)]


def test_a_rank_notices_that_its_folder_was_taken_over(tmp_path):
    def take_over(batch):
        write(numbered(3), tmp_path, overwrite=True)
        return batch

    with pytest.raises(ValueError, match="taken over by another job"):
        write([{"n": 1}], tmp_path, fn=take_over)
    with pytest.raises(al.DataError, match="is not a part of its job"):
        read_back(tmp_path)
    assert write(numbered(3), tmp_path).written == 0
    assert read_back(tmp_path) == jobs.tokens_in(numbered(3))


def test_the_users_own_files_and_the_input_are_never_deleted(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"holds other files, such as notes\.txt"):
        write(numbered(5), tmp_path)
    write(numbered(5), tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="own input"):
        write(al.read_parquet(tmp_path), tmp_path, overwrite=True)
    shutil.copy(parts(tmp_path)[0], tmp_path / "mine.parquet")
    with pytest.raises(ValueError, match=r"holds mine\.parquet, which write\(\) did not make"):
        write(numbered(6), tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(NotADirectoryError, match="is a file"):
        write(numbered(5), tmp_path / "notes.txt")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (jobs.indexed(5).repeat(), {}, "endless"),
        (jobs.mixed(), {}, "endless"),
        ([], {"format": "csv"}, "format must be"),
        ([], {"shuffle": True}, "takes no shuffle"),
        ([], {"in_order": False}, "takes no in_order"),
        ([], {"drop_last": True}, "takes no drop_last"),
        ([], {"on_error": "replace"}, "some rows twice"),
        ([], {"dtype": "int32"}, "dtype is for"),
        ([], {"format": "tokens", "dtype": "float32"}, "one that Megatron has"),
        ([], {"fn": jobs.awaited}, "only awrite"),
        ([], {"batch_size": None}, "batch_size must be an integer"),
        ([], {"rank": 2, "world_size": 2}, "must be below"),
        ([], {"workers": 2}, "argument 'workers'"),
    ],
)
def test_bad_arguments_are_refused_before_the_folder_is_made(data, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        write(data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_one_of_several_ranks_must_be_given_its_share(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="one of several ranks"):
        write(numbered(5), tmp_path)


@pytest.mark.parametrize("data", [[], iter([])])
def test_no_rows_make_a_finished_job_with_no_part(data, tmp_path):
    assert write(data, tmp_path).finished
    assert parts(tmp_path) == []


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress(is_terminal, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    write(numbered(300), tmp_path)
    assert ("Writing" in screen.getvalue() and "/300" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "Upgrade aioloader"), ("{", "is damaged")]
)
def test_a_record_that_cannot_be_understood_is_refused(text, message, tmp_path):
    write(numbered(5), tmp_path)
    (tmp_path / ".aioloader" / "job.json").write_text(text)
    with pytest.raises(al.DataError, match=message):
        write(numbered(5), tmp_path)
    with pytest.raises(al.DataError, match=message):
        read_back(tmp_path)


def golden_job(format, folder, inputs, **options):
    """Each format has another way to cut the input. One rank of several wrote its folder."""
    kind = {"parquet": "indexed", "jsonl": "stream", "tar": "generator", "tokens": "pack"}[format]
    data = jobs.KINDS[kind](67 if format == "tar" else 160, inputs)
    data = data.map({"tar": jobs.for_tar}.get(format, jobs.only_tokens))
    return write(data, folder, format=format, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_a_job_that_version_1_began_is_finished(format, tmp_path):
    old = shutil.copytree(GOLDEN / format, tmp_path / "old")
    kept = {path: one for path, one in snapshot(old).items() if path.name != "job.json"}
    assert parts(old)
    assert golden_job(format, old, tmp_path).finished
    assert kept.items() <= snapshot(old).items()
    golden_job(format, tmp_path / "new", tmp_path)
    assert read_back(old, format) == read_back(tmp_path / "new", format)
