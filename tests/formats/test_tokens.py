import gzip
import itertools
import os
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._data.user import node_of
from aioloader._formats.tokens import megatron
from aioloader._formats.tokens import node as token_source
from tests.formats.shards import mutants, rows

DOCUMENTS = [[[1, 2, 3]], [[4], [5, 6]], [], [[]], [[60_000, 8, 9, 10, 11]]]
"""Each document is a list of sequences, as ``--split-sentences`` makes them."""
JOINED = [list(itertools.chain(*document)) for document in DOCUMENTS]


def index_of(documents, dtype="u2", firsts=None):
    lengths = np.array([len(one) for document in documents for one in document], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.array(firsts or [0, *itertools.accumulate(map(len, documents))], "<i8")
    header = struct.pack("<QBQQ", 1, {"u2": 8, "i4": 4}[dtype], len(lengths), len(firsts))
    return b"MMIDIDX\0\0" + header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes()


def write_megatron(path, documents=DOCUMENTS, dtype="u2"):
    tokens = [token for document in documents for one in document for token in one]
    np.array(tokens, dtype).tofile(path)
    path.with_suffix(".idx").write_bytes(index_of(documents, dtype))
    return path


def write_llmc(path, tokens, magic=20240520, dtype="u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def tokens_of(data):
    return [data[index]["input_ids"].tolist() for index in range(len(data))]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=3), st.integers(1, 9), st.integers(0, 11))
def test_rows_are_cut_from_each_file_by_itself(tmp_path_factory, counts, length, overlap):
    folder, expected = tmp_path_factory.mktemp("tokens"), []
    for number, count in enumerate(counts):
        tokens = np.arange(count, dtype="u2") + 100 * number
        (folder / f"{number}.bin").write_bytes(b"abc" + tokens.tobytes())
        cut = (tokens[at : at + length + overlap].tolist() for at in range(0, count, length))
        expected += [row for row in cut if len(row) == length + overlap]
    data = al.read_tokens(folder / "*", dtype="uint16", length=length, overlap=overlap, offset=3)
    assert tokens_of(data) == expected


@pytest.mark.parametrize("dtype", ["u2", ">i4"])
def test_a_npy_file_gives_its_own_dtype_and_batches_are_int64(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.arange(13, dtype=dtype))
    data = al.read_tokens(tmp_path / "a.npy", length=4, overlap=1)
    with al.DataLoader(data, 3, num_workers=1) as loader:
        (batch,) = loader
    assert batch["input_ids"].tolist() == [list(range(at, at + 5)) for at in (0, 4, 8)]
    assert batch["input_ids"].dtype == data[0]["input_ids"].dtype == np.int64


@pytest.mark.parametrize("dtype", ["u2", "i4"])
def test_a_megatron_index_gives_documents_or_just_the_dtype(tmp_path, dtype):
    for name, documents in [("a.1", DOCUMENTS), ("b", []), ("c", DOCUMENTS[::-1])]:
        write_megatron(tmp_path / f"{name}.bin", documents, dtype)
    data = al.read_tokens(tmp_path / "*")
    assert tokens_of(al.read_tokens(tmp_path)) == tokens_of(data)
    assert tokens_of(data) == JOINED + JOINED[::-1]
    assert node_of(data).locate(6) == f"document 1 of {tmp_path / 'c.bin'}"
    assert tokens_of(al.read_tokens(tmp_path / "a.1.bin", length=6)) == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("magic", "dtype", "options"),
    [
        (20240520, "u2", {}),
        (20240520, "u2", {"dtype": "uint16"}),
        (20240520, "u2", {"dtype": "uint16", "offset": 1024}),
        (20240801, "u4", {}),
        (20240520, "u4", {"dtype": "uint32"}),
    ],
)
def test_an_llmc_header_gives_the_offset_and_the_dtype(tmp_path, magic, dtype, options):
    path = write_llmc(tmp_path / "a.bin", [1, 2, 3, 60_000], magic, dtype)
    assert tokens_of(al.read_tokens(path, length=2, **options)) == [[1, 2], [3, 60_000]]


def test_another_tools_index_is_passed_over_if_none_is_needed(tmp_path):
    path = write_megatron(tmp_path / "a.bin")
    path.with_suffix(".idx").write_bytes(b"another tool's index")
    assert tokens_of(al.read_tokens(path, dtype="u2", length=6)) == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"another tool's index", "does not start as"),
        (index_of(DOCUMENTS), "header calls for"),
        (megatron.HEADER.pack(b"MMIDIDX\0\0", 1, 8, 1 << 26, 1), "a.idx calls for 0"),
    ],
    ids=["foreign", "too long", "of other tokens"],
)
def test_a_huge_index_is_refused_unread(tmp_path, start, message):
    index = write_megatron(tmp_path / "a.bin").with_suffix(".idx")
    index.write_bytes(start)
    os.truncate(index, megatron.HEADER.size + (12 << 26) + 8)
    tracemalloc.start()
    try:
        with pytest.raises(al.DataError, match=message):
            len(al.read_tokens(tmp_path / "a.bin"))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_rows_do_not_cost_a_download_of_the_whole_remote_index(server):
    write_megatron(server.root / "a.bin", [[[7]]] * 50_000)
    assert len(al.read_tokens(server.url("a.bin"), dtype="u2", length=100)) == 500
    assert server.bytes_sent < (server.root / "a.idx").stat().st_size / 4
    with pytest.raises(ValueError, match="stored as uint16"):
        len(al.read_tokens(server.url("a.bin"), dtype="u4", length=100))


def test_a_large_remote_index_gives_its_dtype_and_its_documents(server):
    count = 1_000_000
    lengths, offsets = np.ones(count, "<i4"), 2 * np.arange(count, dtype="<i8")
    header = megatron.HEADER.pack(b"MMIDIDX\0\0", 1, 8, count, 1)
    (server.root / "a.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + bytes(8))
    np.zeros(count, "u2").tofile(server.root / "a.bin")
    assert len(al.read_tokens(server.url("a.bin"), length=1000)) == 1000
    assert len(al.read_tokens(server.url("a.bin"))) == count


def test_an_index_may_have_modes_or_no_documents(tmp_path):
    path = write_megatron(tmp_path / "a.bin")
    path.with_suffix(".idx").write_bytes(index_of(DOCUMENTS, firsts=[0]) + bytes(5))
    assert tokens_of(al.read_tokens(path)) == list(itertools.chain(*DOCUMENTS))


@pytest.mark.parametrize("remote", [False, True])
async def test_slices_of_documents_come_joined(server, remote):
    paths = [write_megatron(server.root / f"a b{number}.bin") for number in range(2)]
    data = al.read_tokens(server.url("a%20b{0..1}.bin") if remote else paths)
    await data.open()
    source, wanted = node_of(data), rows(0, 1, 2, 9, 4)
    assert source.lengths(wanted).tolist() == [3, 3, 0, 5, 5]
    slices = wanted, rows(1, 0, 0, 0, 4), rows(3, 2, 0, 2, 5)
    async with source.hold_slices(*slices):
        assert source.read_slices(*slices).tolist() == [2, 3, 4, 5, 60_000, 8, 11]
    assert source.read_slices(rows(), rows(), rows()).tolist() == []


def test_blocks_hold_whole_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(token_source, "BLOCK_BYTES", 8)
    data = al.read_tokens(write_megatron(tmp_path / "a.bin"))
    assert tokens_of(data) == JOINED
    assert node_of(data).layout().block_rows.tolist() == [2, 3]


def test_remote_rows_are_downloaded_once_and_an_overlap_costs_no_second_block(server):
    tokens = np.arange(2_200_001, dtype="u4")
    tokens.tofile(server.root / "a.bin")
    data = al.read_tokens(server.url("a.bin"), dtype="u4", length=1000, overlap=1)
    assert data[1047]["input_ids"][-1] == 1_048_000  # The last row of the first block.
    assert server.bytes_sent < 4.3e6
    with al.DataLoader(data, 100, shuffle=True, num_workers=0) as loader:
        seen = np.concatenate([batch["input_ids"] for batch in loader])
    assert np.array_equal(np.sort(seen[:, :-1], axis=None), tokens[:-1])
    assert server.bytes_sent < tokens.nbytes + 10_000


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("raw.bin", {"length": 2}, ValueError, "raw.idx. Pass dtype="),
        ("raw.bin", {"dtype": "u2"}, ValueError, "raw.idx. Pass length="),
        ("raw.bin", {"dtype": "u4", "length": 2}, al.DataError, "dtype or offset is wrong"),
        ("raw.bin", {"dtype": "u2", "length": 2, "offset": 8}, al.DataError, "offset=8"),
        ("raw.gz", {"dtype": "u1", "length": 2}, al.DataError, "compressed with gzip"),
        ("a.bin", {"dtype": "i4"}, ValueError, "stored as uint16, not int32"),
        ("a.bin", {"dtype": "u1", "length": 2}, ValueError, "stored as uint16, not uint8"),
        ("short.bin", {"length": 2}, al.DataError, "short.idx calls for 22"),
        ("short.bin", {"dtype": "u2", "length": 2}, al.DataError, "short.idx calls for 22"),
        ("llmc.bin", {"dtype": "u4", "length": 2}, ValueError, "stored as uint16, not uint32"),
        ("llmc.bin", {"length": 2, "offset": 2}, ValueError, "Leave out offset"),
        ("cut.bin", {"length": 2}, al.DataError, "llm.c header calls for 1,032"),
        ("eval.bin", {"dtype": "u2", "length": 2}, al.DataError, "multiple-choice"),
        ("a.idx", {}, ValueError, "Name the .bin"),
        ("short.bin", {}, al.DataError, "short.bin has 20 bytes, but .*short.idx calls for 22"),
        ("[aw]*.bin", {}, al.DataError, "wide.bin holds int32 tokens"),
        ("grid.npy", {"length": 2}, al.DataError, "read_npy"),
        ("flat.npy", {"length": 2, "offset": 2}, ValueError, "Leave out offset"),
        ("a.bin", {"length": 0}, ValueError, "length must be"),
        ("a.bin", {"overlap": 1}, ValueError, "overlap needs length"),
        ("a.bin", {"dtype": "f4"}, ValueError, "type of integer"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, options, error, message):
    (tmp_path := tmp_path / "\x1b[2J").mkdir()
    write_llmc(tmp_path / "llmc.bin", range(4))
    os.truncate(write_llmc(tmp_path / "cut.bin", range(4)), 1028)
    write_llmc(tmp_path / "eval.bin", range(4), 20240522)
    (tmp_path / "raw.bin").write_bytes(bytes(6))
    (tmp_path / "raw.gz").write_bytes(gzip.compress(bytes(6)))
    write_megatron(tmp_path / "a.bin")
    write_megatron(tmp_path / "wide.bin", dtype="i4")
    write_megatron(tmp_path / "short.bin").write_bytes(bytes(20))
    np.save(tmp_path / "grid.npy", np.ones((2, 2), int))
    np.save(tmp_path / "flat.npy", np.ones(2, int))
    with pytest.raises(error, match=message) as caught:
        len(al.read_tokens(tmp_path / name, **options))
    assert str(caught.value).isprintable()


def test_a_damaged_index_is_named_or_still_covers_every_token_in_order():
    refused = 0
    for mutant in mutants(index_of(DOCUMENTS), 3000):
        try:
            edges = megatron.document_edges(mutant, "a.idx")
        except al.DataError as error:
            refused += str(error).startswith("a.idx is damaged")
        else:
            assert edges[0] == 0
            assert (np.diff(edges) >= 0).all()
    assert refused > 2500
