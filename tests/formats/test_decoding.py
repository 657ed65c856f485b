import gzip
import random

import pytest

from aioloader._base.errors import DataError
from aioloader._formats.decoding import PIECE_BYTES, Decoder
from tests.formats.shards import COMPRESSORS, mutants, zstd

TEXT = b"".join(b'{"id": %d}\n' % n for n in range(100))
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\4\0\0\0abcd"


def pieces(data, size=1 << 20):
    decoder = Decoder("a.bin", len(data), text=False)
    for start in range(0, len(data), size):
        yield from decoder.feed(data[start : start + size])
    yield from decoder.finish()


@pytest.mark.parametrize("size", [1, 7, 4096])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_and_padded_frames_are_all_read(compression, size):
    frame = COMPRESSORS[compression](TEXT)
    assert b"".join(pieces(frame * 2 + bytes(8), size)) == TEXT * 2


@pytest.mark.parametrize("size", [1, 4096])
def test_skippable_zstd_frames_are_skipped(size):
    data = (SKIPPABLE_FRAME + zstd.compress(TEXT)) * 2 + SKIPPABLE_FRAME
    assert b"".join(pieces(data, size)) == TEXT * 2


@pytest.mark.parametrize("size", [1001, 1 << 20])
@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_pieces_are_small_however_far_the_data_expands(compression, size):
    plain = bytes(6 << 20) + random.Random(0).randbytes(300_000) + TEXT * 2000
    found = list(pieces(COMPRESSORS[compression](plain), size))
    assert max(map(len, found)) <= PIECE_BYTES
    assert b"".join(found) == plain


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_data_that_is_cut_anywhere_is_refused(compression):
    data = COMPRESSORS[compression](TEXT)
    for length in range(10, len(data)):
        with pytest.raises(DataError, match=r"a\.bin is cut short"):
            list(pieces(data[:length]))


def test_a_zstd_frame_may_have_the_longest_window():
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 20})
    data = bytearray(compressor.compress(TEXT) + compressor.flush())
    assert data[5] == (20 - 10) << 3  # The frame's header gives the window's size.
    data[5] = (31 - 10) << 3
    assert b"".join(pieces(bytes(data))) == TEXT


def test_a_bomb_is_stopped():
    bomb = zstd.compress(bytes(16 << 20)) * 1000
    with pytest.raises(DataError, match=r"a\.bin expands .* decompression bomb"):
        sum(map(len, pieces(bomb)))


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(TEXT, mtime=0),
        zstd.compress(TEXT, options={zstd.CompressionParameter.checksum_flag: 1}),
    ],
    ids=["gzip", "zstd"],
)
def test_mutated_data_is_refused_or_right(data):
    refused = 0
    for mutant in mutants(data, 1000):
        if mutant[:5] == data[:5]:
            try:
                assert b"".join(pieces(mutant, 50)) == TEXT
            except DataError:
                refused += 1
    assert refused > 700


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_frame_for_each_line_comes_in_one_piece(compression):
    frames = b"".join(map(COMPRESSORS[compression], TEXT.splitlines(keepends=True)))
    assert list(pieces(frames)) == [TEXT]
