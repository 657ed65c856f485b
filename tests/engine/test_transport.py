"""What crosses between the loader and its worker processes."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import aioloader as al
from aioloader._base.work import CpuYielder


def shared_ranges():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "aioloader-batches" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_shared(array):
    return any(array.ctypes.data in span for span in shared_ranges())


def through_a_worker(make, count=1):
    with al.DataLoader(range(count), None, num_workers=1, collate_fn=make) as loader:
        return list(loader)


def test_large_arrays_are_views_of_reused_slots_and_small_ones_are_copies():
    data = al.Subset(range(200), range(200)).map(lambda at: (np.full(40_000, at, np.float32), at))
    addresses = set()
    with al.DataLoader(data, 4, num_workers=2, prefetch_factor=1) as loader:
        for images, labels in loader:
            assert (images == labels[:, None]).all()
            assert (is_shared(images), is_shared(labels)) == (True, False)
            addresses.add(images.ctypes.data // 2**20)
    assert len(addresses) < 25


def test_every_kind_of_array_arrives_equal_and_writable():
    def arrays(_):
        kinds = [
            np.arange(6).reshape(2, 3).T,
            np.array(5, np.int8),
            np.empty((0, 4), np.float32),
            np.array(["2026-01-01"], "datetime64[D]"),
            np.array([(1, 2.5)], [("a", "i2"), ("b", ">f8")]),
            np.array(["héllo"]),
            np.array([{"a": 1}], object),
            np.frombuffer(b"read only", np.uint8),
        ]
        return kinds + [np.repeat(one[None], 70_000, axis=0)[::-1] for one in kinds[:6]]

    for got, expected in zip(through_a_worker(arrays)[0], arrays(0), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.writeable


@pytest.mark.slow
def test_a_batch_larger_than_any_slot_so_far_arrives_whole():
    first, *_, last = through_a_worker(lambda at: np.full(70 << 20, at + 1, np.uint8), 4)
    assert (first.min(), first.max(), last.min(), last.max()) == (1, 1, 4, 4)
    assert is_shared(last)


def test_large_bytes_arrive_whole():
    def blobs(_):
        return [bytes([size % 251]) * size for size in (0, 10, 70_000, 3_000_000)]

    assert through_a_worker(blobs) == [blobs(0)]


async def test_a_long_pickle_arrives_whole_under_async_for():
    def mixed(seed):
        rng = np.random.default_rng(seed)
        sizes = [0, 1, 65_535, 65_536, 3_000_000, *rng.integers(1, 90_000, 40)]
        blobs = [rng.bytes(size) for size in sizes]
        array = np.frombuffer(blobs[4], np.uint8)
        return [*blobs, blobs[4], bytearray(blobs[4]), "é" * 200_000, list(range(99_999))], array

    async with al.DataLoader(range(3), None, num_workers=1, collate_fn=mixed) as loader:
        batches = [batch async for batch in loader]
    for seed, (values, array) in enumerate(batches):
        assert [(type(one), one) for one in values] == [(type(one), one) for one in mixed(seed)[0]]
        assert is_shared(array)
        assert array.tobytes() == values[4]


async def test_workers_keep_the_callers_priority_and_allocator_settings():
    def look(_):
        return os.nice(0), os.environ.get("GLIBC_TUNABLES")

    async with al.DataLoader(range(1), None, num_workers=1, collate_fn=look) as loader:
        assert [batch async for batch in loader] == [look(0)]


@pytest.mark.parametrize(("method", "shown"), [("spawn", b">hello"), ("fork", b"hello\r")])
def test_a_terminal_that_stops_background_jobs_stops_no_worker(tmp_path, method, shown):
    (tmp_path / "sitecustomize.py").write_text("print(end='>', flush=True)")
    script = """
import fcntl, os, subprocess, sys, termios, aioloader as al
fcntl.ioctl(1, termios.TIOCSCTTY)
modes = termios.tcgetattr(1)
modes[3] |= termios.TOSTOP
termios.tcsetattr(1, termios.TCSANOW, modes)
os.environ["PYTHONPATH"] = sys.argv[1]
shell = ["bash", "--norc", "-ic", "echo hello"]
options = {"num_workers": 1, "start_method": sys.argv[2]}
list(al.DataLoader([shell], None, collate_fn=subprocess.call, **options))
"""
    ours, theirs = os.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        command = [sys.executable, "-c", script, tmp_path, method]
        subprocess.run(command, stdout=terminal, start_new_session=True, check=True, timeout=30)
        assert screen.read(1) + screen.read(5) == shown


def test_workers_see_a_command_line_of_any_length(monkeypatch):
    argv = ["train.py", "-c", "é ' x", *(f"/data/train/shard-{n:06}.tar" for n in range(6000))]
    monkeypatch.setattr(sys, "argv", argv)
    assert through_a_worker(lambda _: sys.argv) == [argv]


def test_a_worker_stops_yielding_to_load_that_keeps_the_cpu(monkeypatch):
    yields = []
    monkeypatch.setattr(os, "sched_yield", lambda: yields.append(time.sleep(0.003)))
    worker = CpuYielder()
    worker.long_slice = 3600
    for _ in range(10):
        time.sleep(0.001)
        worker.maybe_yield()
    assert len(yields) == 3


def test_a_buffer_that_the_dataset_reuses_is_copied_in_time():
    buffer = np.zeros(100_000, np.int16)
    batches = through_a_worker(lambda at: buffer.fill(at) or buffer, 300)
    assert [int(batch[-1]) for batch in batches] == list(range(300))


def test_a_local_class_comes_back_as_itself_with_its_own_methods():
    calls = []

    @dataclasses.dataclass
    class Sample:
        value: int

        def note(self):
            calls.append(self.value)

    (sample,) = through_a_worker(Sample)
    sample.note()
    assert (type(sample), calls) == (Sample, [0])


@pytest.mark.falls_back("cloudpickle is tried")
def test_a_function_that_was_made_in_the_worker_comes_back():
    (function,) = through_a_worker(lambda at: lambda: at + 41)
    assert function() == 41


def test_a_memory_map_travels_as_its_place_in_the_file(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(40).reshape(10, 4))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")[3::2, 1:]

    def read(_):
        return rows.tolist(), type(rows.base)

    assert through_a_worker(read) == [(rows.tolist(), np.memmap)]


def test_a_module_that_was_loaded_from_a_path_is_found(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text("def double(x):\n    return 2 * x\n")
    spec = importlib.util.spec_from_file_location("a_plugin", tmp_path / "plugin.py")
    monkeypatch.setitem(sys.modules, "a_plugin", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert through_a_worker(module.double, 2) == [0, 2]


def test_workers_know_who_they_are_and_get_one_math_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    class Reporter:
        started = None

        def __len__(self):
            return 8

        def __getitem__(self, index):
            info = al.get_worker_info()
            return info.id, self.started, info.num_workers, os.environ["OMP_NUM_THREADS"]

    def start(worker):
        al.get_worker_info().dataset.started = worker

    with al.DataLoader(Reporter(), None, num_workers=2, worker_init_fn=start) as loader:
        assert set(loader) == {(0, 0, 2, "1"), (1, 1, 2, "1")}
    assert al.get_worker_info() is None


def test_a_dataset_that_cannot_be_pickled_says_what_to_do():
    with open(os.devnull, "w") as handle, pytest.raises(Exception, match="num_workers=0"):
        list(al.DataLoader([0], collate_fn=lambda _: handle.name, start_method="spawn"))


def test_an_error_in_worker_init_fn_keeps_its_type():
    loader = al.DataLoader(range(4), num_workers=2, worker_init_fn=lambda _: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        list(loader)


@pytest.mark.parametrize("width", [3, 4096])
def test_batches_that_were_gathered_together_equal_those_gathered_alone(tmp_path, width):
    with al.MindRecordWriter(tmp_path / "set") as writer:
        for row in range(2001):
            writer.write(
                {"id": np.int32(row), "name": str(row), "x": np.full(width, row, np.int32)}
            )

    def batches(workers):
        data = al.read_mindrecord(tmp_path / "set")
        with al.DataLoader(data, 4, shuffle=True, num_workers=workers) as loader:
            return list(loader)

    pooled = batches(1)
    np.testing.assert_equal(pooled, batches(0))
    assert {batch["id"].dtype for batch in pooled} == {np.dtype(np.int32)}


@pytest.mark.parametrize("name", ["data", "package"])
def test_a_loader_runs_while_its_functions_module_is_being_imported(tmp_path, name):
    loop = """
import collections, aioloader as al
Pair = collections.namedtuple("Pair", "one two")
def pair(number):
    return Pair(number, helpers.double(number))
(batch,) = al.DataLoader(al.Subset(range(3), range(3)).map(pair), 3, num_workers=1)
print(type(batch) is Pair, batch.two.tolist())
"""
    (tmp_path / "package").mkdir()
    for folder in (tmp_path, tmp_path / "package"):
        (folder / "helpers.py").write_text("def double(number): return 2 * number")
    (tmp_path / "data.py").write_text(f"import helpers{loop}")
    (tmp_path / "package" / "__init__.py").write_text(f"from . import helpers{loop}")
    command = [sys.executable, "-c", f"import {name}"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
    assert printed == "True [0, 2, 4]\n"
