"""How row groups are decoded into memory or into the cache, and read from there."""

import hashlib
import io
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._base.context import update_io_context
from aioloader._data.stream import tree_of
from aioloader._formats.parquet import footer, thrift
from aioloader._formats.parquet.row_groups import RowGroup
from aioloader._formats.tables import reader
from aioloader._storage.cache.decoded import DecodedReader
from aioloader._storage.local.file import LocalFile
from aioloader._storage.storage import Storage
from tests.formats.shards import opened, read_all, rows, write
from tests.formats.test_parquet import exactly, parquet_of, table

GOLDEN = Path(__file__).parents[1] / "golden" / "formats"
GOLDEN_COLUMNS = table([1, 2]) | {"ragged": [[1], None], "price": [Decimal("1.5"), None]}


def varied(count):
    """Return rows of every kind of storage, with nulls in some segments alone."""
    return [
        {
            "id": n,
            "maybe": None if n % 701 == 0 else n / 2,
            "tokens": None if n % 97 == 0 else np.arange(n % 9, dtype="i8"),
            "text": None if n % 11 == 0 else "é" * (n % 40),
            "kind": None if n % 13 == 0 else f"kind {n % 5}",
            "meta": {"a": n},
        }
        for n in range(count)
    ]


def save(path, samples, **options):
    columns = pa.Table.from_pylist(samples)
    columns = columns.set_column(4, "kind", columns["kind"].dictionary_encode())
    return write(path, parquet_of(columns, **options))


def recording(monkeypatch, owner, name):
    """Return a list that gains the arguments of each call of a method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or method(*args))
    return calls


def entries_in(folder):
    return list(folder.rglob("*-decoded"))


@pytest.fixture
def through_the_cache(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_KEPT_BYTES", 0)


MAPS = pytest.mark.parametrize("maps", [False, True], ids=["copied", "mapped"])


@MAPS
@pytest.mark.parametrize("budget", [1, 600_000, 1 << 30], ids=["none", "some", "all"])
async def test_rows_are_the_same_from_the_disk_and_from_memory(tmp_path, monkeypatch, maps, budget):
    for limit in ("_MAX_MAPPED_BYTES", "_MAX_COPIED_BYTES"):
        monkeypatch.setattr(f"aioloader._formats.tables.reader.{limit}", budget)
    monkeypatch.setattr("aioloader._formats.tables.reader._MIN_MAP_BYTES", 50_000)
    samples, rng = varied(7_050), np.random.default_rng(0)
    path = save(tmp_path / "a.parquet", samples, row_group_size=1_750)
    source = await opened(al.read_parquet, path, cache=al.Cache(tmp_path / "cache", 1 << 30))
    update_io_context(mmap_allowed=maps)
    for size in (1, 3, 200, 200, 40, 2, 200):
        indices = rng.integers(0, len(samples), size)
        assert exactly(source.read_rows(indices)) == exactly([samples[n] for n in indices])
        assert sum(len(one.content) for one in source._reader._loaded.values()) <= budget


@pytest.mark.usefixtures("through_the_cache")
async def test_shuffled_batches_soon_take_no_read(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet_of(table(range(4_000)), row_group_size=1_000))
    source = await opened(al.read_parquet, path)
    first, *others = np.random.default_rng(0).permutation(4_000).reshape(-1, 200)
    source.gather(first, np.empty)
    reads = recording(monkeypatch, DecodedReader, "read")
    for batch in others:
        assert source.gather(batch, np.empty)["name"] == [f"n{n}" for n in batch]
    assert not reads


@pytest.mark.usefixtures("through_the_cache")
async def test_a_row_group_that_stays_on_the_disk_has_its_directory_read_once(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(reader, "_MAX_COPIED_BYTES", 1)
    path = write(tmp_path / "a.parquet", parquet_of(table(range(3_000))))
    source = await opened(al.read_parquet, path)
    parsed = recording(monkeypatch, reader, "read_directory")
    for batch in np.random.default_rng(0).integers(0, 3_000, (5, 8)):
        assert source.gather(batch, np.empty)["name"] == [f"n{n}" for n in batch]
    assert len(parsed) == 1


@MAPS
async def test_damage_to_an_entry_in_use_is_not_served(tmp_path, monkeypatch, maps):
    monkeypatch.setattr("aioloader._storage.cache.views._PATIENCE", 0)
    path = write(tmp_path / "a.parquet", parquet_of({"id": range(80_000)}))
    source = await opened(al.read_parquet, path, cache=al.Cache(tmp_path / "cache", 1 << 24))
    update_io_context(mmap_allowed=maps)
    indices = np.arange(500)
    assert source.gather(indices, np.empty)["id"].tolist() == indices.tolist()
    (entry,) = entries_in(tmp_path / "cache")
    with entry.open("r+b") as file:
        file.write(b"\xff" * 800)
    os.utime(entry, (1, 1))
    assert source.gather(indices, np.empty)["id"].tolist() == indices.tolist()


def ids_in_an_epoch(data, **options):
    with al.DataLoader(data, 500, **options) as loader:
        return np.concatenate([batch["id"] for batch in loader])


def test_a_small_set_is_decoded_once_and_never_written(tmp_path, monkeypatch):
    data = al.read_parquet(
        save(tmp_path / "a.parquet", varied(3_000), row_group_size=300), columns=["id", "text"]
    )
    decoded, written = (recording(monkeypatch, RowGroup, name) for name in ("tables", "write"))
    for _ in range(2):
        assert sorted(ids_in_an_epoch(data, shuffle=True)) == list(range(3_000))
    assert data[1_234]["id"] == 1_234
    assert (len(decoded), len(written)) == (10, 0)


@pytest.mark.usefixtures("through_the_cache")
def test_a_large_set_in_order_is_never_written_and_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_COPIED_BYTES", 400_000)
    monkeypatch.setattr(reader, "_MAX_CACHED_BYTES", 0)
    columns = {"id": np.arange(200_000)}
    data = al.read_parquet(write(tmp_path / "a.parquet", parquet_of(columns, row_group_size=2_000)))
    decoded, written = (recording(monkeypatch, RowGroup, name) for name in ("tables", "write"))
    assert np.array_equal(ids_in_an_epoch(data), columns["id"])
    assert not written
    assert 100 <= len(decoded) < 150, "The loader has begun the next epoch, and no more."
    assert sum(len(one.content) for one in tree_of(data)._reader._loaded.values()) <= 400_000


@pytest.mark.usefixtures("through_the_cache")
@pytest.mark.parametrize(("count", "decodes"), [(40_000, 1), (200_000, 2)], ids=["all", "part"])
def test_rows_in_order_that_fit_in_the_cache_are_not_decoded_in_each_epoch(
    tmp_path, monkeypatch, count, decodes
):
    monkeypatch.setattr(reader, "_MAX_CACHED_BYTES", 1_000_000)
    columns = {"id": np.arange(count)}
    data = al.read_parquet(write(tmp_path / "a.parquet", parquet_of(columns, row_group_size=2_000)))
    decoded = recording(monkeypatch, RowGroup, "tables")
    for _ in range(5):
        assert np.array_equal(ids_in_an_epoch(data[:40_000]), np.arange(40_000))
    assert len(decoded) < 20 * (decodes + 1)


@pytest.mark.usefixtures("through_the_cache")
@pytest.mark.falls_back("row group 6")
def test_reading_ahead_into_damage_loses_no_batch_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_CACHED_BYTES", 0)
    data = parquet_of({"id": np.arange(20_000)}, row_group_size=2_000, use_dictionary=False)
    start = pq.read_metadata(io.BytesIO(data)).row_group(6).column(0).data_page_offset
    path = write(tmp_path / "a.parquet", data[:start] + b"\xff" * 8 + data[start + 8 :])
    with al.DataLoader(al.read_parquet(path), 500) as loader:
        batches = iter(loader)
        assert [next(batches)["id"][0] for _ in range(24)] == list(range(0, 12_000, 500))
        with pytest.raises(al.DataError, match="row group 6"):
            next(batches)


def test_a_set_that_outgrows_its_footer_goes_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BUDGET", reader._Budget())
    monkeypatch.setattr(reader, "_MAX_KEPT_BYTES", 2_000_000)
    columns = {"id": range(4_000), "text": ["x" * 1_000] * 4_000}
    data = al.read_parquet(write(tmp_path / "a.parquet", parquet_of(columns, row_group_size=500)))
    written = recording(monkeypatch, RowGroup, "write")
    assert data[0] == {"id": 0, "text": "x" * 1_000}
    assert not written
    assert sorted(ids_in_an_epoch(data, shuffle=True)) == list(range(4_000))
    assert len(written) >= 4


def test_all_sets_share_the_memory_of_a_process(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BUDGET", reader._Budget())
    monkeypatch.setattr(reader, "_MAX_KEPT_BYTES", 120_000)
    path = write(tmp_path / "a.parquet", parquet_of({"id": range(7_000)}, use_dictionary=False))
    written = recording(monkeypatch, RowGroup, "write")
    first, second = al.read_parquet(path), al.read_parquet(path)
    assert (first[5], len(written)) == ({"id": 5}, 0)
    assert (second[5], len(written)) == ({"id": 5}, 1)


async def test_the_footer_is_read_once(tmp_path, monkeypatch):
    columns = {f"c{n}": range(400) for n in range(20)}
    path = write(tmp_path / "a.parquet", parquet_of(columns, row_group_size=10))
    source = await opened(al.read_parquet, path, ["c7"])
    reads = recording(monkeypatch, LocalFile, "read")
    assert source.read_rows(np.arange(400)) == [{"c7": n} for n in range(400)]
    assert sum(length for *_, length in reads) < path.stat().st_size / 20


@pytest.mark.parametrize(
    "options",
    [{}, {"write_statistics": False, "use_dictionary": False}, {"write_page_index": True}],
)
async def test_matching_a_chunk_gives_what_parsing_it_does(tmp_path, monkeypatch, options):
    path = save(tmp_path / "a.parquet", varied(30), row_group_size=10, **options)
    monkeypatch.setattr(footer, "_UNMATCHED_CHUNKS", 0)
    parsed = recording(monkeypatch, thrift, "i64")
    footer.read_chunk(bytes([0x3C, *[0x15, 0] * 11, 0, 0]), 0)
    assert parsed, "Only the slow way encodes the numbers again."
    usual, matches = footer.usual_form(), []

    class Matching:
        def match(self, data, at):
            matches.append(usual.match(data, at))

    (quickly,) = (await opened(al.read_parquet, path))._footers
    monkeypatch.setattr(footer, "usual_form", Matching)
    (slowly,) = (await opened(al.read_parquet, path))._footers
    assert len(matches) == 18
    assert all(matches)
    assert quickly.chunks.tolist() == slowly.chunks.tolist()


async def test_a_large_row_group_is_decoded_in_little_memory(tmp_path):
    values = pa.array(np.random.default_rng(0).integers(0, 1 << 62, 3_000_000))
    path = write(tmp_path / "a.parquet", parquet_of({"a": values}, row_group_size=len(values)))
    group, used = (await opened(al.read_parquet, path))._groups.describe(0), []

    class Output:
        def write(self, data):
            used.append(pa.total_allocated_bytes() - before + len(data))
            return len(data)

    before = pa.total_allocated_bytes()
    group.write(Output())
    assert max(used) < values.nbytes / 2


async def test_a_categorical_keeps_each_value_once(tmp_path):
    codes = np.arange(50_000, dtype="i4") % 3
    column = pa.DictionaryArray.from_arrays(codes, [letter * 100_000 for letter in "abc"])
    data = parquet_of({"a": column}, compression="zstd", write_statistics=False)
    cache = al.Cache(tmp_path / "cache", 1 << 24)
    source = await opened(al.read_parquet, write(tmp_path / "a.parquet", data), cache=cache)
    assert source.read_rows(rows(49_999, 0)) == [{"a": "b" * 100_000}, {"a": "a" * 100_000}]
    assert entries_in(tmp_path / "cache")[0].stat().st_size < 2 << 20


@pytest.mark.parametrize("groups", [3, 150])
async def test_workers_decode_the_row_groups(tmp_path, monkeypatch, groups):
    count = 300_000
    data = parquet_of({"id": np.arange(count)}, row_group_size=count // groups)
    data = al.read_parquet(write(tmp_path / "a.parquet", data))
    decoded_here = recording(monkeypatch, RowGroup, "write")
    async with al.DataLoader(data, 5_000, shuffle=al.Shuffle.GLOBAL, num_workers=1) as loader:
        ids = np.concatenate([batch["id"] async for batch in loader])
    assert np.array_equal(np.sort(ids), np.arange(count))
    assert not decoded_here


async def test_a_hold_of_many_row_groups_decodes_each_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet_of({"id": range(200)}, row_group_size=2))
    source = await opened(al.read_parquet, path, cache=al.Cache(tmp_path / "cache", 1 << 24))
    decoded = recording(monkeypatch, RowGroup, "write")
    async with source.hold(np.arange(150)), source.hold(np.arange(200)):
        assert sorted(group.number for group, _ in decoded) == list(range(100))
        assert source.read_rows(np.arange(200)) == [{"id": n} for n in range(200)]
    assert len(decoded) == 100


async def test_the_records_are_written_as_version_4(tmp_path):
    path = write(tmp_path / "a.parquet", parquet_of(GOLDEN_COLUMNS))
    (await opened(al.read_parquet, path))._groups.describe(0).write(output := io.BytesIO())
    assert output.getvalue() == (GOLDEN / "v4.records").read_bytes()


@pytest.mark.parametrize(("version", "in_name"), [(1, 1), (2, 1), (2, 2), (3, 3)])
async def test_records_of_earlier_versions_are_made_again(tmp_path, version, in_name):
    # The old entry holds other values than the file, so that serving it would show.
    columns = GOLDEN_COLUMNS | {"id": [7, 8]}
    path = write(tmp_path / "a.parquet", parquet_of(columns))
    cache = al.Cache(tmp_path / "cache", 1 << 24)
    digest = hashlib.sha256(ascii(tuple(columns)).encode()).hexdigest()
    records = (GOLDEN / f"v{version}.records").read_bytes()
    tag = f"records {in_name} of row group 0, columns {digest}"
    entry = Storage(cache).decoded_entry(LocalFile.at(str(path)), tag, lambda to: to.write(records))
    assert entry.try_to_fill()
    assert [sample["id"] for sample in await read_all(al.read_parquet, path, cache=cache)] == [7, 8]


async def test_the_layout_that_saved_states_rely_on_is_unchanged(tmp_path):
    columns = {"a": np.zeros(6_000, "i1"), "b": [[0.5] * 3] * 6_000}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=1_400)
    layout = (await opened(al.read_parquet, tmp_path / "a.parquet")).layout()
    assert layout.block_rows.tolist() == [1_400] * 4 + [400]
    assert (layout.window, layout.block_bytes) == (27, 33_600)
