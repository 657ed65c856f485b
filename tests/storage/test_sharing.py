"""Who shares a cache's folder: other machines, other users, and whoever deletes it."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from aioloader._storage.cache import api, index
from aioloader._storage.local.file import LocalFile
from aioloader._storage.storage import Storage
from tests.packing.kit import indexed
from tests.promises.kit import local
from tests.storage.helpers import MIB, cached, disk_use, put, python, size_of

CONTENT = np.random.default_rng(0).bytes(200_000)
ANOTHER_MACHINE = """
import fcntl
fcntl.lockf = lambda *_: None  # Its locks hold only there.
storage = Storage(Cache(sys.argv[2], 4 * MIB))
(origin,) = asyncio.run(storage.find(sys.argv[1]))
"""
SLOW_WRITER = """
def produce(output):
    output.write(b"x" * 10_000)
    print("writing", flush=True)
    sys.stdin.readline()
    output.write(b"y" * 10_000)
print(size_of(storage.decoded_entry(origin, "tag", produce)))
"""


@pytest.fixture
def cache(tmp_path):
    return al.Cache(tmp_path / "cache", 4 * MIB)


@pytest.fixture
async def origin(tmp_path):
    put(tmp_path, "origin", 100)
    return (await Storage().find(tmp_path / "origin"))[0]


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def entry_in(cache, origin, tag="tag"):
    return Storage(cache).decoded_entry(origin, tag, lambda output: output.write(CONTENT))


def test_a_slower_machine_leaves_a_mapped_entry_as_it_is(cache, origin):
    with python(ANOTHER_MACHINE + SLOW_WRITER, origin.name, cache.path) as other:
        other.stdout.readline()
        mapped = entry_in(cache, origin).view()
        assert other.communicate("\n")[0] == f"{len(CONTENT)}\n"
    (path,) = cached(cache)
    assert path.read_bytes().startswith(CONTENT)
    assert mapped.tobytes() == CONTENT


def test_eviction_spares_what_another_machine_is_writing(cache, origin):
    with python(ANOTHER_MACHINE + SLOW_WRITER, origin.name, cache.path) as other:
        other.stdout.readline()
        for number in range(40):
            size_of(entry_in(cache, origin, str(number)))
        assert other.communicate("\n")[0] == "20000\n"


@pytest.mark.parametrize("known_dead", [True, False])
def test_a_dead_writers_draft_is_swept(cache, origin, monkeypatch, known_dead):
    elsewhere = "from aioloader._storage.cache import index\n"
    elsewhere += "" if known_dead else "index.this_machine = lambda: '0' * 12\n"
    with python(elsewhere + ANOTHER_MACHINE + SLOW_WRITER, origin.name, cache.path) as other:
        other.stdout.readline()
        other.kill()
    if not known_dead:
        monkeypatch.setattr(index, "_ABANDONED_SECONDS", 0)
    assert size_of(entry_in(cache, origin)) == len(CONTENT)
    assert len(cached(cache)) == 1


def test_bytes_that_the_count_has_missed_are_soon_found(cache, origin):
    size_of(entry_in(cache, origin))
    for number in range(3):
        put(cache._folder(), f"{number:032}-elsewhere", MIB)
    for number in range(8):
        size_of(entry_in(cache, origin, str(number)))
    assert disk_use(cache.path) <= cache.max_bytes


def test_a_damaged_count_evicts_nothing(tmp_path, origin):
    storage = Storage(cache := al.Cache(tmp_path / "cache", 1 << 40))
    for tag in "ab":
        size_of(storage.decoded_entry(origin, tag, lambda output: output.write(CONTENT)))
        Path(cache._folder(), "ledger").write_bytes(b"\xff" * 16)
    assert len(cached(cache)) == 2


async def test_a_deleted_folder_is_made_again_under_the_pins_that_were_held(
    cache, origin, usual_umask
):
    flood = """
storage = Storage(Cache(sys.argv[2], 4 * MIB))
(origin,) = asyncio.run(storage.find(sys.argv[1]))
for tag in "abcdefgh":
    size_of(storage.decoded_entry(origin, tag, lambda output: output.write(bytes(900_000))))
"""
    held = entry_in(cache, origin)
    async with held.hold():
        shutil.rmtree(cache.path)
        async with entry_in(cache, origin, "new").hold():
            assert held.view().tobytes() == CONTENT
        with python(flood, origin.name, cache.path) as other:
            assert other.wait(60) == 0
        assert held.exists()
    assert mode_of(cache.path) == 0o700


def test_a_folder_that_is_deleted_in_mid_entry_is_made_again(cache, origin):
    def produce(output):
        attempts.append(output.write(CONTENT))
        if len(attempts) == 1:
            shutil.rmtree(cache.path)
        output.write(bytes(2 * MIB))

    attempts = []
    assert size_of(Storage(cache).decoded_entry(origin, "tag", produce)) == len(CONTENT) + 2 * MIB
    assert len(attempts) == 2


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_new_cache_is_closed_by_its_own_folder_alone(tmp_path, origin, usual_umask):
    size_of(entry_in(cache := al.Cache(tmp_path / "new" / "cache", MIB), origin))
    assert [mode_of(path) for path in (cache.path, cache._folder())] == [0o700, 0o755]
    assert mode_of(*cached(cache)) == 0o644
    os.chmod(cache.path, 0o750)
    size_of(entry_in(cache, origin, "later"))
    assert mode_of(cache.path) == 0o750


@pytest.mark.parametrize(
    ("given", "inner", "ledger"),
    [
        (0o700, 0o755, 0o644),
        (0o755, 0o700, 0o644),
        (0o775, 0o700, 0o644),  # What mkdir gives under the umask 002.
        (0o2755, 0o2700, 0o644),
        (0o1777, 0o700, 0o644),
        (0o2775, 0o2770, 0o664),
        (0o777, 0o777, 0o666),
    ],
)
def test_a_folder_that_was_there_lets_in_only_those_it_was_shared_with(
    cache, origin, usual_umask, given, inner, ledger
):
    os.mkdir(cache.path)
    os.chmod(cache.path, given)
    size_of(entry_in(cache, origin))
    paths = cache.path, cache._folder(), f"{cache._folder()}/ledger"
    assert [mode_of(path) for path in paths] == [given, inner, ledger]


def test_a_temporary_cache_is_closed_too_after_it_was_deleted(origin, scratch, usual_umask):
    entry = entry_in(None, origin)
    for _ in range(2):
        size_of(entry)
        (folder,) = scratch.iterdir()
        assert mode_of(folder) == 0o700
        shutil.rmtree(folder)


@pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="It acts as a second user.")
def test_chmod_lets_another_user_read_and_then_write(usual_umask):
    reader = """
import os
storage = Storage(Cache(sys.argv[2], 4 * MIB))
(origin,) = asyncio.run(storage.find(sys.argv[1]))
os.setgid(65534), os.setuid(65534)
async def size_in_a_hold(tag):
    entry = storage.decoded_entry(origin, tag, lambda output: output.write(b"theirs"))
    async with entry.hold():
        return size_of(entry)
for _ in sys.stdin:
    for tag in ("tag", "missing"):
        try:
            print(asyncio.run(size_in_a_hold(tag)), end=" ")
        except OSError as error:
            print("refused" if "chmod" in str(error) else error, end=" ")
    print(flush=True)
"""

    def what_they_get():
        print(file=other.stdin, flush=True)
        return other.stdout.readline().split()

    with tempfile.TemporaryDirectory() as folder:  # They cannot enter pytest's own.
        os.chmod(folder, 0o755)
        put(folder, "origin", 100)
        cache = al.Cache(f"{folder}/cache", 4 * MIB)
        origin = LocalFile.at(f"{folder}/origin")
        size_of(entry_in(cache, origin))
        with python(reader, origin.name, cache.path) as other:
            assert what_they_get() == ["refused", "refused"]
            os.chmod(cache.path, 0o755)
            assert what_they_get() == [str(len(CONTENT)), "refused"]
            subprocess.run(["chmod", "-R", "a+rwX", cache.path], check=True)
            assert what_they_get() == [str(len(CONTENT)), "6"]


@pytest.mark.parametrize(
    ("others", "share"), [([], 90), ([90], 45), ([0, 10], 80), ([10, 70], 40), ([50, 50], 30)]
)
def test_a_share_is_an_equal_part_and_what_smaller_caches_leave(others, share):
    assert api.fair_share(90, others) == share


@pytest.fixture
def small_disk(scratch, monkeypatch):
    """Report a disk of 16 MiB that holds only the temporary caches, and return its use."""

    def used():
        return sum(map(api._bytes_on_disk, scratch.glob("*/*")))

    usage = shutil.disk_usage(scratch)._replace(total=16 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=16 * MIB - used()))
    return used


def test_the_temporary_caches_of_a_mix_share_half_of_the_disk(small_disk):
    def source():
        return indexed(range(2048)).map(lambda n: np.full(512, n / 2)).cache()

    data = al.mix({name: source() for name in "abc"}, dict.fromkeys("abc", 1))
    with local(data, 64, False) as loader:
        peak = max(small_disk() for _ in zip(range(100), loader, strict=False))
    assert 5 * MIB < peak < 10 * MIB


def test_a_late_temporary_cache_gets_room_beside_another_processs(origin, scratch, small_disk):
    hog = """
storage = Storage()
(origin,) = asyncio.run(storage.find(sys.argv[1]))
for tag in "abcdefgh":
    size_of(storage.decoded_entry(origin, tag, lambda output: output.write(bytes(MIB))))
print(flush=True)
sys.stdin.read()
"""
    with python(hog, origin.name) as other:
        other.stdout.readline()
        storage, theirs = Storage(), small_disk()
        for tag in range(60):
            size_of(storage.decoded_entry(origin, str(tag), lambda output: output.write(CONTENT)))
        assert 3 * MIB < small_disk() - theirs <= 4 * MIB
