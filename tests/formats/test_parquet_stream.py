"""``read_parquet(stream=True)`` gives what the indexed reader gives, a file at a time."""

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._cli import main
from aioloader._formats.parquet.node import ParquetStream
from tests.formats.shards import opened_stream, write
from tests.formats.test_parquet import CASES, parquet_of
from tests.formats.test_parquet_batches import BATCHES, TABLE, assert_same, by_column
from tests.formats.test_pieces import edges, pieces_of


def samples_of(data):
    with al.DataLoader(data, None, num_workers=0) as loader:
        return list(loader)


def documents(count, **options):
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(2000) for _ in range(count)]
    return parquet_of({"id": range(count), "blob": blobs}, **options)


@pytest.mark.parametrize("case", CASES)
def test_samples_are_those_of_the_indexed_reader(tmp_path, case):
    path = write(tmp_path / "a.parquet", parquet_of({"a": CASES[case][0]}))
    assert_same(samples_of(al.read_parquet(path, stream=True)), samples_of(al.read_parquet(path)))


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (lambda data: data, {}),
        (lambda data: data, {"collate_fn": al.PadCollate()}),
        (lambda data: data.filter(bool), {}),
        (lambda data: data, {"num_workers": 1}),
    ],
)
def test_a_column_has_its_files_type_in_every_batch(tmp_path, step, options):
    path = write(tmp_path / "a.parquet", parquet_of(TABLE, row_group_size=2))
    assert_same(by_column(step(al.read_parquet(path, stream=True)), **options), BATCHES)


def halved(sample):
    return {"whole": sample["whole"] / 2, "count": sample["count"] or 0}


def test_what_a_map_makes_is_not_cast_to_the_files_type(tmp_path):
    data = al.read_parquet(write(tmp_path / "a.parquet", parquet_of(TABLE)), stream=True)
    expected = {"whole": [np.arange(6) / 2], "count": [np.array([1, 2, 3, 0, 0, 0])]}
    assert_same(by_column(data.map(halved), 6), expected)


def test_a_batch_from_files_of_two_types_has_the_wider(tmp_path):
    write(tmp_path / "0.parquet", parquet_of({"a": pa.array([1], pa.int8())}))
    write(tmp_path / "1.parquet", parquet_of({"a": pa.array([1000], pa.int32())}))
    data = al.read_parquet(tmp_path, stream=True)
    assert_same(by_column(data), {"a": [np.int32([1, 1000])]})


def test_a_manifest_gives_every_file_the_types_of_the_set(tmp_path):
    write(tmp_path / "0.parquet", parquet_of({"a": pa.array([1, 2], pa.int8()), "b": [1, 2]}))
    write(tmp_path / "1.parquet", parquet_of({"a": pa.array([3, 4], pa.int32()), "b": [3, None]}))
    manifest = tmp_path / "all.aiomanifest"
    assert not main(["index", str(tmp_path / "*.parquet"), "--manifest", str(manifest)])
    streamed = by_column(al.read_parquet(manifest, stream=True))
    assert_same(streamed, by_column(al.read_parquet(manifest)))


@pytest.mark.parametrize(
    "options",
    [{}, {"columns": ["label", "x"], "fill": {"label": "?", "x": -1}}, {"columns": ["year"]}],
)
def test_partitions_have_the_types_of_the_whole_set(tmp_path, options):
    columns = {"x": [0, None, 2], "year": [2023, 2024, 2025], "label": ["7", "dog", None]}
    root = tmp_path / "lr=0.1" / "set"
    pq.write_to_dataset(pa.table(columns), root, partition_cols=["year", "label"])
    streamed = by_column(al.read_parquet(root, stream=True, **options), 3)
    assert_same(streamed, by_column(al.read_parquet(root, **options), 3))


@pytest.mark.parametrize("group", [7, 700, 3000])
async def test_reading_from_a_mark_gives_the_pieces_that_follow(tmp_path, group):
    path = write(tmp_path / "a.parquet", documents(3000, row_group_size=group))
    source = await opened_stream(ParquetStream, path)
    pieces = await pieces_of(source)
    parse = source.parser(None).parse
    assert [parse(row)["id"] for piece in pieces for row in piece.rows] == list(range(3000))
    assert all(350 < len(piece.rows) < 550 for piece in pieces[:-1])
    for number, piece in enumerate(pieces[:-1], 1):
        assert await pieces_of(source, piece.next) == pieces[number:]
    assert edges(await pieces_of(await opened_stream(ParquetStream, path, ["id"]))) == edges(pieces)


async def test_only_the_wanted_columns_after_a_mark_are_downloaded(server):
    path = write(server.root / "a.parquet", documents(3000, row_group_size=250))
    mark = (await pieces_of(await opened_stream(ParquetStream, path)))[-2].next
    source = await opened_stream(ParquetStream, server.url("a.parquet"))
    assert not server.requests
    await pieces_of(source, mark)
    assert server.bytes_sent < 1_200_000
    server.requests.clear()
    await pieces_of(await opened_stream(ParquetStream, server.url("a.parquet"), ["id"]))
    assert server.bytes_sent < 100_000


def test_a_file_with_no_rows_is_passed_over(tmp_path):
    write(tmp_path / "0.parquet", parquet_of({"a": pa.array([], pa.int64())}))
    write(tmp_path / "1.parquet", parquet_of({"a": [1]}))
    assert samples_of(al.read_parquet(tmp_path, stream=True)) == [{"a": 1}]


def refuse(sample):
    raise ValueError


def test_errors_name_the_file(tmp_path):
    path = write(tmp_path / "a.parquet", parquet_of({"a": [1]}))
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'b'"):
        samples_of(al.read_parquet(path, columns=["b"], stream=True))
    with pytest.raises(ValueError, match=r"row 0 of .*a\.parquet"):
        samples_of(al.read_parquet(path, stream=True).map(refuse))
    write(path, path.read_bytes()[:-4])
    with pytest.raises(al.DataError, match=r"a\.parquet is cut short"):
        samples_of(al.read_parquet(path, stream=True))


async def test_a_large_row_group_is_not_awaited_whole_and_its_download_is_cancelled(server):
    options = {"data_page_size": 1 << 16, "write_batch_size": 16, "use_dictionary": False}
    write(server.root / "a.parquet", documents(8000, **options))

    def stall_the_third_block(request):
        if request.headers.get("range", "").startswith("bytes=8"):
            server.gate.clear()

    server.route, taken = stall_the_third_block, []
    data = al.read_parquet(server.url("a.parquet"), stream=True)

    async def take_all():
        async with al.DataLoader(data, 8, num_workers=0) as loader:
            async for batch in loader:
                taken.extend(batch["id"].tolist())

    async with anyio.create_task_group() as group:
        group.start_soon(take_all)
        await anyio.to_thread.run_sync(server.wait_for, lambda: not server.gate.is_set())
        group.cancel_scope.cancel()
    assert taken == list(range(len(taken))) != []
