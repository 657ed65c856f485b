"""A stream's pieces: the unit in which ranks share files, and at which a saved state enters one."""

import gzip
import io
import tarfile

import pytest

import aioloader as al
from aioloader._formats.jsonl import JsonlStream
from aioloader._formats.tar.archive import TarStream
from tests.formats.shards import opened_stream, write


async def pieces_of(source, start=(), file=0):
    pieces = []

    async def emit(piece):
        pieces.append(piece)

    await source.pieces(file, start, emit)
    return pieces


def edges(pieces):
    return [(piece.first_row, [row[3] for row in piece.rows]) for piece in pieces]


def untidy_lines():
    """Every line starts as a compressed or a foreign file would, wherever a piece begins."""
    starts, ends = [b"\x1f\x8b", b"PAR1", b"{\0"], [b"\n", b"\r\n", b"\r", b"\n\n \n"]
    return b'\n{"a": 1}\n' + b"".join(
        starts[n % 3] + b"x" * (n * 37 % 9000) + ends[n % 4] for n in range(1100)
    )


def archive():
    stored = io.BytesIO()
    with tarfile.open(fileobj=stored, mode="w") as tar:
        for n in range(300):
            for column, size in [("jpg", n * 997 % 30_000), ("cls", 1)]:
                member = tarfile.TarInfo(f"{'long' * 30}{n}.{column}")
                member.size = size
                tar.addfile(member, io.BytesIO(bytes([n % 256]) * size))
    return stored.getvalue()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("stream", "make"), [(JsonlStream, untidy_lines), (TarStream, archive)])
async def test_reading_from_a_mark_gives_the_pieces_that_follow(tmp_path, stream, make, compress):
    content = make()
    source = await opened_stream(stream, write(tmp_path / "a", compress(content)))
    pieces = await pieces_of(source)
    assert len(pieces) >= 5
    assert b"".join(row[0] for piece in pieces for row in piece.rows) == content
    assert pieces[-1].next is None
    for number, piece in enumerate(pieces[:-1], 1):
        sizes = [row[1] + 100 for row in piece.rows]
        assert sum(sizes[:-1]) < 1 << 20 <= sum(sizes)
        assert pieces[number].first_row == piece.first_row + len(piece.rows)
        assert await pieces_of(source, piece.next) == pieces[number:]


async def test_edges_depend_on_neither_encoding_nor_columns(tmp_path):
    text = "".join(f'{{"id": {n}, "text": "{"é" * 3000}"}}\n' for n in range(500))
    plain = write(tmp_path / "plain", text.encode())
    expected = edges(await pieces_of(await opened_stream(JsonlStream, plain)))
    assert edges(await pieces_of(await opened_stream(JsonlStream, plain, ["id"]))) == expected
    wide = await opened_stream(JsonlStream, write(tmp_path / "wide", text.encode("utf-16")))
    pieces = await pieces_of(wide)
    assert edges(pieces) == expected
    assert await pieces_of(wide, pieces[0].next) == pieces[1:]


@pytest.mark.parametrize(("rows", "expected"), [(0, [0]), (1024, [1024]), (1025, [1024, 1])])
async def test_only_an_empty_file_has_an_empty_piece(tmp_path, rows, expected):
    path = write(tmp_path / "a.jsonl", (b"x" * 923 + b"\n") * rows)
    source = await opened_stream(JsonlStream, path)
    pieces = await pieces_of(source)
    assert [len(piece.rows) for piece in pieces] == expected
    assert pieces[-1].next is None
    assert source.sizes().tolist() == [924 * rows]


async def test_a_plain_file_is_entered_with_no_byte_read_before_the_mark(server):
    content = archive()
    write(server.root / "a.tar", content)
    pieces = await pieces_of(await opened_stream(TarStream, server.url("a.tar")))
    server.requests.clear()
    source = await opened_stream(TarStream, server.url("a.tar"))
    assert await pieces_of(source, pieces[1].next) == pieces[2:]
    assert server.bytes_sent == sum(row[1] for piece in pieces[2:] for row in piece.rows)


async def test_a_mark_is_refused_in_a_file_that_was_edited(tmp_path):
    path = write(tmp_path / "a.jsonl", untidy_lines())
    mark = (await pieces_of(await opened_stream(JsonlStream, path)))[0].next
    write(path, b"{}\n" + untidy_lines())
    with pytest.raises(al.DataError, match=r"a\.jsonl had .* bytes when a position inside it"):
        await pieces_of(await opened_stream(JsonlStream, path), mark)
