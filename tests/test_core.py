"""The compiled core and its NumPy twin give the same results, and refuse the same inputs."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aioloader as al
from aioloader._base import native
from aioloader._base.context import restore_io_context, update_io_context
from aioloader._base.native import find_runs, gather_ranges, gather_rows
from aioloader._formats.mindrecord.header import Malformed
from aioloader._formats.mindrecord.integers import compress, element_counts, expand
from aioloader._formats.mindrecord.offsets import row_edges
from aioloader._order.permutation import permute
from aioloader._storage.bulk import map_in_threads
from aioloader._storage.local.file import LocalFile
from aioloader._storage.local.fileset import LocalSet
from aioloader._storage.protocol import Spans
from tests.support import fallbacks

CORES = [None]
if core := native.compiled:

    def expand_without_vectors(*arguments):
        return core.expand_integers(*arguments, False)

    CORES += [core, SimpleNamespace(**vars(core) | {"expand_integers": expand_without_vectors})]

needs_core = pytest.mark.skipif(not native.compiled, reason="The core is not built.")


def outcomes(function, *arguments):
    """Return what the function gives or raises with each implementation."""
    found = []
    for one in CORES:
        with mock.patch.object(native, "compiled", one):
            try:
                found.append(function(*arguments).tolist())
            except (Malformed, IndexError, al.DataError) as error:
                found.append((type(error), str(error)))
    return found


def test_the_expected_core_is_in_use():
    if not (expected := os.environ.get("EXPECTED_CORE")):
        pytest.skip("CI sets EXPECTED_CORE for each environment.")
    assert expected == native.CORE


@needs_core
def test_a_core_from_other_sources_is_left_unused(monkeypatch, caplog):
    monkeypatch.setattr(core, "INTERFACE", 0)
    assert native._load() is None
    assert "Install aioloader again" in caplog.text


def expanded(rows, dtype):
    data, lengths = np.frombuffer(b"".join(rows), np.uint8), np.array([*map(len, rows)])
    counts = element_counts(data, lengths)
    out = np.empty(counts.sum(), dtype)
    expand(data, lengths, counts, out)
    return out


def arrays(*widths):
    numbers = st.one_of(st.integers(-(1 << bits - 1), (1 << bits - 1) - 1) for bits in widths)
    return st.lists(numbers, max_size=9) | st.lists(numbers, min_size=16, max_size=24)


@pytest.mark.parametrize(("dtype", "widths"), [("i4", (8, 16, 32)), ("i8", (8, 16, 32, 64))])
@given(data=st.data())
def test_integers_come_back_as_they_were_written(dtype, widths, data):
    rows = data.draw(st.lists(arrays(*widths), min_size=1, max_size=3))
    stored = [compress(np.array(row, dtype)) for row in rows]
    with mock.patch.object(native, "compiled", None):
        assert stored == [compress(np.array(row, dtype)) for row in rows]
    for values in outcomes(expanded, stored, dtype):
        assert values == [value for row in rows for value in row]


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_every_code_byte_expands_with_its_sign(dtype):
    edges = np.array([1 << 7, 1 << 15, 1 << 31, 1 << (31 if dtype == "i4" else 62)])
    values = edges[np.arange(256)[:, None] >> [6, 4, 2, 0] & 3].ravel()
    values = np.concatenate([values - 1, -values]).astype(dtype)
    assert outcomes(expanded, [compress(values)], dtype) == [values.tolist()] * len(CORES)


@needs_core
@given(
    arrays(8, 16, 32, 64),
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 255)), max_size=2),
    st.integers(-5, 2),
    st.sampled_from(["i4", "i8"]),
)
def test_damaged_integers_give_the_same_values_or_error(values, changes, growth, dtype):
    stored = bytearray(compress(np.array(values, np.int64)))
    for place, byte in changes:
        stored[place % len(stored)] = byte
    stored = (stored + b"\x81\x81")[: max(len(stored) + growth, 0)]
    neighbour = compress(np.arange(20))
    for rows in ([stored], [neighbour, stored, neighbour]):
        first, *others = outcomes(expanded, rows, dtype)
        assert others == [first, first]


def test_an_unused_code_must_be_zero():
    for kind, message in outcomes(expanded, [bytes.fromhex("00000001 01 05 00")], "i4"):
        assert (kind, message) == (Malformed, "the codes of an integer array do not match its size")


SOURCE = np.arange(200, dtype=np.uint8)
OUTSIDE = IndexError, "A range lies outside its source."
places = st.integers(0, 100) | st.integers(-2, 202) | st.sampled_from([-(1 << 63), (1 << 63) - 1])


def sliced(ranges):
    if all(0 <= start <= start + length <= len(SOURCE) for start, length in ranges):
        return [SOURCE[start : start + length].tolist() for start, length in ranges]
    return None


@given(st.lists(places, max_size=12), st.sampled_from([0, 1, 4, 8, 33]), st.sampled_from([1, 2]))
def test_rows_are_gathered_or_refused(starts, width, stride):
    def gathered():
        out = np.zeros((len(starts) * stride, width), np.uint8)[::stride]
        gather_rows(SOURCE, np.array(starts, np.int64), out)
        return out

    expected = sliced([(start, width) for start in starts])
    assert outcomes(gathered) == [OUTSIDE if expected is None else expected] * len(CORES)


@given(st.lists(st.tuples(places, places), max_size=4))
def test_ranges_are_gathered_or_refused(ranges):
    starts, lengths = np.array(ranges, np.int64).reshape(-1, 2).T
    parts = sliced(ranges)
    expected = OUTSIDE if parts is None else [byte for part in parts for byte in part]
    assert outcomes(gather_ranges, SOURCE, starts, lengths) == [expected] * len(CORES)


@given(st.lists(places, max_size=9).map(sorted), st.lists(places, max_size=9))
def test_each_value_is_found_in_its_run(ends, values):
    values *= 15  # The core takes 64 at a time.
    expected = [sum(end <= value for end in ends) for value in values]
    found = outcomes(find_runs, np.array(ends, np.int64), np.repeat(np.int64(values), 2)[::2])
    assert found == [expected] * len(CORES)


@needs_core
@given(st.integers(13, 63), st.integers(0, (1 << 64) - 1), st.data())
def test_both_cores_shuffle_alike(bits, key, data):
    size = data.draw(st.integers(1 << bits - 1, (1 << bits) - 1))
    positions = np.linspace(0, size // 2, 500).astype(np.int64)
    first, *others = outcomes(permute, np.append(positions, size - 1), size, key)
    assert others == [first, first]


CONTENTS = [np.random.default_rng(seed).bytes(100_000) for seed in range(2)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("core") / "bytes" for _ in CONTENTS]
    for path, content in zip(paths, CONTENTS, strict=True):
        path.write_bytes(content)
    return LocalSet([LocalFile.at(str(path)) for path in paths])


sizes = st.integers(0, 50) | st.integers(0, 40_000)


@given(ranges=st.lists(st.tuples(st.integers(0, 1), sizes, sizes), max_size=8))
def test_ranges_of_files_are_read_in_the_order_asked_for(files, ranges):
    spans = Spans(*np.array(ranges, np.int64).reshape(-1, 3).T)
    expected = b"".join(CONTENTS[file][start : start + length] for file, start, length in ranges)
    assert list(map(bytes, outcomes(files.join, spans))) == [expected] * len(CORES)


def test_many_small_files_are_listed_and_read_alike(tmp_path):
    names = [f"{'ab'[number % 2] * (1 + number % 3)}/{number}.bin" for number in range(70)]
    for number, name in enumerate([*names, os.fsdecode(b"a/\xff.bin")]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(CONTENTS[0][:number])
    (tmp_path / "a" / "folder.bin").mkdir()
    (tmp_path / "a" / "link.bin").symlink_to(tmp_path / names[5])
    os.utime(tmp_path / names[1], ns=(0, -1))
    paths = sorted(str(path) for path in tmp_path.glob("*/*") if path.is_file())
    expected = [{"data": Path(path).read_bytes(), "path": path} for path in paths]

    def read(named, change=lambda: None):
        data = al.read_files(named)
        len(data)
        change()
        with al.DataLoader(data, 100, collate_fn=np.array, num_workers=0) as loader:
            return np.concatenate(list(loader))

    def touch():
        os.utime(paths[40], ns=(0, os.stat(paths[40]).st_mtime_ns + 10**9))

    for named in (tmp_path, tmp_path / "*" / "*.bin"):
        assert outcomes(read, named) == [expected] * len(CORES)
        with fallbacks.expecting("written again"):
            for kind, message in outcomes(read, named, touch):
                assert issubclass(kind, al.DataError)
                assert paths[40] in message


def test_a_read_of_a_file_that_was_cut_short_is_a_data_error(tmp_path):
    path = tmp_path / "bytes"
    path.write_bytes(CONTENTS[0])
    files = LocalSet([LocalFile.at(str(path))])
    os.truncate(path, 100)
    for kind, message in outcomes(files.join, Spans(*np.array([[0, 0], [50, 90], [20, 20]]))):
        assert issubclass(kind, al.DataError)
        assert str(path) in message


@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=8),
    st.sampled_from([0, 0, 1, -1, 1 << 63, -16]),
    st.integers(0, 7),
)
def test_rows_are_found_or_their_damage_is(lengths, error, wrong_row):
    claimed = [length + error * (row == wrong_row) for row, length in enumerate(lengths)]
    stored = b"".join(
        (claim % (1 << 64)).to_bytes(8, "little") + b"\x01" * length
        for claim, length in zip(claimed, lengths, strict=True)
    )
    file = SimpleNamespace(name="set", remote=False, read=lambda at, size: stored[at : at + size])
    for found in outcomes(row_edges, file, 0, len(stored), len(lengths)):
        if claimed == lengths:
            assert found == np.cumsum([0, *np.add(lengths, 8)]).tolist()
        else:
            assert found[0] is al.DataError


@needs_core
@pytest.mark.parametrize("size", [11, 13])
def test_the_core_refuses_an_output_of_the_wrong_size(size):
    stored = compress(np.arange(3))
    for call in (
        partial(core.gather_rows, SOURCE, np.arange(3)),
        partial(core.gather_ranges, SOURCE, np.arange(2), np.array([6, 6])),
        partial(core.find_runs, np.arange(3), np.arange(2)),
        lambda out: core.permute(np.arange(2), np.arange(6), out, 5000),
        partial(core.count_integers, stored, np.array([len(stored)])),
        lambda out: core.expand_integers(stored, np.array([len(stored)]), out, False),
    ):
        memory = np.full(32, 255, np.uint8)
        with pytest.raises(ValueError, match="sizes"):
            call(memory[:size])
        assert (memory[size:] == 255).all()


@pytest.mark.falls_back("has changed since")
def test_a_file_cut_short_under_the_workers_is_a_data_error(tmp_path):
    path = tmp_path / "tokens.mindrecord"
    with al.MindRecordWriter(path, {"ids": {"type": "int32", "shape": [512]}}) as writer:
        for row in range(600):
            writer.write({"ids": np.arange(512, dtype=np.int32) * row})
    with al.DataLoader(al.read_mindrecord(path), 4, shuffle=True, num_workers=1) as loader:
        assert sum(len(batch["ids"]) for batch in loader) == 600  # Now the file is mapped.
        os.truncate(path, 4096)
        with pytest.raises(al.DataError, match=r"tokens\.mindrecord"):
            list(loader)


CUT_UNDER_A_MAP = """
import faulthandler, mmap, os, sys
import numpy as np
from aioloader._base.native import gather_ranges, gather_rows

with open(sys.argv[1], "w+b") as file:
    file.truncate(1 << 20)
    source = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    file.truncate(0)

def survive():
    starts = np.array([5000, 90_000])
    rows = np.empty((4, 8), np.uint8)
    calls = [(gather_ranges, starts), (gather_rows, rows[:2]), (gather_rows, rows[::2])]
    for gather, last in calls:
        try:
            gather(source, starts, last)
        except OSError:
            continue
        sys.exit("A page that is not there was read.")

for step in sys.argv[2].split():
    {"gather": survive, "enable": faulthandler.enable, "disable": faulthandler.disable}[step]()
print("survived", flush=True)
source.sum()
"""


@needs_core
@pytest.mark.parametrize(
    "steps", ["gather", "enable gather", "gather enable gather", "gather enable gather disable"]
)
def test_the_core_survives_a_cut_map_and_passes_on_the_faults_of_others(steps, tmp_path):
    command = [sys.executable, "-c", CUT_UNDER_A_MAP, tmp_path / "bytes", steps]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.stdout, done.returncode) == ("survived\n", -signal.SIGBUS), done.stderr
    assert done.stderr.count("Bus error") == steps.endswith("enable gather")


@needs_core
@pytest.mark.falls_back("A mapped file lost a page")
def test_a_loaders_thread_names_a_file_that_is_cut_under_its_map(tmp_path):
    paths = [tmp_path / f"{number}.bin" for number in range(20)]  # Each read checks only a few.
    token = update_io_context(loader=object())
    for read in (
        lambda files, spans: files.read(spans),
        lambda files, spans: files.join(spans),
        lambda files, spans: files.gather(spans.file, spans.start, np.empty((20, 8), np.uint8)),
    ):
        for path in paths:
            path.write_bytes(CONTENTS[0])
        files = LocalSet([LocalFile.at(str(path)) for path in paths])
        spans = Spans(np.arange(20), np.full(20, 90_000), np.full(20, 8))
        assert files.read(spans) == [CONTENTS[0][90_000:90_008]] * 20
        os.truncate(paths[15], 0)
        with pytest.raises(al.DataError, match=r"15\.bin"):
            read(files, spans)
    restore_io_context(token)


@pytest.mark.skipif("t" not in sys.abiflags, reason="This Python always has the GIL.")
def test_nothing_that_the_tests_imported_switched_the_gil_on():
    assert not sys._is_gil_enabled()


@needs_core
def test_threads_may_share_the_cores_inputs():
    values = np.arange(-50_000, 50_000) ** 3
    stored, positions = compress(values), np.arange(20_000)
    expected = permute(positions, 1 << 40, 7)

    def work(_):
        assert np.array_equal(expanded([stored], "i8"), values)
        assert np.array_equal(permute(positions, 1 << 40, 7), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(16)))


async def test_threads_that_share_out_work_keep_each_result_in_its_place():
    def slow_at_first(number):
        if number == 0:
            time.sleep(0.05)  # One thread does it all, unless it has to wait.
        return number

    numbers = list(range(20_000))
    assert await map_in_threads(slow_at_first, numbers) == numbers
