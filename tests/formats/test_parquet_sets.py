"""Sets of Parquet files as other tools write them."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._formats.parquet.node import ParquetNode
from aioloader._storage.storage import Storage
from tests.formats.shards import opened, rows
from tests.formats.test_parquet import NOON, exactly


def shards(folder, *columns):
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"a": column}), folder / f"{number}.parquet")
    return al.read_parquet(folder / "*.parquet")


def batch_of(data):
    with al.DataLoader(data, len(data), num_workers=0) as loader:
        return next(iter(loader))


UNIFIED = {
    "null field": ([{"b": "p"}], [{"b": None}], [{"b": "p"}, {"b": None}]),
    "empty lists": ([[]], [[1]], [np.zeros(0, "i8"), np.ones(1, "i8")]),
    "field order": (
        [[{"x": 1, "y": "a"}]],
        [[{"y": "b", "x": 2}, None], None],
        [[{"x": 1, "y": "a"}], [{"x": 2, "y": "b"}, None], None],
    ),
    "another field": ([{"x": 1}], [{"x": 2, "y": 3}], [{"x": 1, "y": None}, {"x": 2, "y": 3}]),
    "widths": (
        pa.array([[1], [2, 3]], pa.list_(pa.int8())),
        pa.array([[1 << 40]], pa.large_list(pa.int64())),
        [np.array([1]), np.array([2, 3]), np.array([1 << 40])],
    ),
    "integers and floats": ([1], [0.5], [1.0, 0.5]),
    "precision": ([Decimal("1.25")], [Decimal("166.25")], [Decimal("1.25"), Decimal("166.25")]),
    "decimals and integers": ([Decimal("1.5")], [3], [Decimal("1.5"), Decimal("3.0")]),
    "units": (
        pa.array([NOON], pa.timestamp("ms", "UTC")),
        pa.array([NOON], pa.timestamp("us")),
        [np.datetime64(NOON, "us")] * 2,
    ),
    "categorical and bytes": (pa.array(["a"]).dictionary_encode(), [b"b"], [b"a", b"b"]),
    "an empty shard": (pa.array([], pa.float64()), ["a"], ["a"]),
}


@pytest.mark.parametrize("case", UNIFIED)
def test_shards_whose_types_can_be_unified_read_together(tmp_path, case):
    *columns, expected = UNIFIED[case]
    data = shards(tmp_path, *columns)
    assert exactly([data[n]["a"] for n in range(len(data))]) == exactly(expected)


def test_a_shard_keeps_its_own_type_in_another_set_of_the_same_cache(tmp_path):
    shards(tmp_path, pa.array([1], pa.int8()), pa.array([300], pa.int16()))
    cache = al.Cache(tmp_path / "cache", 1 << 24)
    for pattern, dtype in [("0", "int8"), ("*", "int16"), ("0", "int8")]:
        data = al.read_parquet(tmp_path / f"{pattern}.parquet", cache=cache)
        assert batch_of(data)["a"].dtype == dtype


def test_a_shard_with_no_columns_is_passed_over(tmp_path):
    pq.write_table(pa.table({}), tmp_path / "-.parquet")
    assert batch_of(shards(tmp_path, [1, 2]))["a"].tolist() == [1, 2]


@pytest.mark.parametrize("exact", [[2**53 + 1], [[2**53 + 1]], [Decimal("0.1")]], ids=str)
def test_a_number_is_not_rounded_to_fit_another_shard(tmp_path, exact):
    data = shards(tmp_path, exact, [[0.5]] if isinstance(exact[0], list) else [0.5])
    with pytest.raises(al.DataError, match=r"0\.parquet.* 'a' float64.*rounding"):
        data[0]


@pytest.mark.parametrize(
    ("nest", "kind"),
    [
        (lambda x: [x], lambda item: pa.list_(item, 1)),
        (lambda x: [("k", {"n": x})], lambda item: pa.map_(pa.string(), pa.struct({"n": item}))),
    ],
    ids=["fixed-size list", "map"],
)
def test_a_nested_decimal_is_not_rounded_either(tmp_path, nest, kind):
    exact = pa.array([nest(Decimal("0.1"))], kind(pa.decimal128(2, 1)))
    data = shards(tmp_path, exact, pa.array([nest(0.5)], kind(pa.float64())))
    with pytest.raises(al.DataError, match="decimals would be rounded"):
        data[0]


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [{"n": 1, "t": x}, None]])
def test_int96_timestamps_are_exact_or_refused(tmp_path, nest, store_schema):
    times = [NOON, datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]
    pq.write_table(
        pa.table({"a": list(map(nest, times)), "id": range(3)}),
        path := tmp_path / "a.parquet",
        row_group_size=1,
        use_deprecated_int96_timestamps=True,
        store_schema=store_schema,
    )
    data = al.read_parquet(path)
    assert data[0]["a"] == nest(np.datetime64(NOON, "ns"))
    for row, date in [(1, "9999-12-31"), (2, "0001-01-01")]:
        with pytest.raises(al.DataError, match=f"'a' has the INT96 timestamp {date}.* range"):
            data[row]
    assert al.read_parquet(path, columns=["id"])[1] == {"id": 1}


@pytest.fixture
def hive(tmp_path):
    columns = {"x": [0, 1, 2], "year": [2023, 2024, 2024], "label": ["a/b c", "dog", None]}
    root = tmp_path / "lr=0.1" / "set"
    pq.write_to_dataset(pa.table(columns), root, partition_cols=["year", "label"])
    return root


def by_x(data):
    return sorted((data[n] for n in range(len(data))), key=lambda sample: sample["x"])


@pytest.mark.parametrize("name", ["folder", "pattern", "list", "relative"])
def test_partition_folders_give_their_columns(hive, monkeypatch, name):
    monkeypatch.chdir(hive)
    ways = {"folder": hive, "pattern": hive / "**/*.parquet", "relative": "*/*/*.parquet"}
    data = al.read_parquet(ways.get(name) or sorted(hive.rglob("*.parquet")))
    assert by_x(data) == [
        {"x": 0, "year": 2023, "label": "a/b c"},
        {"x": 1, "year": 2024, "label": "dog"},
        {"x": 2, "year": 2024, "label": None},
    ]
    batch = batch_of(data)
    assert exactly(batch["year"]) == exactly(np.array([2023, 2024, 2024], "i4"))
    assert batch["label"] == ["a/b c", None, "dog"]


def test_a_folder_that_the_path_spells_out_is_a_column_only_on_request(hive):
    assert al.read_parquet(hive / "year=2023")[0] == {"x": 0, "label": "a/b c"}
    assert al.read_parquet(hive / "year=2023", columns=["year"])[0] == {"year": 2023}
    assert al.read_parquet(hive, columns=["x"])[0] == {"x": 0}


def test_a_file_that_lacks_a_key_has_none_for_it(tmp_path):
    for number, folder in enumerate(["year=2023", "year=2024/month=5"]):
        (tmp_path / folder).mkdir(parents=True)
        shards(tmp_path / folder, [number])
    assert [al.read_parquet(tmp_path)[n] for n in (0, 1)] == [
        {"a": 0, "year": 2023, "month": None},
        {"a": 1, "year": 2024, "month": 5},
    ]
    listed = al.read_parquet(sorted(tmp_path.rglob("*.parquet")))
    assert listed[1] == {"a": 1, "year": 2024}


def test_a_stored_column_wins_over_a_folder_of_its_name(tmp_path):
    (tmp_path / "a=1").mkdir()
    shards(tmp_path / "a=1", ["stored"])
    assert al.read_parquet(tmp_path)[0] == {"a": "stored"}


@pytest.mark.parametrize("columns", [None, ["key"], ["key", "a"]])
async def test_one_shard_with_the_summary_of_its_set_reads_as_in_the_set(tmp_path, columns):
    for key, column in [("1", [1]), ("x", [0.5])]:
        (tmp_path / f"key={key}").mkdir()
        shards(tmp_path / f"key={key}", column)
    summary = json.loads(json.dumps((await opened(al.read_parquet, tmp_path)).summary()))
    whole = await opened(al.read_parquet, tmp_path, columns)
    one = ParquetNode(tmp_path / "key=1" / "0.parquet", columns, Storage(), summary=summary)
    await one.open()
    assert exactly(one.read_rows(rows(0))) == exactly(whole.read_rows(rows(0)))
    sizes = ParquetNode.block_sizes(summary, columns, whole.layout().block_rows)
    assert sizes == (whole.layout().window, whole.layout().block_bytes)


def test_control_characters_in_a_file_are_escaped_in_errors(tmp_path):
    with pytest.raises(al.DataError, match=r"\\x1b\[2J"):
        len(shards(tmp_path, [{"\x1b[2J": 1}], [1]))
