import datetime
import io
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._base.errors import DataError
from aioloader._engine.collation import Collation
from aioloader._formats.parquet.row_groups import RowGroup
from tests.formats.shards import mutants, opened, read_all, rows, write

NOON = datetime.datetime(2020, 1, 2, 12)


def parquet_of(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def table(ids):
    return {
        "id": pa.array(ids, pa.int32()),
        "x": pa.array([[n, n / 2] for n in ids], pa.list_(pa.float32())),
        "name": [f"n{n}" for n in ids],
        "image": [bytes([n % 256]) * (n % 7) for n in ids],
    }


def exactly(value):
    """Make a value comparable, types included."""
    if isinstance(value, np.ndarray):
        assert value.flags.writeable
        return "array", str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    return list(map(exactly, value)) if isinstance(value, list) else (type(value), value)


def i2(*values):
    return np.array(values, "i2")


SHORTS = pa.list_(pa.int16())
TENSORS = np.arange(12, dtype="i2").reshape(2, 2, 3)
CASES = {
    "bool": (pa.array([True, False]), [True, False]),
    "uint64": (pa.array([2**64 - 1, 0], pa.uint64()), [2**64 - 1, 0]),
    "float16": (pa.array(np.array([0.5, 2], "f2")), [0.5, 2.0]),
    "null": (pa.nulls(2), [None, None]),
    "binary": (pa.array([b"\0\xff", b""], pa.large_binary()), [b"\0\xff", b""]),
    "fixed binary": (pa.array([b"a\0", b"\0\0"], pa.binary(2)), [b"a\0", b"\0\0"]),
    "dictionary": (pa.array(["é", "b", "é"]).dictionary_encode(), ["é", "b", "é"]),
    "dictionaries in lists": (
        pa.array([["a", "b"], ["a"]]).cast(pa.list_(pa.dictionary(pa.int32(), pa.string()))),
        [["a", "b"], ["a"]],
    ),
    "strings": (pa.array(["é", "", "b"]), ["é", "", "b"]),
    "ragged pairs": (
        pa.array([[[1, 2]], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int16(), 2))),
        [i2([1, 2]), i2([3, 4], [5, 6])],
    ),
    "even lists": (pa.array([[1, 2], [3, 4]], SHORTS), [i2(1, 2), i2(3, 4)]),
    "empty lists": (pa.array([[], []], SHORTS), [i2(), i2()]),
    "ragged lists": (pa.array([[1], [], [2, 3]], SHORTS), [i2(1), i2(), i2(2, 3)]),
    "null items": (pa.array([[1, None], [2]], SHORTS), [[1, None], i2(2)]),
    "lists of lists": (pa.array([[[1], [2]], []], pa.list_(SHORTS)), [[i2(1), i2(2)], []]),
    "lists of text": (pa.array([["a", None], []]), [["a", None], []]),
    "matrices": (
        pa.array(TENSORS.tolist(), pa.list_(pa.list_(pa.int16(), 3), 2)),
        list(TENSORS),
    ),
    "tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), list(TENSORS)),
    "structs": (
        pa.array(
            [{"a": [1], "b": {"c": None}}],
            pa.struct({"a": SHORTS, "b": pa.struct({"c": pa.int8()})}),
        ),
        [{"a": i2(1), "b": {"c": None}}],
    ),
    "lists of structs": (pa.array([[{"a": 1}, None], []]), [[{"a": 1}, None], []]),
    "maps": (
        pa.array([[("k", 1), ("l", None)], []], pa.map_(pa.string(), pa.int8())),
        [[["k", 1], ["l", None]], []],
    ),
    "decimals": (pa.array([Decimal("1.10")]), [Decimal("1.10")]),
    "timestamps": (pa.array([NOON], pa.timestamp("ns", "UTC")), [np.datetime64(NOON, "ns")]),
    "dates": (pa.array([NOON.date()]), [np.datetime64("2020-01-02")]),
    "times": (pa.array([NOON.time()], pa.time32("ms")), [np.timedelta64(12, "h")]),
}


@pytest.mark.parametrize("nulls", [0, 1])
@pytest.mark.parametrize("case", CASES)
async def test_each_type_reads_the_same_beside_a_null_or_not(tmp_path, case, nulls):
    column, expected = CASES[case]
    column = pa.concat_arrays([pa.nulls(nulls, column.type), column])
    path = write(tmp_path / "a.parquet", parquet_of({"a.b": column}))
    if nulls and case in ("matrices", "tensors") and int(pa.__version__.split(".")[0]) < 26:
        with pytest.raises(DataError, match="needs pyarrow 26"):
            await read_all(al.read_parquet, path)
        return
    values = [sample["a.b"] for sample in await read_all(al.read_parquet, path)]
    assert exactly(values) == exactly([None] * nulls + expected)


async def test_a_batch_is_gathered_across_files_and_row_groups(tmp_path):
    write(tmp_path / "0.parquet", parquet_of(table(range(25)), row_group_size=10))
    write(tmp_path / "1.parquet", parquet_of(pa.table(table([0])).slice(0, 0)))
    write(tmp_path / "2.parquet", parquet_of(dict(reversed(table(range(25, 3000)).items()))))
    source, ids = await opened(al.read_parquet, tmp_path / "*"), [2999, 3, 24, 25, 3, 1500]
    async with source.hold(rows(*ids)):
        batch = Collation(source, None).finish(source.gather(rows(*ids), np.empty))
    assert exactly(batch) == exactly(
        table(ids) | {"id": np.array(ids, "i4"), "x": np.array([[n, n / 2] for n in ids], "f4")}
    )
    assert [sample["name"] for sample in source.read_rows(rows(*ids))] == batch["name"]
    assert source.layout().file_rows.tolist() == [25, 0, 2975]
    assert [n for n in source.layout().block_rows if n] == [10, 10, 5, 2975]
    assert source.schema == {"id": "int32", "x": "float32[-1]", "name": "string", "image": "bytes"}
    assert source.dtypes() == {"id": np.int32, "x": np.float32}
    assert source.locate(26) == f"row 1 of {tmp_path / '2.parquet'}"
    assert source.select(["name"]).read_rows(rows(7)) == [{"name": "n7"}]


async def test_a_row_group_is_decoded_once(tmp_path, monkeypatch):
    decoded, decode = [], RowGroup.tables
    monkeypatch.setattr(
        RowGroup, "tables", lambda self: decoded.append(self.number) or decode(self)
    )
    path = write(tmp_path / "a.parquet", parquet_of(table(range(30)), row_group_size=10))
    source = await opened(al.read_parquet, path)
    for batch in np.random.default_rng(0).permutation(30).reshape(10, 3):
        async with source.hold(batch):
            assert [sample["id"] for sample in source.read_rows(batch)] == batch.tolist()
    assert sorted(decoded) == [0, 1, 2]


async def test_other_columns_are_not_decoded(tmp_path):
    data = parquet_of({"s": [{"a": 1, "b": 2}], "bad": ["spoil"], "id": [7]}, compression="none")
    start = pq.read_metadata(io.BytesIO(data)).row_group(0).column(2).data_page_offset
    path = write(tmp_path / "a.parquet", data[:start] + b"\xff" * 8 + data[start + 8 :])
    assert await read_all(al.read_parquet, path, ["id", "s"]) == [{"id": 7, "s": {"a": 1, "b": 2}}]
    with pytest.raises(DataError, match=r"row group 0 of .*a\.parquet"):
        await read_all(al.read_parquet, path)


async def test_unpickling_does_not_load_pyarrow(tmp_path):
    source = await opened(al.read_parquet, write(tmp_path / "a.parquet", parquet_of(table([1]))))
    source.read_rows(rows(0))
    code = (
        "import pickle, sys, numpy; source = pickle.load(sys.stdin.buffer);"
        "print('pyarrow' in sys.modules, source.read_rows(numpy.array([0]))[0]['name'])"
    )
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(source))
    assert output.split() == [b"False", b"n1"]


async def test_one_loader_may_read_while_another_pickles_the_source(tmp_path):
    path = write(tmp_path / "a.parquet", parquet_of(table(range(30)), row_group_size=1))
    source, unread = await opened(al.read_parquet, path), list(range(2, 30))
    source.read_rows(rows(0, 1))

    class Interrupted(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, RowGroup) and unread:
                source.read_rows(rows(unread.pop()))
            return NotImplemented

    Interrupted(buffer := io.BytesIO()).dump(source)
    assert pickle.loads(buffer.getvalue()).read_rows(rows(7))[0]["id"] == 7


async def test_files_must_agree_on_the_columns_that_are_read(tmp_path):
    write(tmp_path / "a.parquet", parquet_of({"id": [1], "x": [1], "y": [1]}))
    write(tmp_path / "b.parquet", parquet_of({"id": [2], "x": ["1"]}))
    assert await read_all(al.read_parquet, tmp_path / "*", ["id"]) == [{"id": 1}, {"id": 2}]
    with pytest.raises(DataError, match=r"b\.parquet has the columns"):
        await opened(al.read_parquet, tmp_path / "*")
    with pytest.raises(DataError, match=r"'x' is string in .*b\.parquet, but int64"):
        await opened(al.read_parquet, tmp_path / "*", ["x"])
    with pytest.raises(ValueError, match=r"b\.parquet has no column 'y'"):
        await opened(al.read_parquet, tmp_path / "*", ["y"])


async def test_a_column_has_the_type_of_the_first_file_with_a_value_in_it(tmp_path):
    for number, column in enumerate([pa.nulls(1), pa.array([1], pa.int32()), pa.nulls(1), ["1"]]):
        write(tmp_path / f"{number}.parquet", parquet_of({"x": column}))
    source = await opened(al.read_parquet, tmp_path / "{0..2}.parquet")
    assert (source.schema, source.dtypes()) == ({"x": "int32"}, {"x": np.int32})
    with pytest.raises(DataError, match=r"'x' is string in .*3\.parquet, but int32 in .*1\.par"):
        await opened(al.read_parquet, tmp_path / "*")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "not a Parquet file"),
        (lambda data: data[:-20], "cut short"),
        (lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1", "footer claims"),
        (lambda data: data[:-4] + b"PARE", "encrypted"),
        (lambda data: data[:4] + data[200:], "outside the file"),
    ],
)
async def test_each_fault_has_its_own_message(tmp_path, spoil, message):
    path = write(tmp_path / "a.parquet", spoil(parquet_of(table(range(9)))))
    with pytest.raises(DataError, match=rf"a\.parquet.*{message}"):
        await opened(al.read_parquet, path)


async def test_a_bomb_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("aioloader._formats.decoding._FREE_BYTES", 4 << 20)
    column = pa.DictionaryArray.from_arrays(np.zeros(50_000, "i4"), ["x" * (1 << 20)])
    data = parquet_of({"a": column}, store_schema=False, compression="zstd", write_statistics=False)
    with pytest.raises(DataError, match="decompression bomb"):
        await read_all(al.read_parquet, write(tmp_path / "a.parquet", data))


async def test_mutated_files_are_refused_or_read(tmp_path):
    data = parquet_of(table(range(9)), row_group_size=5, store_schema=False, compression="none")
    refused = 0
    for number, mutant in enumerate(mutants(data, 120)):
        try:
            samples = await read_all(al.read_parquet, write(tmp_path / f"{number}.parquet", mutant))
        except DataError:
            refused += 1
        else:
            assert len(samples) == 9
    assert 40 < refused < 120
