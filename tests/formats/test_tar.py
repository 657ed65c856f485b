import contextlib
import gzip
import random
import tarfile

import pytest

import aioloader as al
from aioloader._base.errors import DataError
from aioloader._formats.tar.archive import Tar, TarStream
from tests.formats.shards import (
    COMPRESSORS,
    mutants,
    opened,
    pack,
    read_all,
    rows,
    special,
    stream_all,
    tar_of,
    tar_samples,
    write,
)

SAMPLES = tar_samples(range(3))
SAMPLE_BYTES = 512 + 1024 + 512 + 512


@pytest.fixture(params=["indexed", "streamed"])
def load(request, tmp_path):
    reader, kind = (
        (read_all, al.read_tar) if request.param == "indexed" else (stream_all, TarStream)
    )
    return lambda data, columns=None: reader(kind, write(tmp_path / "a.tar", data), columns)


def with_field(data, at, value):
    """Change the first header, and keep its checksum right."""
    header = bytearray(data[:512])
    header[at : at + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + data[512:]


async def test_neighbours_that_share_a_name_make_a_sample(load):
    data = tar_of(
        [
            special("./v1.0", tarfile.DIRTYPE),
            ("__meta__/x.json", b"-"),
            ("./v1.0/._a.JPG", b"-"),
            ("./v1.0/a.JPG", b"1"),
            ("README", b"-"),
            ("./v1.0/._a.seg.png", b"-"),
            ("./v1.0/a.seg.png", b""),
            ("b.txt", b"2"),
            ("./v1.0/a.jpg", b"3"),
            (".hidden", b"-"),
        ]
    )
    assert await load(data) == [
        {"__key__": "./v1.0/a", "jpg": b"1", "seg.png": b""},
        {"__key__": "b", "txt": b"2"},
        {"__key__": "./v1.0/a", "jpg": b"3"},
    ]


@pytest.mark.parametrize(
    "names", ["0.jpg 1.jpg 0.cls 1.cls", "0.cls 0.txt 1.jpg 1.cls 0.jpg"], ids=["all", "last"]
)
async def test_members_that_are_not_neighbours_are_never_halves_of_samples(load, names):
    with pytest.raises(DataError, match=r"neighbours.*a\.tar.*'0\.jpg'.*tar --sort=name"):
        await load(tar_of((name, b"") for name in names.split()))


@pytest.mark.parametrize(
    "litter",
    ["d/.DS_Store", "d/Thumbs.db", "desktop.ini", "d/0.jpg:Zone.Identifier", "d/@eaDir/0.jpg"],
)
async def test_an_operating_system_s_litter_is_in_no_sample(load, litter):
    data = tar_of((name, b"") for name in [litter, "d/0.jpg", litter, "d/0.cls", litter])
    assert await load(data) == [{"__key__": "d/0", "jpg": b"", "cls": b""}]


def hard_link(name, target):
    return special(name, tarfile.LNKTYPE, target)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
async def test_a_hard_link_has_the_data_of_its_target(tmp_path, format, compress):
    blob = "blobs/" + "f" * 200
    members = [
        *[(blob, b"blob"), ("0.png", b"first"), ("0.cls", b"")],
        *[hard_link("1.png", "0.png"), hard_link("1.cls", blob)],
        *[("0.png", b"second"), hard_link("0.cls", "1.png"), hard_link("README", "gone")],
        *[hard_link("2.png", "0.png"), ("2.cls", b"own")],
    ]
    write(tmp_path / "0.tar", pack(SAMPLES))
    write(tmp_path / "1.tar", compress(tar_of(members, format)))
    expected = SAMPLES + [
        {"__key__": key, "png": png, "cls": cls}
        for key, png, cls in [
            ("0", b"first", b""),
            ("1", b"first", b"blob"),
            ("0", b"second", b"first"),
            ("2", b"second", b"own"),
        ]
    ]
    source, wanted = await opened(al.read_tar, tmp_path / "*.tar"), rows(6, 4, 0, 4, 3, 5)
    async with source.hold(wanted):
        assert source.read_rows(wanted) == [expected[index] for index in wanted]
    assert source.select(["cls"]).read_rows(rows(4)) == [{"cls": b"blob"}]


@pytest.mark.parametrize(
    "link", [special("1.png", tarfile.SYMTYPE, "0.png"), hard_link("1.png", "gone.png")]
)
async def test_a_link_whose_data_is_not_at_hand_is_refused(load, link):
    with pytest.raises(DataError, match=r"a\.tar.* link.*--dereference"):
        await load(tar_of([("0.png", b""), link]))


async def test_a_stream_refuses_hard_links(tmp_path):
    path = write(tmp_path / "a.tar", tar_of([("0.png", b""), hard_link("1.png", "0.png")]))
    with pytest.raises(DataError, match=r"a\.tar has hard links.*leave out stream=True"):
        await stream_all(TarStream, path)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
async def test_long_names_are_whole(load, format):
    keys = ["short", "папка/" * 10 + "é" * 20, "d" * 120 + "/" + "n" * 90]
    members = [(f"{key}.{column}", key.encode()) for key in keys for column in "ab"]
    samples = await load(tar_of(members, format, pax_headers={"comment": "for every member"}))
    assert samples == [{"__key__": key, "a": key.encode(), "b": key.encode()} for key in keys]


async def test_sizes_may_be_binary_or_in_an_extended_header(load):
    binary = with_field(pack(SAMPLES), 124, b"\x80" + (700).to_bytes(11, "big"))
    assert await load(binary) == SAMPLES
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "2"}
    data = info.tobuf(tarfile.PAX_FORMAT) + b"hi".ljust(1536, b"\0")
    assert await load(data) == [{"__key__": "a", "txt": b"hi"}]


@pytest.mark.parametrize("compression", COMPRESSORS)
async def test_compressed_shards_read_like_plain_ones(load, compression):
    assert await load(COMPRESSORS[compression](pack(SAMPLES))) == SAMPLES


async def test_members_larger_than_a_read_are_passed_over_and_read_whole(load):
    samples = tar_samples(range(4), size=700_001)
    assert await load(pack(samples)) == samples


async def test_an_archive_with_no_member_has_no_sample(load):
    assert await load(tar_of([])) == []


async def test_columns_pick_members_and_a_missing_one_is_named(load):
    assert await load(pack(SAMPLES), ["cls"]) == [{"cls": s["cls"]} for s in SAMPLES]
    with pytest.raises(DataError, match=r"sample 0 of .*a\.tar: it has no column 'png'.*'jpg'"):
        await load(pack(SAMPLES), ["png"])


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("length", "where"),
    [
        (SAMPLE_BYTES + 100, "inside a header"),
        (SAMPLE_BYTES + 600, "inside a member"),
        (SAMPLE_BYTES + 1536, "after a member"),
        (2 * SAMPLE_BYTES, "after a member"),
        (3 * SAMPLE_BYTES, "after a member"),
    ],
)
async def test_a_cut_tar_is_never_a_shorter_one(load, compress, length, where):
    with pytest.raises(DataError, match=rf"a\.tar is cut short: it ends {where}"):
        await load(compress(pack(SAMPLES)[:length]))


async def test_a_stream_never_gives_half_a_sample(tmp_path):
    samples, seen = tar_samples(range(65)), []
    path = write(tmp_path / "a.tar", pack(samples)[: 64 * SAMPLE_BYTES + 1536])
    with pytest.raises(DataError, match="cut short"):
        await stream_all(TarStream, path, into=seen)
    assert seen == samples[:64]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'{"a": 1}\n' * 100, "is not a tar archive"),
        (pack(SAMPLES) * 2, "joined with cat"),
        (pack(SAMPLES).replace(b"000001.cls", b"000001.clz"), "byte 4,096: a header is damaged"),
        (tar_of([("a.jpg", b""), ("a.JPG", b"")]), "'a' has 'jpg' twice"),
        (with_field(pack(SAMPLES), 156, b"S"), "sparse"),
        (with_field(pack(SAMPLES), 124, b"\x80" + b"\xff" * 11), "ends inside a member"),
        (with_field(pack(SAMPLES), 124, b"-0000001000"), "a header is damaged"),
        (with_field(with_field(pack(SAMPLES), 156, b"L"), 124, b"7" * 11), "claims"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_each_fault_has_its_own_message(load, data, message):
    with pytest.raises(DataError, match=rf"a\.tar.*{message}"):
        await load(data)


async def test_plain_and_compressed_shards_mix(tmp_path):
    samples = tar_samples(range(9))
    write(tmp_path / "0.tar", pack(samples[:2]))
    write(tmp_path / "1.tar", gzip.compress(pack(samples[2:7])))
    write(tmp_path / "2.tar", pack([]))
    write(tmp_path / "3.tar", pack(samples[7:]))
    source = await opened(al.read_tar, tmp_path / "*.tar")
    wanted = rows(8, 2, 0, 6, 2)
    async with source.hold(wanted):
        assert source.read_rows(wanted) == [samples[index] for index in wanted]
    assert source.layout().file_rows.tolist() == [2, 5, 0, 2]
    assert source.layout().block_rows.tolist() == [2, 5, 2]
    assert source.layout().costly
    assert source.locate(8) == f"sample 1 of {tmp_path / '3.tar'}"
    assert source.schema == {"__key__": "string", "jpg": "bytes", "cls": "bytes"}
    assert source.select(["cls"]).read_rows(rows(3)) == [{"cls": b"3"}]


def test_mutated_archives_are_refused_or_agree_with_their_index():
    members = [("n" * 120 + f"{n}.{column}", b"x" * n) for n in range(3) for column in "ab"]
    accepted, rng = 0, random.Random(0)
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for data in mutants(tar_of(members, format), 1500, seed=format):
            if len(data) > 512 and rng.random() < 0.5:  # So that the checksum hides no fault.
                data = with_field(data, rng.randrange(124, 160), rng.randbytes(1))
            finder, size = Tar("a.tar"), rng.choice([100, 512, 5000])
            with contextlib.suppress(DataError):
                for start in range(0, len(data), size):
                    finder.feed(data[start : start + size])
                finder.finish()
                for start, end in zip(finder.starts, [*finder.starts[1:], len(data)], strict=False):
                    assert len(Tar.parse(data[start:end], None)) > 1
                accepted += 1
    assert 300 < accepted < 2700
