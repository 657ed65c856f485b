"""A Parquet column has one type in every batch, wherever its nulls are."""

import datetime
import gzip
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._cli import main
from aioloader._data.keys import BatchContext, SampleContext
from aioloader._data.stream import tree_of
from aioloader._dataset import dataset_over
from aioloader._engine.collation import Collation
from aioloader._formats.tables.node import TableNode
from tests.formats.shards import write
from tests.formats.test_parquet import exactly, parquet_of
from tests.promises.kit import local
from tests.support.fixtures import server  # noqa: F401

GOLDEN = Path(__file__).parents[1] / "golden" / "formats" / "parquet-set"
NAN, DAY = float("nan"), datetime.date(2020, 1, 2)
TABLE = pa.table(
    {
        "price": pa.array([1, 2, 3, None, None, None], pa.float32()),
        "count": pa.array([1, 2, 3, None, None, None], pa.int16()),
        "sold": [True, False, True, None, None, None],
        "day": [DAY, DAY, DAY, None, None, None],
        "name": pa.array(["a", "b", "c", None, None, None]).dictionary_encode(),
        "whole": pa.array(range(6), pa.int32()),
    }
)
BATCHES = {
    "price": [np.float32(one) for one in ([1, 2], [3, NAN], [NAN, NAN])],
    "count": [[1, 2], [3, None], [None, None]],
    "sold": [[True, False], [True, None], [None, None]],
    "day": [np.array(one, "M8[D]") for one in ([DAY, DAY], [DAY, None], [None, None])],
    "name": [["a", "b"], ["c", None], [None, None]],
    "whole": [np.int32(one) for one in ([0, 1], [2, 3], [4, 5])],
}


def by_column(data, size=2, **options):
    with local(data, size, **options) as loader:
        batches = list(loader)
    return {name: [batch[name] for batch in batches] for name in batches[0]}


def assert_same(found, expected):
    """Compare types and dtypes too. As text, NaN equals NaN."""
    assert repr(exactly(found)) == repr(exactly(expected))


def read(folder, columns, *, name="a.parquet", fill=None, **options):
    return al.read_parquet(write(folder / name, parquet_of(columns, **options)), fill=fill)


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("options", [{}, {"collate_fn": al.PadCollate()}])
@pytest.mark.parametrize("group", [2, 6])
def test_floats_are_an_array_with_nan_and_integers_a_list(tmp_path, group, options, statistics):
    data = read(tmp_path, TABLE, row_group_size=group, write_statistics=statistics)
    assert_same(by_column(data, **options), BATCHES)
    assert data[3] == dict.fromkeys(TABLE.column_names) | {"whole": 3}


def test_batches_that_a_worker_gathers_together_have_lists_too(tmp_path):
    data = read(tmp_path, {"n": [*range(400), None]}, row_group_size=400)
    batches = by_column(data, num_workers=1)["n"]
    assert_same(batches, [*([n, n + 1] for n in range(0, 400, 2)), [None]])


def test_nulls_in_one_file_or_dataset_decide_for_all(tmp_path):
    first = read(tmp_path, TABLE[:2], name="0.parquet")
    rest = read(tmp_path, TABLE[2:], name="1.parquet")
    for data in (al.read_parquet(tmp_path), first + rest, (first + rest)[:].filter(bool)):
        assert_same(by_column(data), BATCHES)
    assert_same(by_column((first + rest).cache())["count"], BATCHES["count"])


def test_a_manifest_knows_the_nulls_of_shards_that_are_not_open(server):  # noqa: F811
    read(server.root, TABLE[:2], name="0.parquet")
    read(server.root, TABLE[2:], name="1.parquet")
    manifest = server.root / "all.aiomanifest"
    assert not main(["index", str(server.root / "*.parquet"), "--manifest", str(manifest)])
    for location in (manifest, server.url(manifest.name)):
        assert_same(by_column(al.read_parquet(location)), BATCHES)
        filled = by_column(al.read_parquet(location, fill={"count": 0}))["count"]
        assert_same(filled, list(np.int16([[1, 2], [3, 0], [0, 0]])))


@pytest.mark.parametrize("name", ["v1.aiomanifest", "v2.aiomanifest"])
def test_a_stored_manifest_of_either_version_gives_one_type(server, name):  # noqa: F811
    shutil.copytree(GOLDEN, server.root, dirs_exist_ok=True)
    for location in (server.root / name, server.url(name)):
        assert_same(by_column(al.read_parquet(location)), BATCHES)
        prices = by_column(al.read_parquet(location, columns=["price"]))
        assert_same(prices, {"price": BATCHES["price"]})


def test_version_2_of_the_manifest_is_still_written(tmp_path):
    def recorded(path):
        manifest = json.loads(gzip.decompress(path.read_bytes()))
        return manifest["version"], manifest["summary"]["nulls"]

    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "new.aiomanifest"
    assert not main(["index", str(tmp_path / "*.parquet"), "--manifest", str(manifest)])
    assert recorded(manifest) == recorded(GOLDEN / "v2.aiomanifest")


def test_a_file_whose_column_has_no_type_or_lacks_a_field_has_nulls_there(tmp_path):
    read(tmp_path, {"n": [1], "x": [0.5], "s": [{"a": 1, "b": 2}]}, name="0.parquet")
    read(tmp_path, {"n": [None], "x": [None], "s": [{"a": 3}]}, name="1.parquet")
    expected = {
        "n": [[1], [None]],
        "x": [np.array([0.5]), np.array([NAN])],
        "s": [{"a": np.array([1]), "b": [2]}, {"a": np.array([3]), "b": [None]}],
    }
    assert_same(by_column(al.read_parquet(tmp_path), 1), expected)
    filled = by_column(al.read_parquet(tmp_path, fill={"n": 7}))
    assert_same(filled["n"], [np.array([1, 7])])


def test_a_null_struct_is_a_null_in_each_field(tmp_path):
    data = read(tmp_path, {"s": [{"path": "a", "x": 0.5}, None]})
    expected = [{"path": ["a"], "x": np.array([0.5])}, {"path": [None], "x": np.array([NAN])}]
    assert_same(by_column(data, 1)["s"], expected)


def test_lists_with_nulls_stay_a_list_or_are_padded(tmp_path):
    data = read(
        tmp_path, {"v": pa.array([[1], [2], [3], None], pa.list_(pa.int8()))}, row_group_size=2
    )
    one, two, three = np.int8([[1], [2], [3]])
    assert_same(by_column(data)["v"], [[one, two], [three, None]])
    padded = by_column(data, collate_fn=al.PadCollate())["v"]
    assert_same(padded, [np.int8([[1], [2]]), np.int8([[3], [0]])])


@pytest.mark.parametrize("way", ["gathered", "mapped", "streamed"])
def test_ragged_lists_with_nulls_are_a_list_in_batches_with_no_null(tmp_path, way):
    lists = [[1], [2, 3], [4, None], [5, 6], [7], None]
    nested = [[[1]], [[2], [3]], [[1], [2, 3]], [[1], [2, 3, 4]], [[7]], None]
    columns = {"v": lists, "s": [{"v": one} for one in lists], "n": nested}
    data = read(tmp_path, columns, row_group_size=2)
    if way == "streamed":
        data = al.read_parquet(tmp_path, stream=True)
    found = by_column(data.map(dict) if way == "mapped" else data)
    array = np.array
    expected = [[array([1]), array([2, 3])], [[4, None], array([5, 6])], [array([7]), None]]
    assert_same(found["v"], expected)
    assert_same(found["s"], [{"v": batch} for batch in expected])
    assert_same(found["n"], [[array(x) for x in nested[:2]], nested[2:4], [array([[7]]), None]])


def test_a_large_row_group_of_numbers_keeps_each_rows_values_together(tmp_path):
    ids = np.arange(150_001)
    columns = {
        "id": ids,
        "rare": pa.array(ids / 2, mask=ids % 1001 == 0),
        "odd": ids % 2 == 1,
        "pair": pa.FixedSizeListArray.from_arrays(pa.array(ids.repeat(2)), 2),
    }
    found = by_column(read(tmp_path, columns), len(ids))
    np.testing.assert_equal(found["rare"][0], np.where(ids % 1001, ids / 2, np.nan))
    np.testing.assert_equal(found["odd"][0], columns["odd"])
    np.testing.assert_equal(found["pair"][0], np.stack([ids, ids], axis=1))


def test_a_partition_key_with_nulls_is_a_list_unless_it_is_filled(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "year": [2020, None]}), tmp_path, ["year"])
    assert_same(by_column(al.read_parquet(tmp_path), 1)["year"], [[2020], [None]])
    filled = by_column(al.read_parquet(tmp_path, fill={"year": 0}), 1)
    assert_same(filled["year"], list(np.int32([[2020], [0]])))
    with pytest.raises(ValueError, match="'year' is int32, which cannot hold the fill 'none'"):
        len(al.read_parquet(tmp_path, fill={"year": "none"}))


def test_a_map_sees_none_and_what_it_leaves_of_floats_becomes_nan(tmp_path):
    def counted(row):
        return {"price": row["price"], "count": -1 if row["count"] is None else row["count"]}

    expected = {
        "price": [one.astype(float) for one in BATCHES["price"]],
        "count": list(np.array([[1, 2], [3, -1], [-1, -1]])),
    }
    assert_same(by_column(read(tmp_path, TABLE).map(counted)), expected)


async def awaited(row):
    return row


PASSING = {
    "map": lambda data: data.map(lambda row: {name: row[name] for name in row}),
    "random_map": lambda data: data.random_map(lambda row, rng: row),
    "map_many": lambda data: data.map_many(list),
    "coroutine": lambda data: data.map(awaited),
    "map after a coroutine": lambda data: data.map(awaited).map(dict),
    "cached maps": lambda data: data.map(dict).cache().map(dict),
    "cached coroutine": lambda data: data.map(awaited).cache(),
    "filtered subset": lambda data: data[:].map(dict).filter(bool).map(dict),
    "mix of maps": lambda data: al.mix({"a": data.map(dict)}, {"a": 1}),
    "map of a mix": lambda data: al.mix({"a": data}, {"a": 1}).map(dict),
}


@pytest.mark.parametrize(
    ("steps", "workers"), [*((name, 0) for name in PASSING), ("map", 2), ("coroutine", 1)]
)
def test_steps_that_pass_nulls_on_keep_one_type(server, steps, workers):  # noqa: F811
    shutil.copytree(GOLDEN, server.root, dirs_exist_ok=True)
    data = PASSING[steps](al.read_parquet(server.url("v2.aiomanifest")))
    with local(data, 2, num_workers=workers) as loader:
        batches = list(itertools.islice(loader, 3))
    expected = BATCHES | {
        "price": [one.astype(float) for one in BATCHES["price"]],
        "whole": [one.astype(int) for one in BATCHES["whole"]],
    }
    assert_same({name: [batch[name] for batch in batches] for name in expected}, expected)


def test_a_null_among_a_maps_numpy_floats_is_nan_too(tmp_path):
    data = read(tmp_path, {"x": [0.5, None]}).map(lambda row: {"x": row["x"] and np.half(row["x"])})
    assert_same(by_column(data)["x"], [np.half([0.5, NAN])])


def test_a_map_is_judged_column_by_column(tmp_path):
    data = read(tmp_path, TABLE).filter(lambda row: row["count"] is not None)
    found = by_column(data.map(lambda row: {"count": row["count"] + 1, "sold": row["sold"]}))
    assert_same(
        found, {"count": [np.array([2, 3]), np.array([4])], "sold": [[True, False], [True]]}
    )


def test_a_map_may_pass_on_null_structs_and_lists_or_make_something_else_of_them(tmp_path):
    data = read(tmp_path, {"s": [{"n": 1}, None], "v": [[2], None]})
    expected = {"s": [{"n": [1]}, {"n": [None]}], "v": [[np.array([2])], [None]]}
    assert_same(by_column(data.map(dict), 1), expected)
    unwrapped = data.map(lambda row: {"s": row["s"] and str(row["s"]["n"])})
    assert_same(by_column(unwrapped), {"s": [["1", None]]})


def test_a_null_that_a_large_set_did_not_count_is_refused(tmp_path):
    data = read(tmp_path, {"n": [*range(599), None]}, row_group_size=1, write_statistics=False)
    assert_same(by_column(data[:2])["n"], [np.array([0, 1])])
    with pytest.raises(al.DataError, match=r"field 'n'.*fill="):
        by_column(data[-2:])


@pytest.mark.parametrize("through", [lambda data: data, lambda data: data.map(dict)])
def test_lists_of_lists_are_stacked_with_the_batch_first(tmp_path, through):
    boxes = np.arange(24).reshape(2, 3, 4)
    assert_same(by_column(through(read(tmp_path, {"b": boxes.tolist()})))["b"], [boxes])
    ragged = through(read(tmp_path, {"b": [[[1, 2]], [[3, 4], [5, 6]]]}, name="b.parquet"))
    with pytest.raises(ValueError, match="PadCollate"):
        by_column(ragged)
    padded = by_column(ragged, collate_fn=al.PadCollate())["b"]
    assert_same(padded, [np.array([[[1, 2], [0, 0]], [[3, 4], [5, 6]]])])


def test_padding_keeps_the_files_dtypes_where_they_hold_the_fill(tmp_path):
    small = pa.array([[1], [2, 3]], pa.list_(pa.uint8()))
    data = read(tmp_path, {"price": np.float32([1, 2]), "ids": small, "labels": small})
    expected = {
        "price": [np.float32([1, 2])],
        "ids": [np.uint8([[1, 0], [2, 3]])],
        "labels": [np.int64([[1, -100], [2, 3]])],
    }
    assert_same(by_column(data, collate_fn=al.PadCollate()), expected)


def test_fill_gives_nulls_a_value_in_samples_and_batches(tmp_path):
    fill = {"price": 0, "count": np.int64(-1), "sold": False, "day": DAY, "name": ""}
    data = read(tmp_path, TABLE, fill=fill)
    assert data[5] == fill | {"whole": 5}
    expected = {
        "price": [np.float32([1, 2, 3, 0, 0, 0])],
        "count": [np.int16([1, 2, 3, -1, -1, -1])],
        "sold": [np.array([1, 0, 1, 0, 0, 0], bool)],
        "day": [np.array([DAY] * 6, "M8[D]")],
        "name": [["a", "b", "c", "", "", ""]],
        "whole": [np.arange(6, dtype=np.int32)],
    }
    assert_same(by_column(data, 6), expected)
    assert len(data.filter(lambda row: row["count"] < 0, columns=["count"])) == 3


def test_fill_takes_lists_structs_and_columns_that_are_all_null(tmp_path):
    fill = {"v": [0, 0], "s": {"a": "none"}, "unset": 0.5}
    data = read(
        tmp_path, {"v": [[1, 2], None], "s": [None, {"a": "b"}], "unset": [None] * 2}, fill=fill
    )
    expected = {
        "v": [np.array([[1, 2], [0, 0]])],
        "s": [{"a": ["none", "b"]}],
        "unset": [np.full(2, 0.5)],
    }
    assert_same(by_column(data), expected)


def test_no_cache_serves_the_samples_of_another_fill(tmp_path):
    path = write(tmp_path / "a.parquet", parquet_of({"n": [*range(9), None]}))
    cache = al.Cache(tmp_path / "decoded", 1 << 24)
    for fill, expected in ((None, None), ({"n": -1}, -1), ({"n": -2}, -2)):
        data = al.read_parquet(path, cache=cache, fill=fill)
        assert data[9] == data.cache(tmp_path / "samples")[9] == {"n": expected}


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (0, "fill maps columns"),
        ({"count": None}, "None is a null"),
        ({"cost": 0}, r"fill names \['cost'\].*'count'"),
        ({"count": 0.5}, "'count' is int16, which cannot hold the fill 0.5"),
        ({"count": NAN}, "cannot hold"),
        ({"count": 1 << 20}, "cannot hold"),
        ({"price": "free"}, "cannot hold"),
        ({"name": 0}, "cannot hold"),
    ],
)
def test_a_fill_that_does_not_fit_is_refused_at_open(tmp_path, fill, message):
    with pytest.raises((TypeError, ValueError), match=message):
        len(read(tmp_path, TABLE, fill=fill))


def awkward_columns(count=96):
    """Return columns of each kind: whole, with a few nulls, and with nulls in most rows."""
    floats, numbers = pa.list_(pa.float32(), 2), pa.list_(pa.int16())
    image = pa.struct([("bytes", pa.binary()), ("size", pa.struct([("width", pa.uint8())]))])
    mixed = [("x", pa.float32()), ("big", pa.uint64()), ("at", pa.date32()), ("ids", numbers)]
    kinds = {
        "int8": (pa.int8(), lambda n: n % 100),
        "uint64": (pa.uint64(), lambda n: n << 57),
        "float32": (pa.float32(), lambda n: n / 4),
        "bool": (pa.bool_(), lambda n: n % 3 == 0),
        "time": (pa.timestamp("us", "UTC"), lambda n: n),
        "clock": (pa.time32("ms"), lambda n: n),
        "text": (pa.string(), lambda n: "é\0" * (n % 5)),
        "long text": (pa.large_string(), lambda n: "é" * (400 + n)),
        "bytes": (pa.binary(3), lambda n: b"%3d" % n),
        "category": (pa.dictionary(pa.int32(), pa.string()), lambda n: f"kind {n % 3}"),
        "decimal": (pa.decimal128(5, 0), lambda n: n),
        "labels": (pa.list_(pa.uint8()), lambda n: [n % 7] * (n % 4)),
        "even": (numbers, lambda n: [n, 1]),
        "even by batch": (numbers, lambda n: [n] * (n // 8 % 3)),
        "long lists": (numbers, lambda n: [n] * (300 * (n < 8) + n % 2)),
        "holes": (numbers, lambda n: [n, None if n == 17 else 1]),
        "days": (pa.list_(pa.date32()), lambda n: [DAY]),
        "points": (pa.list_(floats), lambda n: [[n, 0.5]] * (n % 3)),
        "grid": (pa.list_(numbers), lambda n: [[n, 1], [2, 3]]),
        "tags": (pa.list_(pa.string()), lambda n: ["a", "b"][: n % 3]),
        "map": (pa.map_(pa.string(), pa.int8()), lambda n: [("a", n % 9)]),
        "image": (image, lambda n: {"bytes": b"x" * n, "size": {"width": n} if n % 50 else None}),
        "struct": (pa.struct(mixed), lambda n: {"x": 0.5, "big": n, "at": DAY, "ids": [n]}),
    }
    return {
        f"{name}, {how}": pa.array([None if is_null(n) else make(n) for n in range(count)], kind)
        for name, (kind, make) in kinds.items()
        for how, is_null in {
            "whole": lambda n: False,
            "a few nulls": lambda n: n % 41 == 9,
            "mostly null": lambda n: n % 20 > 1,
        }.items()
    }


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.slow
def test_gathered_batches_are_those_that_samples_give(tmp_path, is_joined):
    columns = awkward_columns()
    whole = tree_of(read(tmp_path, columns, row_group_size=36))
    edges = range(0, len(whole) + 1, 8)
    keys = np.arange(192).reshape(2, -1).T.ravel()[:96] if is_joined else np.arange(96)
    fills = {"even, whole": 0.5, "ids": 1 << 20}
    for name in columns:
        data = dataset_over(whole.select([name]))
        data = data + data[::-1] if is_joined else data
        node = tree_of(data)
        samples = list(node.read(keys, SampleContext.of(BatchContext(), len(keys))))
        for collate_fn in (None, al.PadCollate(), al.PadCollate(fills, multiple_of=4)):
            collation = Collation(node, collate_fn)
            for start, gathered in zip(
                edges, node.gather_many(keys, edges, np.empty), strict=False
            ):
                try:
                    expected = collation.collate(
                        samples[start : start + 8], np.empty, str, None, ()
                    )
                except ValueError:
                    expected = None
                assert_same(collation.finish(gathered), expected)


def test_no_kind_of_column_has_the_samples_read(tmp_path, monkeypatch):
    columns = awkward_columns()
    usable = {name: one for name, one in columns.items() if not name.startswith(("holes", "days"))}
    data = read(tmp_path, usable)
    monkeypatch.delattr(TableNode, "read_rows")
    with local(data, 64, shuffle=True, collate_fn=al.PadCollate()) as loader:
        assert sum(len(batch["int8, a few nulls"]) for batch in loader) == 96


def test_a_sample_is_the_same_alone_as_among_others(tmp_path):
    data = read(tmp_path, awkward_columns(), row_group_size=36)
    with local(data, 96, collate_fn=list) as loader:
        (together,) = loader
    assert_same([data[n] for n in range(96)], together)


@pytest.mark.slow
def test_common_tables_are_read_and_written_without_importing_pandas(tmp_path):
    (tmp_path / "pandas.py").write_text("import os; os._exit(9)")
    (tmp_path / "a.csv").write_text("n,x,name\n1,0.25,a\n,,\n2,NA,b\n")
    read(tmp_path, TABLE.append_column("ids", pa.array([[1], [], None] * 2)))
    script = """
import aioloader as al
for data in al.read_parquet("a.parquet", fill={"count": 0, "price": 1}), al.read_csv("a.csv"):
    with al.DataLoader(data, 4, collate_fn=al.PadCollate()) as loader:
        assert list(loader) and data[0]
al.write([{"n": 1, "text": "a", "ids": [1, 2]}], "out", format="parquet", num_workers=0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)
