import gzip
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al

WRITERS = {"stream": pa.ipc.new_stream, "file": pa.ipc.new_file}
TABLE = pa.table(
    {
        "id": range(4),
        "gaps": [1, 2, 3, None],
        "score": pa.array([0.5, 1.5, None, 2.5], pa.float32()),
        "text": ["a", "é", None, ""],
        "kind": pa.array(["x", "y", "x", None]).dictionary_encode(),
        "blob": [b"\0", b"", b"ab", b"c"],
        "tokens": [[1, 2], [3, 4], [5, 6], [7, 8]],
        "point": [{"x": 1, "y": 2}, {"x": 3, "y": 4}, {"x": 5, "y": None}, {"x": 7, "y": 8}],
        "price": [Decimal("1.50")] * 4,
        "day": np.arange(4).astype("datetime64[ms]"),
        "last": [True, False, True, None],
    }
)


def write(path, table, layout="stream", rows=3, **options):
    with WRITERS[layout](path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def batches(data):
    with al.DataLoader(data, 2, num_workers=0) as loader:
        return repr(list(loader))


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize("layout", WRITERS)
def test_samples_and_batches_are_those_of_parquet(tmp_path, layout, compression):
    path = write(tmp_path / "a.arrow", TABLE, layout, compression=compression)
    pq.write_table(TABLE, tmp_path / "a.parquet")
    for columns in (None, ["last", "kind", "id"]):
        ours = al.read_arrow(path, columns=columns)
        theirs = al.read_parquet(tmp_path / "a.parquet", columns=columns)
        assert repr(list(ours)) == repr(list(theirs))
        assert batches(ours) == batches(theirs)


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_a_stream_may_grow_and_replace_its_dictionaries(tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr("aioloader._formats.arrow.BLOCK_BYTES", group_bytes)
    parts = [["a"], ["a", "b"], ["c", "a"], ["c", "a", "d"]]
    tables = [pa.table({"kind": pa.array(part).dictionary_encode()}) for part in parts]
    path = write(tmp_path / "a.arrow", pa.concat_tables(tables), emit_dictionary_deltas=True)
    assert [row["kind"] for row in al.read_arrow(path)] == [x for part in parts for x in part]


def test_a_column_has_one_type_in_the_whole_set(tmp_path):
    write(tmp_path / "0.arrow", pa.table({"n": pa.array([1], pa.int8()), "x": [None]}))
    write(tmp_path / "1.feather", pa.table({"x": [0.5], "n": [1000]}), "file")
    write(tmp_path / "2.arrow", pa.table({"other": pa.array([], pa.int8())}))
    assert list(al.read_arrow(tmp_path)) == [{"n": 1, "x": None}, {"n": 1000, "x": 0.5}]
    write(tmp_path / "2.arrow", pa.table({"n": ["a"], "x": [0.5]}))
    with pytest.raises(al.DataError, match=r"Column 'n' is string in .*2.arrow"):
        len(al.read_arrow(tmp_path))


def save(folder, ids):
    folder.mkdir(exist_ok=True)
    name = write(folder / "data-00000-of-00001.arrow", pa.table({"id": ids})).name
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}, indent=2))
    return folder


def test_a_saved_folder_is_the_files_that_its_state_lists(tmp_path):
    write(save(tmp_path, [1, 2]) / "cache-0123.arrow", pa.table({"id": [3]}))
    assert list(al.read_arrow(tmp_path)) == [{"id": 1}, {"id": 2}]
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(al.DataError, match=r"lists 'data-00000-of-00001\.arrow'"):
        len(al.read_arrow(tmp_path))


def test_a_saved_dict_of_splits_is_refused(tmp_path):
    save(tmp_path / "train", [1])
    save(tmp_path / "unsupervised", [2])
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "unsupervised"]}')
    with pytest.raises(ValueError, match=r"several splits.*/train'"):
        len(al.read_arrow(tmp_path))


@pytest.mark.parametrize("layout", WRITERS)
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, layout):
    path = write(tmp_path / "a.arrow", TABLE.select(["id"]), layout)
    data = path.read_bytes()
    for size in range(0, len(data), 8):
        path.write_bytes(data[:size])
        with pytest.raises(al.DataError, match=r"a\.arrow"):
            len(al.read_arrow(path))


@pytest.mark.parametrize(
    ("change", "words"),
    [(gzip.compress, "decompress it"), (lambda data: data * 2, "its own file")],
)
def test_a_file_that_is_not_one_stream_is_refused(tmp_path, change, words):
    path = write(tmp_path / "a.arrow", TABLE)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(al.DataError, match=words):
        len(al.read_arrow(path))


def test_damaged_values_are_named_when_they_are_read(tmp_path):
    path = write(tmp_path / "a.arrow", pa.table({"text": ["sound", "text"]}))
    path.write_bytes(path.read_bytes().replace(b"sound", b"\xffound"))
    data = al.read_arrow(path)
    assert len(data) == 2
    with pytest.raises(al.DataError, match=r"rows 0 to 1 of .*a\.arrow"):
        data[0]


@pytest.mark.parametrize("layout", WRITERS)
def test_opening_a_remote_file_downloads_little_of_it(server, layout):
    table = pa.table({"x": np.arange(1 << 20)})
    path = write(server.root / "a.arrow", table, layout, rows=1 << 17)
    data = al.read_arrow(server.url("a.arrow"))
    assert len(data) == 1 << 20
    assert server.bytes_sent < path.stat().st_size / 20
    assert data[-1] == {"x": (1 << 20) - 1}
    assert server.bytes_sent < path.stat().st_size * 0.6


def test_a_batch_may_lie_across_the_pieces_in_which_a_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("aioloader._formats.tables.node._DOWNLOAD_BYTES", 101)
    rows = [{"id": n, "text": "a" * n} for n in range(60)]
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, 7)
    assert list(al.read_arrow(tmp_path / "a.arrow")) == rows
