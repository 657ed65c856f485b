"""A cut, damaged or foreign file gives a DataError that names it, and never anything worse."""

import json
import os
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from aioloader._base.errors import DataError
from aioloader._formats.mindrecord import MindRecordWriter
from tests.support.mindrecord import open_source, plain, read_all, set_path


def header_of(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def with_header(data, header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + len(text) :]


def used_regions(data):
    header = header_of(data)
    return {
        (page["page_type"], header["header_size"] + page["page_id"] * header["page_size"]): page[
            "page_size"
        ]
        for page in header["page"]
    }


def patch(path, kind, offset, replacement):
    """Overwrite bytes in a file's first page of this kind."""
    with open(path, "r+b") as file:
        start = next(start for of, start in used_regions(file.read(1 << 16)) if of == kind)
        file.seek(start + offset)
        file.write(replacement)


def written(path, samples):
    with MindRecordWriter(path) as writer:
        for sample in samples:
            writer.write(sample)
    return str(path)


def test_each_kind_of_bad_path_has_its_own_message(tmp_path):
    first = Path(set_path("shards_many_calls", tmp_path / "set"))
    renamed = Path(shutil.copy(first, first.with_name("other0")))
    first.with_name("shards_many_calls.mindrecord2").unlink()
    (tmp_path / "text").write_text("label,image\n" * 1000)
    (tmp_path / "empty").touch()
    cases = [
        (tmp_path / "absent", FileNotFoundError, ""),
        (tmp_path / "text", DataError, "is not a MindRecord file"),
        (tmp_path / "empty", DataError, "is empty"),
        (Path(f"{first}.db"), DataError, "SQLite"),
        (first, FileNotFoundError, "'shards_many_calls.mindrecord2' is missing"),
        (renamed, DataError, "renamed: it was written as 'shards_many_calls.mindrecord0'"),
    ]
    messages = set()
    for path, error, words in cases:
        with pytest.raises(error) as caught:
            open_source(str(path))
        assert str(path) in str(caught.value)
        assert words in str(caught.value)
        messages.add(str(caught.value).replace(str(path), ""))
    assert len(messages) == len(cases)
    assert plain(read_all([renamed])) == plain(read_all([first]))


def test_shards_that_swapped_names_are_refused(tmp_path):
    stem = set_path("shards_many_calls", tmp_path)[:-1]
    for old, new in ("1x", "21", "x2"):
        os.rename(stem + old, stem + new)
    with pytest.raises(DataError, match=r"name of shard \d but was written as shard"):
        open_source(stem + "0")


def test_a_sibling_from_another_set_is_refused(tmp_path):
    first = set_path("shards_many_calls", tmp_path)
    shutil.copyfile(set_path("indexed"), first[:-1] + "1")
    with pytest.raises(DataError, match="mindrecord1 belongs to another set"):
        open_source(first)


def test_files_of_different_schemas_are_refused():
    with pytest.raises(DataError, match="different schemas: they differ in field 'Big'"):
        open_source([set_path("indexed"), set_path("all_types")])


def test_a_header_cannot_point_outside_its_folder(tmp_path):
    path = Path(set_path("all_types", tmp_path / "inner"))
    shutil.copy(path, tmp_path / "outside")
    data = path.read_bytes()
    addresses = [path.name, "../outside"]
    path.write_bytes(with_header(data, header_of(data) | {"shard_addresses": addresses}))
    with pytest.raises(FileNotFoundError, match="'outside' is missing"):
        open_source(path)


@pytest.mark.parametrize("keep", [9, 500, 20_000, -1])
def test_a_cut_file_is_refused_at_open(keep, tmp_path):
    path = Path(set_path("all_types", tmp_path))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=r"all_types\.mindrecord is cut short"):
        open_source(path)


@pytest.mark.usefixtures("either_process")
def test_a_file_cut_after_opening_is_refused(tmp_path):
    path = set_path("all_types", tmp_path)
    source = open_source(path)
    os.truncate(path, 100)
    with pytest.raises(DataError, match="all_types"):
        source.read_rows(np.arange(9))


@pytest.mark.usefixtures("either_process")
@pytest.mark.parametrize(
    ("value", "kind", "offset", "replacement"),
    [
        pytest.param(np.ones(2, "f4"), "BLOB_DATA", 16, b"\x07", id="short fixed row"),
        pytest.param(np.ones(1000, "f4"), "BLOB_DATA", 4008, b"\x07", id="long fixed row"),
        pytest.param(np.ones(4, "i4"), "BLOB_DATA", 17 + 8, b"\xff", id="element count"),
        pytest.param(np.ones(4, "i4"), "BLOB_DATA", 17 + 12, b"\x01", id="width code"),
        pytest.param(1, "RAW_DATA", 12 + 11, b"\xc0", id="scalar"),
        pytest.param("ab", "RAW_DATA", 14 + 12, b"\xff", id="UTF-8"),
    ],
)
@pytest.mark.falls_back("Malformed")
def test_a_damaged_row_is_named_and_spares_the_others(value, kind, offset, replacement, tmp_path):
    path = written(tmp_path / "set", [{"x": value}] * 3)
    patch(path, kind, offset, replacement)
    source = open_source(path)
    with pytest.raises(DataError, match=f"row 1 of {path}"):
        source.read_rows(np.arange(3))
    with pytest.raises(DataError, match=f"row 1 of {path}"):
        source.gather(np.arange(3), np.empty)
    assert plain(source.read_rows(np.array([0, 2]))) == plain([{"x": value}] * 2)


def test_columns_that_were_not_asked_for_are_not_decoded(tmp_path):
    path = written(tmp_path / "set", [{"a": np.ones(4, "i4"), "b": b"kept", "n": 5, "s": "ab"}])
    patch(path, "BLOB_DATA", 16, b"\xff")
    patch(path, "RAW_DATA", 15, b"\xff")
    assert read_all(path, ["b", "n"]) == [{"b": b"kept", "n": 5}]
    for damaged in "as":
        with pytest.raises(DataError, match="row 0"):
            read_all(path, [damaged])


ODD_VALUES = [
    None,
    -1,
    0,
    1,
    7,
    2**28,
    2**31,
    2**47,
    2**63,
    10**30,
    0.5,
    "",
    "x",
    [],
    {},
    [-1],
    True,
]


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def mutated(data, rng):
    header = header_of(data)
    if rng.random() < 0.4:
        holder, key = rng.choice(list(places_in(header)))
        nudged = holder[key] + rng.choice([-8, -1, 1, 8]) if type(holder[key]) is int else None
        holder[key] = rng.choice([nudged, rng.choice(ODD_VALUES)])
        return with_header(data, header)
    regions = [(start, size) for (_, start), size in used_regions(data).items()]
    start, size = rng.choice([*regions, *regions, (0, 1000)])
    place = start + rng.randrange(min(size, rng.choice([40, size])))
    noise = rng.choice(
        [rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(8), b"\x7f", b"\xdd"]
    )
    return data[:place] + noise + data[place + len(noise) :]


def read_every_way(path):
    source = open_source(path)
    rows = np.arange(len(source))
    source.gather(rows, np.empty)
    source.gather(rows[:1], np.empty)
    assert len(source.read_rows(rows)) == len(rows)


@pytest.mark.parametrize(
    "name", ["all_types", "empties", "shapes", "one_blob_int64", "blob_only", "many_calls"]
)
@pytest.mark.falls_back("Malformed")
def test_a_mutated_file_reads_or_is_refused_in_little_memory(name, tmp_path):
    path = Path(set_path(name, tmp_path))
    data, rng, refusals = path.read_bytes(), random.Random(name), []
    rounds = int(os.environ.get("AIOLOADER_FUZZ_ROUNDS", "20"))
    read_every_way(path)
    tracemalloc.start()
    try:
        for _ in range(rounds):
            path.write_bytes(mutated(data, rng))
            try:
                read_every_way(path)
            except DataError as error:
                refusals.append(str(error))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < len(refusals) < rounds
    assert all(path.name in message for message in refusals)
    assert peak < 32 << 20
