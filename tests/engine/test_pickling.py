"""What a new interpreter is sent of a script: its functions and its mapped files."""

import mmap
import os
import random
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import aioloader as al
from aioloader._workers.pickling import programs
from aioloader._workers.pickling.tasks import dump_tasks, load_tasks

SPAWN = {"num_workers": 1, "start_method": "spawn"}
PRELUDE = f"""
import aioloader as al
def in_worker(fn):
    with al.DataLoader([0], None, collate_fn=lambda _: fn(), **{SPAWN}) as loader:
        return next(iter(loader))
"""


def run(folder, script, **modules):
    for name, code in {**modules, "train": PRELUDE + textwrap.dedent(script)}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


def in_worker(fn):
    with al.DataLoader([0], None, collate_fn=lambda _: fn(), **SPAWN) as loader:
        return next(iter(loader))


@pytest.mark.slow
def test_a_new_interpreter_gets_what_is_pickled_and_nothing_else(tmp_path):
    script = """
        import prep
        prep.size, pad = 64, 4
        print(in_worker(lambda: (prep.size, pad)))
    """
    done = run(tmp_path, script, prep="size = 224")
    assert (done.stdout, done.stderr) == ("(224, 4)\n", "")


@pytest.mark.slow
def test_cached_and_decorated_functions_work_and_tracebacks_name_the_script(tmp_path):
    script = """
        import contextlib, functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def kind(value): return "other"
        @kind.register
        def _(value: list): return [kind(one) for one in value]
        @contextlib.contextmanager
        def three(): yield 3
        class Table:
            @functools.cached_property
            def rows(self): return 5
            @functools.lru_cache(maxsize=2)
            def row(self, at): return at + self.rows
            @functools.singledispatchmethod
            def name(self, value): return "any"
        def label():
            with three() as value:
                print(fib(30), kind([1]), Table().row(value), Table().name(1))
            return {}["lable"]
        in_worker(label)
    """
    done = run(tmp_path, script)
    assert done.stdout == "832040 ['other'] 8 any\n", done.stderr
    assert re.search(r'train\.py", line \d+, in label\n.*lable', done.stderr)


def test_functions_of_the_global_generators_draw_from_the_workers_own():
    draw = random.random
    assert in_worker(lambda: draw.__self__ is random.random.__self__)


def test_an_open_text_file_is_warned_about_from_the_loaders_thread(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    with open(tmp_path / "a.txt") as file, pytest.warns(UserWarning, match=r"a\.txt.*first use"):
        assert in_worker(lambda: file.read()) == "one\n"


def test_writes_to_a_memmap_reach_its_file(tmp_path):
    cache = np.memmap(tmp_path / "cache.bin", np.int32, "w+", shape=4)
    tail = np.asarray(cache)[2:]
    in_worker(lambda: (cache.put(0, 7), tail.put(1, 9), cache.flush()))
    assert cache.tolist() == [7, 0, 0, 9]


VIEWS = {
    "windows": lambda rows: sliding_window_view(rows[3:], 8),
    "strided": lambda rows: as_strided(rows, (20_000, 2), (16, 8)),
    "reversed": lambda rows: np.asarray(rows)[::-2],
    "field": lambda rows: rows.view([("a", "i8"), ("b", "i8")])["b"],
    "buffer": lambda rows: np.frombuffer(memoryview(rows), np.int32),
}


@pytest.mark.parametrize("name", VIEWS)
def test_any_view_of_a_mapped_file_travels_by_its_path(tmp_path, name):
    np.save(tmp_path / "a b.npy", np.arange(50_000))
    view = VIEWS[name](np.load(tmp_path / "a b.npy", mmap_mode="r"))
    data = dump_tasks(view)
    assert len(data) < 1000
    assert np.array_equal(load_tasks(data), view)


def test_a_view_of_a_plain_mmap_travels_by_its_path(tmp_path):
    np.arange(50_000).tofile(tmp_path / "a")
    with open(tmp_path / "a", "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=65536)
    data = dump_tasks(np.frombuffer(memory, np.int64))
    assert (len(data) < 1000, load_tasks(data)[0]) == (True, 8192)


def test_a_replaced_file_never_gives_other_data(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    np.save(tmp_path / "b.npy", np.zeros(9, int))
    rows, writable = (np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in ("r", "r+"))
    before = dump_tasks(rows)
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    assert load_tasks(dump_tasks(rows)).tolist() == list(range(9))
    with pytest.raises(OSError, match=r"a\.npy was replaced"):
        load_tasks(before)
    with pytest.warns(UserWarning, match="writable memmap"):
        programs.dumps(writable)
