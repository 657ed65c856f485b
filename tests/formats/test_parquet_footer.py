"""The footer reader says what pyarrow's does, whatever the statistics and names hold."""

import asyncio
import io
import random
import uuid
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._formats.parquet import footer
from aioloader._formats.parquet.footer import read_footers
from tests.formats.test_parquet import parquet_of

PHYSICAL_TYPES = [
    *("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE"),
    *("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"),
]
CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "ZSTD": 6}


def texts(alphabet):
    """Draw text of sizes around the longest that is matched, and the longest in one length byte."""
    sizes = st.sampled_from([1, 5, 21, 40, 63, 64, 65, 90, 127, 128, 300])
    return st.builds(
        lambda size, seed: "".join(random.Random(seed).choices(alphabet, k=size)),
        sizes,
        st.integers(0, 99),
    )


# These characters are also the footer's own field headers, lengths and stop bytes.
VALUES = texts("\x00\x01\x15\x16\x18\x19\x1c&<(5 +09") | texts("0123456789 +")
LEAVES = [
    (pa.string(), VALUES),
    (pa.binary(), st.binary(max_size=8) | st.binary(min_size=60, max_size=70)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.bool_(), st.booleans()),
]
NAMES = texts("ab_ \x15")


@st.composite
def columns(draw, rows):
    kind, values = draw(st.sampled_from(LEAVES))
    for nesting in draw(st.lists(st.sampled_from(["list", "struct"]), max_size=3)):
        values = st.none() | values
        if nesting == "list":
            kind, values = pa.list_(kind), st.lists(values, max_size=2)
        else:
            name = draw(NAMES)
            kind, values = pa.struct({name: kind}), st.fixed_dictionaries({name: values})
    return pa.array(draw(st.lists(values | st.none(), min_size=rows, max_size=rows)), kind)


@st.composite
def files(draw):
    table = draw(st.dictionaries(NAMES, columns(draw(st.integers(1, 6))), min_size=1, max_size=4))
    return parquet_of(
        table,
        row_group_size=draw(st.integers(1, 4)),
        compression=draw(st.sampled_from(["snappy", "none", "gzip", "zstd"])),
        data_page_version=draw(st.sampled_from(["1.0", "2.0"])),
        use_dictionary=draw(st.booleans()),
        write_statistics=draw(st.sampled_from([True, True, False])),
        write_page_index=draw(st.booleans()),
    )


@st.composite
def files_of_many_chunks(draw):
    """Draw a long footer, in which a chunk that is misread has many others to run into."""
    rng = random.Random(draw(st.integers(0, 1 << 32)))
    table = pa.Table.from_pylist([web_page(rng) for _ in range(40)])
    names = draw(st.lists(st.sampled_from(table.column_names), min_size=2, unique=True))
    return parquet_of(table.select(names), row_group_size=2, use_dictionary=draw(st.booleans()))


class InMemory:
    remote = True

    name = "a.parquet"

    def __init__(self, data):
        self.data, self.size = data, len(data)

    async def aread(self, start, length):
        return self.data[start : start + length]


def described_by_pyarrow(chunk):
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    statistics = chunk.statistics
    nulls = statistics.null_count if statistics is not None and statistics.has_null_count else -1
    return {
        footer.TYPE: PHYSICAL_TYPES.index(chunk.physical_type),
        footer.CODEC: CODECS[chunk.compression],
        footer.VALUES: chunk.num_values,
        footer.PAGE_BYTES: chunk.total_uncompressed_size,
        footer.STORED_BYTES: chunk.total_compressed_size,
        footer.START: start,
        footer.NULLS: nulls,
    }


@settings(max_examples=100)
@given(files() | files_of_many_chunks())
@pytest.mark.slow
def test_every_chunk_is_described_as_pyarrow_describes_it(data):
    with mock.patch.object(footer, "_UNMATCHED_CHUNKS", 0):
        (ours,) = asyncio.run(read_footers([InMemory(data)], None))
    theirs = pq.read_metadata(io.BytesIO(data))
    groups = [theirs.row_group(number) for number in range(theirs.num_row_groups)]
    assert ours.rows.tolist() == [group.num_rows for group in groups]
    for table, group in zip(ours.chunks.tolist(), groups, strict=True):
        expected = [described_by_pyarrow(group.column(n)) for n in range(group.num_columns)]
        assert [dict(enumerate(chunk)) for chunk in table] == expected


def web_page(rng):
    """Return a row with FineWeb's columns, whose texts and addresses make long statistics."""
    words = rng.choices(["the", "Web", "2013", "of", "+", "page.\n", "é"], k=rng.randint(20, 400))
    return {
        "text": " ".join(words),
        "id": f"<urn:uuid:{uuid.UUID(int=rng.getrandbits(128))}>",
        "dump": "CC-MAIN-2013-20",
        "url": f"http://example.com/{rng.randbytes(rng.randint(2, 50)).hex()}",
        "date": f"2013-05-{rng.randint(18, 26)}T05:48:{rng.randint(10, 59)}Z",
        "file_path": "s3://commoncrawl/crawl-data/CC-MAIN-2013-20/segments/1368696381249/warc/"
        f"CC-MAIN-20130516092621-{rng.randrange(100):05}-ip-10-60-113-184.ec2.internal.warc.gz",
        "language": "en",
        "language_score": rng.uniform(0.65, 1),
        "token_count": len(words),
    }


@pytest.mark.parametrize("page_index", [False, True])
def test_files_with_finewebs_columns_are_read(tmp_path, page_index):
    rng = random.Random(0)
    pages = [web_page(rng) for _ in range(1200)]
    for number in range(6):
        table = pa.Table.from_pylist(pages[200 * number : 200 * (number + 1)])
        path = tmp_path / f"{number}.parquet"
        pq.write_table(table, path, row_group_size=20, write_page_index=page_index)
    with al.DataLoader(al.read_parquet(tmp_path), 600, collate_fn=list, num_workers=0) as loader:
        assert [page for batch in loader for page in batch] == pages
