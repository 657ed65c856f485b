"""What workers see of a script: its modules' settings, its functions and its mapped files."""

import contextlib
import mmap
import os
import random
import re
import sqlite3
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import aioloader as al
from aioloader._workers.pickling import program_pickling, task_pickling

PRELUDE = """
import aioloader as al
def in_worker(fn):
    with al.DataLoader([0], None, num_workers=1, collate_fn=lambda _: fn()) as loader:
        return next(iter(loader))
"""


def run(folder, script, **modules):
    for name, code in {**modules, "train": PRELUDE + textwrap.dedent(script)}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


def in_worker(fn):
    with al.DataLoader([0], None, num_workers=1, collate_fn=lambda _: fn()) as loader:
        return next(iter(loader))


def test_settings_of_the_users_modules_hold_in_workers(tmp_path):
    config = """
        import dataclasses, enum, fractions, pathlib
        class Mode(enum.Enum):
            TRAIN, TEST = 1, 2
        @dataclasses.dataclass
        class Config:
            depth: int = 1
        MISSING = object()
        DEFAULT = Config()
        chosen, shared, mode = DEFAULT, Config(), Mode.TRAIN
        options = {"flip": False, "gone": 1, "fill": MISSING, "sizes": [1]}
        root, ratio, tags = pathlib.Path("a"), fractions.Fraction(1, 2), {"a"}
    """
    prep = """
        import os, sqlite3, config
        from os import environ
        from sys import modules
        from config import options, shared
        size, hook, db, opened = 224, None, None, False
        class Crop:
            pad = 0
        def connect():
            global db, opened
            if not opened:
                db, opened = sqlite3.connect(":memory:"), True
            return db
        def see():
            import late
            from PIL import Image, ImageFile
            return (
                environ is os.environ, "late" in modules,
                size, Crop.pad, hook(), late.value, shared, list(options), options["sizes"],
                options["flip"], options["fill"] is config.MISSING, config.chosen, config.DEFAULT,
                config.mode, config.root, config.ratio, sorted(config.tags),
                connect().execute("select 1").fetchone(),
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES,
            )
    """
    script = """
        import config, late, prep
        from PIL import Image, ImageFile
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, True
        prep.size, prep.Crop.pad, prep.hook, late.value = 64, 4, lambda: 7, 2
        config.shared.depth, config.chosen, config.mode = 3, config.Config(5), config.Mode.TEST
        config.options["flip"] = True
        config.options["sizes"].append(2)
        del config.options["gone"]
        config.root, config.ratio = config.root / "b", config.ratio * 3
        config.tags.add("b")
        print(prep.see())
        print(in_worker(prep.see))
        prep.db.close()
    """
    done = run(tmp_path, script, config=config, prep=prep, late="value = 1")
    assert done.stderr == ""
    here, there = done.stdout.splitlines()
    assert there == here


def test_state_that_a_module_builds_on_first_use_is_built_again_in_workers(tmp_path):
    lazy = """
        import mimetypes, sqlite3, numpy as np
        _registered, loaded, TABLE, STATE = False, False, {}, {"ready": False, "db": None}
        NOISE, HANDLES, calls = np.random.rand(500_000), {}, 0
        def register():
            global _registered
            mimetypes.add_type("a/b", ".ours")
            _registered = True
        def table():
            global loaded
            if not loaded:
                TABLE.update(dict.fromkeys(range(400_000), 1))
                loaded = True
            return TABLE
        class Store:
            ready, db = False, None
            @classmethod
            def get(cls):
                if not cls.ready:
                    cls.ready, cls.db = True, sqlite3.connect(":memory:")
                return cls.db
        def counter():
            step = 1
            def count():
                global calls
                calls += step
            return count
        STEPS = (counter(), lambda: calls)
        def see():
            if not _registered:
                register()
            if not STATE["ready"]:
                STATE.update(ready=True, db=sqlite3.connect(":memory:"))
            if "a" not in HANDLES:
                HANDLES["a"] = sqlite3.connect(":memory:")
            before = calls
            STEPS[0]()
            handles = STATE["db"], Store.get(), HANDLES["a"]
            rows = [one.execute("select 1").fetchone() for one in handles]
            return mimetypes.guess_type("x.ours"), len(table()), rows, STEPS[1]() - before
    """
    script = """
        import lazy
        print(lazy.see())
        print(in_worker(lazy.see))
    """
    done = run(tmp_path, script, lazy=lazy)
    assert done.stderr == ""
    here, there = done.stdout.splitlines()
    assert there == here


def test_choosing_another_constant_changes_no_constant_and_imports_no_more(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").touch()
    (tmp_path / "package" / "trainer.py").write_text("print('imported the trainer')")
    prep = """
        import dataclasses, enum, package
        Mode = enum.Enum("Mode", "TRAIN TEST")
        @dataclasses.dataclass(frozen=True)
        class Size:
            side: int
        SIZES = (Size(1), Size(2))
        mode, size, _scale, flips = Mode.TRAIN, SIZES[0], 1, False
        def configure(scale):
            global _scale
            _scale = scale
        def enable_flips():
            global flips
            flips = True
        def see():
            sides = [one.side for one in (size, *SIZES)]
            return mode is Mode.TEST, Mode.TRAIN.name, sides, _scale, flips, size
    """
    script = """
        import prep, package.trainer
        prep.mode, prep.size = prep.Mode.TEST, prep.SIZES[1]
        prep.configure(3), prep.enable_flips()
        print(in_worker(prep.see))
    """
    done = run(tmp_path, script, prep=prep)
    assert done.stderr == ""
    assert done.stdout.count("imported") == 1
    assert done.stdout.endswith("(True, 'TRAIN', [2, 1, 2], 3, True, Size(side=2))\n")


def test_large_settings_are_named_in_a_warning_that_the_script_can_catch(tmp_path):
    prep = """
        import sqlite3, numpy as np
        mean, root, db = np.zeros(500_000), "", None
        def connect(path):
            global root, db
            root, db = path, sqlite3.connect(path)
        def see(): return root
    """
    script = """
        import warnings, prep
        prep.mean = prep.mean + 1
        prep.connect(":memory:")
        with warnings.catch_warnings(record=True) as caught:
            in_worker(prep.see)
        print(*[one.message for one in caught])
    """
    done = run(tmp_path, script, prep=prep)
    assert re.search(r"changed prep\.mean, prep\.root, prep\.db.*start_method", done.stdout)


def test_a_setting_that_cannot_travel_is_named_in_a_warning_and_in_the_error(tmp_path):
    script = """
        import threading, prep
        prep.guard = threading.Lock()
        in_worker(prep.read)
    """
    done = run(tmp_path, script, prep="guard = None\ndef read(): return guard.locked()")
    assert re.search(r"Warning: The script has changed prep\.guard.*start_method", done.stderr)
    assert re.search(r"may be because prep\.guard.*start_method", done.stderr)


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
    assert "start_method" not in done.stderr


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_workers_would_repeat_is_warned_about(make):
    rng = make(0)
    with pytest.warns(UserWarning, match="random_map"):
        in_worker(lambda: rng.random())


def test_a_generator_that_is_seeded_again_or_never_drawn_from_is_no_hazard():
    seeded, idle = random.Random(0), random.Random(0)
    data = al.Subset(range(2), range(2)).map(lambda _: idle and seeded.random())
    with al.DataLoader(data, num_workers=1, worker_init_fn=lambda one: seeded.seed(7)) as loader:
        assert next(iter(loader)).tolist() == [random.Random(7).random()]


def test_a_modules_generator_is_warned_about(tmp_path):
    noisy = "import random\nr = random.Random()\ndef g(): r.random()\ndef f(): g()"
    done = run(tmp_path, "import noisy; in_worker(noisy.f)", noisy=noisy)
    assert re.search(r"noisy\.r.*random_map", done.stderr)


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
    data = task_pickling.dumps(view)
    assert len(data) < 1000
    assert np.array_equal(task_pickling.loads(data), view)


def test_a_view_of_a_plain_mmap_travels_by_its_path(tmp_path):
    np.arange(50_000).tofile(tmp_path / "a")
    with open(tmp_path / "a", "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=65536)
    data = task_pickling.dumps(np.frombuffer(memory, np.int64))
    assert (len(data) < 1000, task_pickling.loads(data)[0]) == (True, 8192)


def test_a_replaced_file_never_gives_other_data(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    np.save(tmp_path / "b.npy", np.zeros(9, int))
    rows, writable = (np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in ("r", "r+"))
    before = task_pickling.dumps(rows)
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    assert task_pickling.loads(task_pickling.dumps(rows)).tolist() == list(range(9))
    with pytest.raises(OSError, match=r"a\.npy was replaced"):
        task_pickling.loads(before)
    with pytest.warns(UserWarning, match="writable memmap"):
        program_pickling.dumps(writable)


def test_a_connection_of_another_thread_names_the_way_out():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        data = al.Subset(range(2), range(2)).map(lambda _: db.execute("select 1"))
        loader = al.DataLoader(data, 2, num_workers=0)
        with loader, pytest.raises(sqlite3.ProgrammingError, match="first use"):
            list(loader)
