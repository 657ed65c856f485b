import codecs
import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._base.errors import DataError
from aioloader._formats.jsonl import Jsonl, JsonlStream
from aioloader._formats.sequential.record_format import BadRow
from tests.formats.shards import lines_of, mutants, opened, read_all, rows, stream_all, write, zstd

SAMPLES = [
    {"id": 0, "text": "naïve \u2028 \x85 😀\r\n", "tags": ["a"], "score": 0.5},
    {"id": 1, "text": "\ufeff", "tags": [], "score": None},
    {"id": 2**70 + 1, "text": "", "tags": [{"deep": True}], "score": -1e300},
]
CLEAN = lines_of(SAMPLES)
FORMS = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN,
    "bom on a blank line": codecs.BOM_UTF8 + b"\r\n" + CLEAN,
    "joined files with boms": b"".join(codecs.BOM_UTF8 + lines_of([s]) for s in SAMPLES),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b" \n\n  ") + b"\n",
    "no last newline": CLEAN[:-1],
    "ctrl-z": CLEAN + b"\x1a",
    "other key order": lines_of(dict(reversed(sample.items())) for sample in SAMPLES),
    "utf-16 with a bom": CLEAN.decode().encode("utf-16"),
    "utf-16-be with a bom": ("\ufeff" + CLEAN.decode()).encode("utf-16-be"),
    "utf-16-le": CLEAN.decode().encode("utf-16-le"),
    "utf-16-be": ("\r\n" + CLEAN.decode()).encode("utf-16-be"),
    "utf-32": CLEAN.decode().encode("utf-32"),
    "gzip": gzip.compress(CLEAN),
    "gzip of utf-16": gzip.compress(CLEAN.decode().encode("utf-16")),
    "zstd": zstd.compress(CLEAN),
}


@pytest.fixture(
    params=[(read_all, al.read_jsonl), (stream_all, JsonlStream)], ids=["index", "stream"]
)
def load(request, tmp_path):
    reader, kind = request.param
    return lambda data, columns=None: reader(kind, write(tmp_path / "a.jsonl", data), columns)


@pytest.mark.parametrize("form", FORMS)
async def test_every_way_of_saving_reads_like_the_clean_file(load, form):
    assert await load(FORMS[form]) == SAMPLES


@pytest.mark.parametrize("data", [b"", b"\n\r\n", codecs.BOM_UTF8, gzip.compress(b"", mtime=0)])
async def test_a_file_with_no_line_has_no_sample(load, data):
    assert await load(data) == []


async def test_what_python_writes_is_read(load):
    [sample] = await load(json.dumps({"a": math.nan, "b": -math.inf, "c": "\ud800"}).encode())
    assert math.isnan(sample.pop("a"))
    assert sample == {"b": -math.inf, "c": "\ud800"}


async def test_lines_longer_than_a_read_are_whole(load):
    samples = [{"text": str(n) * 700_000} for n in range(3)]
    assert await load(lines_of(samples)) == samples


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"id": }', r"it is not JSON \(Expecting value at column 8\)"),
        (b'{"id": 1} {"id": 2}', "it is not JSON .Extra data"),
        (b'{"id": "caf\xe9"}', "it is not UTF-8"),
        (b"\0\0\0\0", "it is not JSON"),
        (b'[{"id": 1}]', "it holds a JSON list, not an object"),
        (b"{", ".*each object on one line"),
        (b"[" * 100_000, "it is nested too deeply"),
        (b'{"other": 1}', "it has no column 'id'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_line_is_named_as_an_editor_counts(load, newline, line, reason):
    data = newline.join([b"", b'{"id": 0}', b"  ", b"", line, b'{"id": 1}'])
    with pytest.raises(DataError, match=rf"line 5 of .*a\.jsonl: {reason}"):
        await load(data, ["id"])


async def test_damaged_utf_16_is_named_by_line(load):
    with pytest.raises(DataError, match=r"line 3 of .*a\.jsonl as utf-16"):
        await load('{}\n{}\n{"\ud800": 1}\n'.encode("utf-16", "surrogatepass"))


async def test_a_file_of_another_format_is_called_that(load):
    with pytest.raises(DataError, match=r"a\.jsonl is a Parquet file"):
        await load(b"PAR1" + bytes(100))


async def test_an_endless_line_is_refused(load, monkeypatch):
    monkeypatch.setattr(Jsonl, "max_row_bytes", 1 << 20)
    with pytest.raises(DataError, match=r"a\.jsonl has a sample of over 1 MiB"):
        await load(gzip.compress(b'{"a": "' + b"x" * (3 << 20)))


async def test_a_bad_line_spoils_no_other(tmp_path):
    path = write(tmp_path / "a.jsonl", b'oops\n\n{"id": 1}\n')
    source = await opened(al.read_jsonl, path)
    assert source.read_rows(rows(1)) == [{"id": 1}]
    assert source.locate(1) == f"line 3 of {path}"


async def test_the_schema_is_the_first_sample_s(tmp_path):
    source = await opened(al.read_jsonl, write(tmp_path / "a.jsonl", b"\n" + CLEAN))
    assert source.schema == {"id": "int64", "text": "string", "tags": "list", "score": "float64"}
    assert source.select(["text"]).schema == {"text": "string"}
    assert not source.layout().costly


def find(data, size):
    finder = Jsonl("a.jsonl")
    for start in range(0, len(data), size):
        finder.feed(data[start : start + size])
    finder.finish()
    return finder.starts.tolist(), finder.lines.tolist()


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([b"\n", b"\r", b" ", b"{}", b"\xef", codecs.BOM_UTF8]), max_size=20),
    st.integers(1, 7),
)
def test_rows_do_not_depend_on_how_bytes_arrive(tokens, size):
    data = b"".join(tokens)
    lines = data.splitlines()
    expected = [n for n, line in enumerate(lines, 1) if line.replace(codecs.BOM_UTF8, b"").strip()]
    assert find(data, size) == find(data, 1000)
    assert find(data, size)[1] == expected


def test_mutated_lines_are_refused_or_read_as_the_standard_library_reads_them():
    accepted = 0
    for data in mutants(CLEAN, 1500):
        starts, numbers = find(data, 64)
        for start, end, number in zip(starts, [*starts[1:], len(data)], numbers, strict=False):
            try:
                sample = Jsonl.parse(data[start:end], None)
            except BadRow:
                continue
            assert sample == json.loads(data.splitlines()[number - 1].strip(b" \v\f\x1a"))
            accepted += 1
    assert accepted > 1000


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("columns", [None, ["x"]])
def test_batches_that_are_read_together_are_those_of_single_rows(tmp_path, suffix, columns):
    unusual = {7: float("inf"), 1500: None, 2900: 0.5}
    for part in range(2):
        rows = [{"n": n, "x": unusual.get(n, n)} for n in range(part, 3000, 2)]
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        (tmp_path / f"{part}.jsonl{suffix}").write_bytes(gzip.compress(text) if suffix else text)
    data = al.read_jsonl(tmp_path, columns=columns)
    singly = [data[index] for index in range(len(data))]

    def batches(rows):
        with al.DataLoader(rows, 8, sampler=al.RandomSampler(rows), num_workers=0) as loader:
            return [repr(batch) for batch in loader]

    assert batches(data) == batches(singly)
