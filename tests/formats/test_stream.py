import gzip

import anyio
import numpy as np
import pytest

from aioloader._formats.jsonl import Jsonl, JsonlStream
from aioloader._pipeline.file_stream import ShuffleBuffer
from tests.formats.shards import lines_of, opened, stream_all, write


def write_set(folder, counts, compress=bytes):
    folder.mkdir()
    for number, count in enumerate(counts):
        samples = ({"file": number, "row": row} for row in range(count))
        write(folder / f"{number:02}.jsonl", compress(lines_of(samples)))
    return folder / "*.jsonl"


async def test_files_are_interleaved_by_their_content_alone(tmp_path):
    counts = [200, 0, 70, 1, 64, 130, 5, 5, 90, 3, 300]
    samples = await stream_all(JsonlStream, write_set(tmp_path / "plain", counts))
    assert samples == await stream_all(
        JsonlStream, write_set(tmp_path / "gz", counts, gzip.compress)
    )
    for number, count in enumerate(counts):
        assert [s["row"] for s in samples if s["file"] == number] == list(range(count))
    # A saved position in a stream means something only while this order stays.
    assert [s["file"] for s in samples if s["row"] % 64 == 0] == [
        *(0, 9, 2, 3, 4, 5, 6, 7),
        *(0, 2, 5, 0, 10, 5, 0, 10, 8, 10, 8, 10, 10),
    ]


async def test_a_consumer_that_waits_stops_the_reading(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", gzip.compress(lines_of([{"a": "x" * 1000}]) * 20_000))
    parsed, parse = [], Jsonl.parse
    monkeypatch.setattr(Jsonl, "parse", staticmethod(lambda *a: parsed.append(1) or parse(*a)))

    async def emit(run):
        await anyio.sleep(0.2)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await (await opened(JsonlStream, path)).stream([0], emit)
    assert 64 <= len(parsed) < 2000


def test_a_shuffle_buffer_gives_large_samples_before_it_is_full():
    buffer, megabyte = ShuffleBuffer(key=0), np.zeros(1 << 20, np.uint8)
    given = [len(list(buffer.exchange([megabyte]))) for _ in range(300)]
    assert given.index(1) == 16
    assert len(list(buffer.drain())) == 300 - sum(given) == 128
