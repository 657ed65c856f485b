"""What each format stores, and which rows it refuses."""

import dataclasses
import datetime
import decimal
import io
import json
import math
import struct
import tarfile
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import aioloader as al
from tests.writing.jobs import members, parts


def write(rows, folder, **options):
    return al.write(rows, folder, **{"num_workers": 0} | options)


@dataclasses.dataclass
class Point:
    x: int
    y: np.float32


def test_parquet_keeps_values_and_their_types(tmp_path):
    row = {
        "text": "é",
        "bytes": b"\0",
        "small": np.int8(3),
        "vector": np.arange(3, dtype=np.float32),
        "image": np.arange(4, dtype=np.uint8).reshape(2, 2),
        "record": {"tags": ("a", "b")},
        "time": datetime.datetime(2020, 1, 2),
        "large": 2**62 + 1,
    }
    write([row] * 3, tmp_path / "a")
    table = pq.read_table(tmp_path / "a")
    assert table.to_pylist()[2] == row | {
        "vector": [0, 1, 2],
        "image": [[0, 1], [2, 3]],
        "record": {"tags": ["a", "b"]},
    }
    assert table["small"].type == pa.int8()
    assert table["vector"].type.value_type == pa.float32()
    assert table["image"].type.value_type.value_type == pa.uint8()

    write([Point(1, np.float32(2))], tmp_path / "b")
    assert pq.read_table(tmp_path / "b").to_pylist() == [{"x": 1, "y": 2}]


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_parts_that_saw_only_nulls_end_with_the_types_of_the_others(
    group_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr("aioloader._writing.parquet._ROW_GROUP_BYTES", group_bytes)
    early = {"note": None, "ids": [], "record": {"a": 1}, "price": decimal.Decimal("1.5")}
    late = {"note": "x", "ids": [1], "record": {"b": "y"}, "price": decimal.Decimal("10.25")}
    rows = [early] * 150 + [late | {"new": 1.5}] * 10 + [early] * 100
    for rank in (1, 0):
        write(rows, tmp_path, rank=rank, world_size=2, batch_size=10)
    assert len({pq.read_schema(part) for part in parts(tmp_path)}) == 1
    stored = pq.read_table(tmp_path).to_pylist()
    assert stored[0] == stored[-1] == early | {"record": {"a": 1, "b": None}, "new": None}
    assert stored[150] == late | {"record": {"a": None, "b": "y"}, "new": 1.5}
    assert len(al.read_parquet(tmp_path)) == 260


@pytest.mark.parametrize(
    ("format", "later"), [("parquet", "text"), ("parquet", 0.5), ("parquet", True), ("jsonl", [1])]
)
@pytest.mark.parametrize("row", [128, 140, 144])
def test_a_column_whose_type_changes_is_an_error_that_names_the_row(format, later, row, tmp_path):
    rows = al.dataset(range(200)).map(lambda n: {"value": n if n < row else later})
    with pytest.raises(al.DataError, match=rf"'value'.*sample {row}\b|sample {row}\b.*'value'"):
        write(rows, tmp_path, format=format, batch_size=16)
    assert len(parts(tmp_path)) == 2


def test_a_type_that_changes_between_ranks_keeps_the_folder_unfinished(tmp_path):
    rows = [{"value": n if n < 64 else str(n)} for n in range(128)]

    waiting = [1]

    def start_the_other(batch):
        if waiting:
            write(rows, tmp_path, fn=start_the_other, rank=waiting.pop(), world_size=2)
        return batch

    with pytest.raises(al.DataError, match="string in sample 64, but int64 in sample 0"):
        write(rows, tmp_path, fn=start_the_other, rank=0, world_size=2)
    with pytest.raises(al.DataError, match="unfinished"):
        len(al.read_parquet(tmp_path))


@pytest.mark.parametrize(
    ("format", "bad", "reason"),
    [
        ("parquet", 5, "it is a int, which has no names"),
        ("parquet", {"input_ids": object()}, "cannot hold the object in 'input_ids'"),
        ("parquet", {"input_ids": [1], "n": 1 << 70}, "cannot hold the int in 'n'"),
        ("jsonl", {"input_ids": [1], "raw": b"x"}, "JSON cannot hold a bytes"),
        ("tar", {"__key__": "a.b", "txt": ""}, "__key__ 'a.b'"),
        ("tar", {"__key__": "../a", "txt": ""}, "__key__ '../a'"),
        ("tar", {"pixels": np.zeros(3)}, "Name it 'pixels.npy'"),
        ("tar", {"txt": None}, "no value to store"),
        ("tokens", {"input_ids": [1, 1 << 31]}, "token 2147483648 does not fit int32"),
        ("tokens", {"input_ids": [0.5]}, "flat list of integers"),
        ("tokens", {"a": [1], "b": [2]}, "no column 'input_ids'"),
    ],
)
def test_a_row_that_cannot_be_stored_is_named_with_the_reason(format, bad, reason, tmp_path):
    def sample(number):
        return {2: lambda: 1 / 0, 5: lambda: bad}.get(number, lambda: {"input_ids": [1]})()

    with pytest.raises(al.DataError, match=f"Cannot write sample 5: .*{reason}"):
        write(al.dataset(range(9)).map(sample), tmp_path, format=format, on_error="skip")


def test_jsonl_keeps_nan_and_takes_arrays(tmp_path):
    write(
        [{"é": np.float32(0.5), "v": np.eye(2, dtype=int), "x": math.nan}], tmp_path, format="jsonl"
    )
    assert parts(tmp_path)[0].read_text("utf-8") == '{"é":0.5,"v":[[1,0],[0,1]],"x":NaN}\n'


def test_tar_has_a_member_for_each_column_and_never_merges_two_rows(tmp_path):
    row = {"jpg": b"raw", "cls": 3, "txt": "é", "json": {"a": 1}, "v.npy": np.arange(2), "no": None}
    write([row, {"__key__": "dir/own", "png": Image.new("L", (2, 3))}], tmp_path, format="tar")
    stored = members(parts(tmp_path)[0])
    assert Image.open(io.BytesIO(stored.pop("dir/own.png"))).size == (2, 3)
    assert np.load(io.BytesIO(stored.pop("000000-000000.v.npy"))).tolist() == [0, 1]
    texts = {"jpg": "raw", "cls": "3", "txt": "é", "json": '{"a":1}'}
    assert stored == {f"000000-000000.{name}": text.encode() for name, text in texts.items()}
    with pytest.raises(al.DataError, match=r"sample 1: .*the same __key__"):
        write([{"__key__": "a", "txt": ""}] * 2, tmp_path, format="tar", overwrite=True)


def test_a_tar_is_what_tarfile_makes_of_its_members(tmp_path):
    keys = ["a", "é", "b" * 96, "c" * 97, "d/" * 200 + "e"]
    rows = [{"__key__": key, "bin": bytes(511 * n)} for n, key in enumerate(keys)]
    al.write(rows, tmp_path, format="tar")
    with tarfile.open(fileobj=(expected := io.BytesIO()), mode="w") as archive:
        for row in rows:
            member = tarfile.TarInfo(row["__key__"] + ".bin")
            member.size = len(row["bin"])
            archive.addfile(member, io.BytesIO(row["bin"]))
    assert parts(tmp_path)[0].read_bytes().rstrip(b"\0") == expected.getvalue().rstrip(b"\0")


@pytest.mark.parametrize(
    "value", [1e-7, -0.0, 1 << 70, "\u2028é\n\0", [1, 2.0, True], (1, 2), {1: None}, [math.inf]]
)
def test_a_line_reads_back_as_that_of_json_does(value, tmp_path):
    al.write([{"x": value}], tmp_path, format="jsonl")
    found = json.loads(parts(tmp_path)[0].read_bytes())
    assert repr(found) == repr(json.loads(json.dumps({"x": value})))


def test_tokens_have_the_layout_of_megatron(tmp_path):
    write([[1, 2], [], np.array([65535])], tmp_path, format="tokens", dtype="uint16")
    assert (tmp_path / "part-000000.bin").read_bytes() == struct.pack("<3H", 1, 2, 65535)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    tables = struct.pack("<3i3q4q", *(2, 0, 1), *(0, 4, 4), *(0, 1, 2, 3))
    assert (tmp_path / "part-000000.idx").read_bytes() == header + tables
    with pytest.raises(al.DataError, match="token -1 does not fit uint16"):
        write([[-1]], tmp_path, format="tokens", dtype="uint16", overwrite=True)


def test_fn_gets_collated_batches_and_may_give_any_number_of_rows(tmp_path):
    def embed(batch):
        kept = batch["n"][batch["n"] % 10 < 2]
        return {"n": kept, "vector": np.stack([kept, -kept], 1).astype(np.float32)}

    assert write([{"n": n} for n in range(30)], tmp_path, fn=embed, batch_size=4).written == 6
    rows = [{"n": n, "vector": [n, -n]} for n in (0, 1, 10, 11, 20, 21)]
    assert pq.read_table(tmp_path).to_pylist() == rows


@pytest.mark.parametrize(
    ("result", "message"),
    [(None, "must be a dict of columns"), ({"a": [1], "b": [1, 2]}, "must have one length")],
)
def test_a_result_of_fn_that_is_no_batch_is_refused(result, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        write([{"n": 1}], tmp_path, fn=lambda batch: result)
    assert raised.value.__notes__ == ["Raised by fn, on the batch that starts with sample 0."]


def test_a_packed_batch_is_stored_without_its_flag(tmp_path):
    data = al.dataset([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4).pack(4)
    write(data, tmp_path, format="jsonl", fn=dict)
    rows = list(map(json.loads, parts(tmp_path)[0].read_text().splitlines()))
    assert [row["input_ids"] for row in rows] == [[1, 2, 3, 1], [2, 3, 1, 2], [3, 1, 2, 3]]
    assert "use_cache" not in rows[0]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "tokens"])
def test_plain_dicts_are_stored_as_other_mappings_are(tmp_path, format):
    rows = [
        {"input_ids": np.arange(n % 4), "score": None if n % 3 else n / 2, f"extra{n % 2}": True}
        for n in range(100)
    ]
    al.write(rows, tmp_path / "dicts", format=format)
    al.write([types.MappingProxyType(row) for row in rows], tmp_path / "others", format=format)
    stored = [
        [path.read_bytes() for path in sorted((tmp_path / name).glob("part-*"))]
        for name in ("dicts", "others")
    ]
    assert stored[0] == stored[1] != []


def test_jsonl_refuses_a_type_that_changes_after_rows_that_are_alike(tmp_path):
    for alike, other in [(1, "one"), (np.zeros(2), np.zeros(()))]:
        with pytest.raises(al.DataError, match=r"'x' is .* in sample 5, but .* in sample 0"):
            write([{"x": alike}] * 5 + [{"x": other}], tmp_path, format="jsonl", overwrite=True)


@pytest.mark.parametrize(
    "values",
    [
        [1, -(1 << 63)],
        [0.5, 2.0],
        [True, False],
        ["", "é"],
        ["", ""],
        [b"\0", b""],
        [np.float32(1), np.float32(2)],
        [[1], [], [2, 3]],
        [[0.5], []],
        [np.int16([]), np.int16([])],
        [np.uint8([1, 2, 3])[::2], np.uint8([3])],
        [np.array([True]), np.array([False, True])],
    ],
)
def test_a_column_in_parquet_is_what_pyarrow_makes_of_its_values(tmp_path, values):
    al.write([{"a": value} for value in values], tmp_path / "out", format="parquet", num_workers=0)
    files = sorted((tmp_path / "out").glob("*.parquet"))
    written = pa.concat_tables(map(pq.read_table, files))["a"]
    assert written.combine_chunks().equals(pa.array(values))
