import gzip
import pickle

import anyio
import pytest

import aioloader as al
from aioloader._formats.jsonl import Jsonl, JsonlStream
from tests.formats.shards import lines_of, opened_stream, stream_all, write


def write_set(folder, counts, compress=bytes):
    folder.mkdir()
    for number, count in enumerate(counts):
        samples = ({"file": number, "row": row} for row in range(count))
        write(folder / f"{number:02}.jsonl", compress(lines_of(samples)))
    return folder / "*.jsonl"


async def test_files_are_interleaved_by_their_content_alone(tmp_path):
    counts = [200, 0, 70, 1, 64, 130, 5, 5, 90, 3, 300]
    samples = await stream_all(JsonlStream, write_set(tmp_path / "plain", counts))
    assert samples == await stream_all(
        JsonlStream, write_set(tmp_path / "gz", counts, gzip.compress)
    )
    for number, count in enumerate(counts):
        assert [s["row"] for s in samples if s["file"] == number] == list(range(count))
    # A saved position in a stream means something only while this order stays.
    assert [s["file"] for s in samples if s["row"] % 64 == 0] == [
        *(0, 9, 2, 3, 4, 5, 6, 7),
        *(0, 2, 5, 0, 10, 5, 0, 10, 8, 10, 8, 10, 10),
    ]


async def test_a_consumer_that_waits_stops_the_reading(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", gzip.compress(lines_of([{"a": "x" * 1000}]) * 20_000))
    fed, feed = [], Jsonl.feed
    monkeypatch.setattr(Jsonl, "feed", lambda self, data: fed.append(len(data)) or feed(self, data))

    async def emit(run):
        await anyio.sleep(0.2)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await (await opened_stream(JsonlStream, path)).stream([0], emit)
    assert 64_000 <= sum(fed) < 2_000_000


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_shuffled_stream_keeps_its_order(tmp_path, compress):
    data = al.read_jsonl(write_set(tmp_path / "set", [6000, 6000], compress), stream=True)
    with al.DataLoader(data, 6000, shuffle=True, seed=1) as loader:
        starts = [(batch["file"] * 6000 + batch["row"])[:4].tolist() for batch in loader]
    assert starts == [[2495, 215, 1978, 11664], [4046, 4154, 8104, 7404]]


async def test_unwanted_columns_of_wide_rows_are_not_held(tmp_path):
    wide = [{"id": n, "tags": [{"a": "bc"}] * 5, "text": "x" * 100_000} for n in range(3)]
    path = write(tmp_path / "a.jsonl", lines_of([*wide, {"text": "x" * 5000}]))
    rows = []

    async def emit(run):
        rows.extend(run)

    await (await opened_stream(JsonlStream, path, ["id", "tags"])).stream([0], emit)
    assert [row[1] for row in rows[:3]] == [111] * 3
    assert len(pickle.dumps(rows)) < 6000
    data = al.read_jsonl(path, stream=True, columns=["id"])
    async with al.DataLoader(data, 4, on_error="skip") as loader:
        assert [batch["id"].tolist() async for batch in loader] == [[0, 1, 2]]
    assert "line 4" in loader.stats().skip_reasons[0]


@pytest.mark.parametrize(
    "value",
    [
        [{"role": "user", "content": "x" * 50_000}],
        [0, "", ["x" * 50_000]],
        {"x" * 50_000: None},
        [{}] * 10_000,
        list(range(10_000)),
    ],
    ids=["chat", "mixed", "key", "empties", "numbers"],
)
async def test_a_kept_column_weighs_about_what_it_holds(tmp_path, value):
    path = write(tmp_path / "a.jsonl", lines_of([{"kept": value, "other": "y" * 500_000}]))
    weights = []

    async def emit(run):
        weights.extend(row[1] for row in run)

    await (await opened_stream(JsonlStream, path, ["kept"])).stream([0], emit)
    assert 50_000 <= sum(weights) < 100_000


def test_a_wide_row_that_is_too_deep_to_pickle_reaches_a_worker(tmp_path):
    line = '{"id": 7, "pad": "' + "x" * 5000 + '", "deep": ' + "[" * 600 + "]" * 600 + "}"
    path = write(tmp_path / "a.jsonl", line.encode())
    data = al.read_jsonl(path, stream=True, columns=["id", "deep"]).map(lambda row: row["id"])
    with al.DataLoader(data, num_workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[7]]


async def same(sample):
    return sample


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("step", [None, "filter", "async map"])
async def test_a_bad_line_is_named_or_skipped(tmp_path, step, workers):
    path = write(tmp_path / "a.jsonl", b'{"id": 0}\n\n{"id": \n{"id": 2}\n')
    data = al.read_jsonl(path, stream=True)
    data = {None: data, "filter": data.filter(bool), "async map": data.map(same)}[step]
    with pytest.raises(al.DataError, match=r"line 3 of .*a\.jsonl: it is not JSON"):
        [batch async for batch in al.DataLoader(data, 3, num_workers=workers)]
    async with al.DataLoader(data, 3, num_workers=workers, on_error="skip") as loader:
        assert [batch["id"].tolist() async for batch in loader] == [[0, 2]]
        assert loader.stats().skipped == [1]


def only_the_first(sample):
    return sample["meta"].keys() == {"a"} or 1 / 0


async def only_the_first_async(sample):
    return only_the_first(sample)


@pytest.mark.parametrize(
    "step",
    [
        lambda data: data,
        lambda data: data.map(only_the_first),
        lambda data: data.map(only_the_first_async),
        lambda data: data.filter(only_the_first),
        lambda data: data.filter(bool),
    ],
    ids=["collation", "map", "async map", "filter", "after a filter"],
)
async def test_an_error_in_a_later_step_names_the_file_and_line(tmp_path, step):
    path = write(tmp_path / "a.jsonl", b'{"meta": {"a": 1}}\n\n{"meta": {"b": 2}}\n')
    with pytest.raises((ValueError, ZeroDivisionError), match=r"line 3 of .*a\.jsonl"):
        [batch async for batch in al.DataLoader(step(al.read_jsonl(path, stream=True)), 2)]


def test_a_bomb_of_blank_lines_is_refused_but_rows_do_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr("aioloader._formats.sequential.stream.max_lines", lambda size: 100)

    def count(text):
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text))
        stream = al.read_jsonl(tmp_path / "a.jsonl.gz", stream=True)
        with al.DataLoader(stream, 500, num_workers=0) as loader:
            return sum(len(batch["a"]) for batch in loader)

    assert count(b'{"a": 1}\n' * 1000 + b"\n" * 50) == 1000
    with pytest.raises(al.DataError, match=r"a\.jsonl\.gz expands .* 100 blank lines"):
        count(b"\n" * 1000 + b'{"a": 1}\n')
