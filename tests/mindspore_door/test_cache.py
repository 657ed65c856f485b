import functools
import itertools
import os
import pickle
import sqlite3
import subprocess
import sys
import threading
import zlib
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

import aioloader.mindspore as ds
from aioloader._base.fingerprint import fingerprint
from aioloader.mindspore import _entries, _sqlite_store
from tests.mindspore_door.sets import epochs, ids, write_ids
from tests.support.mindrecord import plain as exact

GOLDEN = Path(__file__).parents[1] / "golden"
SCRIPT = """
import os, sys, aioloader.mindspore as ds, helper

def work(number):
    os.write(2, b".")
    if number == int(os.getenv("DIE_AT", -1)):
        os.kill(os.getpid(), 9)
    return helper.change(number)

data = ds.MindDataset(sys.argv[1], ["id"], shuffle=False)
data = data.map(work, num_parallel_workers=1, cache=ds.DatasetCache(7))
print(sum(int(number) for number, in data))
"""


class Counted:
    def __init__(self, function=lambda number: number + 1):
        self.function, self.calls = function, []

    def __call__(self, value):
        self.calls.append(None)
        return self.function(value)


@pytest.mark.parametrize("stage", [lambda d: d, lambda d: d.shuffle(3)])
def test_a_cached_map_runs_once_for_each_row(ten, stage):
    function = Counted()
    for _ in range(2):
        dataset = stage(ds.MindDataset(ten)).map(function, cache=ds.DatasetCache(1))
        assert list(map(sorted, epochs(dataset, 2))) == [list(range(1, 11))] * 2
    assert len(function.calls) == 10


def test_steps_before_the_cache_are_saved_and_those_after_it_are_not(ten):
    before, after, cache = Counted(), Counted(), ds.DatasetCache(1)
    dataset = ds.MindDataset(ten, cache=cache).map(before).map(abs, cache=cache).map(after)
    one, two = epochs(dataset, 2)
    assert sorted(one) == sorted(two) == list(range(2, 12))
    assert (len(before.calls), len(after.calls), cache.get_stat().num_mem_cached) == (10, 20, 20)


def test_a_row_drawn_twice_is_not_shared(ten):
    dataset = ds.MindDataset(ten, sampler=ds.SubsetSampler([3, 3]), cache=ds.DatasetCache(1))
    assert ids(dataset.map(lambda number: np.add(number, 1, out=number))) == [4, 4]


@pytest.mark.slow
def test_processes_share_rows_survive_a_kill_and_notice_edited_code(tmp_path):
    path = write_ids(tmp_path / "set", 100)
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("def change(n): return n + 1")

    def start(**variables):
        command = [sys.executable, "-B", tmp_path / "script.py", path]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)

    assert start(DIE_AT="70").communicate() == ("", "." * 71)
    for process in [start(), start()]:
        total, calls = process.communicate()
        assert total == "5050\n"
        assert calls == "." * len(calls)
        assert len(calls) < 50
    assert start().communicate() == ("5050\n", "")
    (tmp_path / "helper.py").write_text("def change(n): return n + 2")
    assert start().communicate() == ("5150\n", "." * 100)


@pytest.mark.slow
def test_worker_processes_fill_the_cache_too(plain):
    cache = ds.DatasetCache(1)
    dataset = plain.map(lambda _: os.urandom(8).hex(), python_multiprocessing=True, cache=cache)
    one, two = epochs(dataset, 2)
    assert one == two
    assert len(set(one)) == cache.get_stat().num_mem_cached == 10


def test_changed_files_and_maps_are_never_served_stale(tmp_path):
    path, scale = write_ids(tmp_path / "set", 3), [1]
    cache = ds.DatasetCache(1)
    dataset = ds.MindDataset(path, shuffle=False, cache=cache).map(
        lambda n: n * scale[0], cache=cache
    )
    assert ids(dataset) == [0, 1, 2]
    before = os.stat(path)
    write_ids(tmp_path / "set", 3, first=12)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size
    assert ids(dataset) == [12, 13, 14]
    scale[0] = 2
    assert ids(dataset) == [24, 26, 28]


@pytest.mark.falls_back("matches no cache entry")
def test_a_fingerprint_follows_all_that_a_function_uses():
    def defined(source):
        scope = {"np": np, "functools": functools, "threading": threading}
        exec(source, scope)
        return fingerprint(scope["f"])

    templates = [
        "def f(x): return x + {}",
        "def f(x, y={}): return x + y",
        "K = {{'a', {}}}\ndef f(x): return [x in K for _ in x]",
        "K = np.full(9999, {})\ndef g(x): return K\ndef f(x): return g(x)",
        "f = functools.partial(np.add, {})",
        "import re\nf = re.compile('{}').match",
        "f = np.random.default_rng({}).normal",
        "f = (lambda k, lock: lambda x: lock and k)({}, threading.Lock())",
        "@functools.cache\ndef g(): return {}\ndef f(x): return g()",
        "class C:\n def __call__(s): return s.g()\n @staticmethod\n def g(): return {}\nf = C()",
        "class C:\n def g(s): return s.k\nc = C(); c.k = {}; f = c.g",
    ]
    digests = [[defined(template.format(k)) for k in (1, 1, 2)] for template in templates]
    assert [one == same for one, same, _ in digests] == [True] * len(templates)
    assert len(set(itertools.chain(*digests))) == 2 * len(templates)
    opaque = (number for number in ())
    assert fingerprint(opaque) != fingerprint(opaque)


@pytest.mark.parametrize("spilling", [False, True])
def test_size_bounds_memory_and_the_rest_spills_or_runs_again(plain, tmp_path, spilling):
    function = Counted(lambda number: np.full(250_000, number, np.uint8))
    cache = ds.DatasetCache(1, size=1, spilling=spilling)
    dataset = plain.map(function, cache=cache).map(np.max)
    assert epochs(dataset, 2) == [list(range(10))] * 2
    assert cache.get_stat()[:2] == (4, 6 if spilling else 0)
    assert len(function.calls) == (10 if spilling else 16)
    assert sum(file.stat().st_size for file in tmp_path.glob("memory/*/*")) <= 1 << 20


def test_a_full_cache_drops_pipelines_that_have_been_idle(plain, monkeypatch):
    cache = ds.DatasetCache(1, size=1)
    ids(plain.map(lambda n: np.zeros(250_000, np.uint8), cache=cache).map(len))
    monkeypatch.setattr(_sqlite_store, "_IDLE_SECONDS", 0)
    ids(plain.map(lambda n: np.zeros(50_000, np.uint8), cache=cache).map(len))
    assert cache.get_stat().num_mem_cached == 10


def test_damage_is_a_miss(plain, tmp_path):
    dataset = plain.map(Counted(), cache=ds.DatasetCache(1))
    ids(dataset)
    (file,) = tmp_path.glob("memory/*/*")
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE entries SET entry = ? WHERE key = 3", [pickle.dumps([0, 0, 0])])
    assert ids(dataset) == list(range(1, 11))
    file.write_bytes(b"not a database" * 999)
    assert ids(dataset) == list(range(1, 11))
    assert ds.DatasetCache(1).get_stat().num_mem_cached == 10


def test_the_folder_is_private_until_its_owner_shares_it(plain, tmp_path):
    dataset = plain.map(abs, cache=ds.DatasetCache(1))
    ids(dataset)
    (folder,) = (tmp_path / "memory").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o750)
    ids(dataset)
    assert folder.stat().st_mode & 0o777 == 0o750
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(RuntimeError, match="this user's folder"):
        ids(dataset)


def test_rows_of_encrypted_files_are_cached_encrypted(tmp_path):
    ds.set_enc_key("0123456789abcdef")
    function = Counted(lambda number: b"in the clear")
    dataset = ds.MindDataset(write_ids(tmp_path / "set", 3)).map(function, cache=ds.DatasetCache(1))
    assert epochs(dataset, 2) == [[b"in the clear"] * 3] * 2
    assert len(function.calls) == 3
    (file,) = tmp_path.glob("memory/*/*")
    assert b"in the clear" not in file.read_bytes()


@pytest.mark.falls_back("cannot be decoded")
def test_an_entry_keeps_its_format_and_holds_only_data():
    row = [np.array(7, "<i4"), np.array([b"a\0"]), np.zeros((0, 2)), {"k": [1, None, "é"]}]
    stored = [(GOLDEN / f"dataset-cache-entry-v{version}.bin").read_bytes() for version in (1, 2)]
    assert _entries.encode(row) == stored[-1]
    assert [exact(_entries.decode(entry)) for entry in stored] == [exact(row)] * 2
    body = msgspec.msgpack.encode([["array", ["O", [1], bytes(8)]]])
    assert _entries.decode(b"\x01" + zlib.crc32(body).to_bytes(4, "little") + body) is None
    with pytest.raises(RuntimeError, match="not an object"):
        _entries.encode([{"k": object()}])


@pytest.mark.parametrize("indexed", [True, False])
def test_a_map_with_state_stays_cached_when_take_cuts_its_pass_short(tmp_path, indexed):
    source = ds.MindDataset(write_ids(tmp_path / "set", 500), shuffle=False)
    seen = []

    def noting(number):
        seen.append(int(number))
        return number

    dataset = (source if indexed else source.skip(0)).map(noting, cache=ds.DatasetCache(1)).take(3)
    assert ids(dataset) == ids(dataset) == [0, 1, 2]
    assert seen.count(0) == 1


def test_a_map_that_changes_after_a_break_is_run_again(tmp_path):
    scale = [1]
    source = ds.MindDataset(write_ids(tmp_path / "set", 2000), shuffle=False)
    dataset = source.skip(0).map(lambda number: number * scale[0], cache=ds.DatasetCache(1))
    rows = iter(dataset)
    assert [next(rows)[0] for _ in range(3)] == [0, 1, 2]
    scale[0] = 2
    rows.stop()
    assert ids(dataset.take(3)) == [0, 2, 4]
