import os
import pickle

import pytest

from aioloader._base.errors import DataError, StorageFailure
from aioloader._formats.finding import DataFolders
from aioloader._storage.cache.api import Cache
from aioloader._storage.patterns import expand_braces, glob_matches, is_literal
from aioloader._storage.storage import Storage, publish
from tests.storage.helpers import put
from tests.storage.rules import Taking


async def names(files):
    return [os.path.basename(file.name) for file in await Storage().find(files)]


async def test_globs_are_sorted_and_lists_and_ranges_keep_their_order(tmp_path):
    for name in ("s10", "s08", "s09"):
        put(tmp_path, name, 1)
    (tmp_path / "sub").mkdir()
    assert await names(tmp_path / "s*") == ["s08", "s09", "s10"]
    assert await names(f"{tmp_path}/s{{10..08}}") == ["s10", "s09", "s08"]
    assert await names([tmp_path / "s10", (tmp_path / "s08").as_uri()]) == ["s10", "s08"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{8..10}", "8 9 10"),
        ("{0..1}{a,b}", "0a 0b 1a 1b"),
        ("x{098..100}", "x098 x099 x100"),
        ("{name}", "{name}"),
        ("{a,b{1..2}}", "a b1 b2"),
        ("{0..4..2}", "0 2 4"),
        ("a{1,2", "a{1,2"),
        (r"a\{1,2}", r"a\1 a\2"),
    ],
)
def test_braces_expand_as_in_a_shell(text, expected):
    assert expand_braces(text) == expected.split()


@pytest.mark.parametrize(
    "pattern",
    [
        "*",
        "*/*.tar",
        "**/*.tar",
        "[ab].?ar",
        "[!a]*",
        "d/**",
        "d**/*",
        "**.tar",
        "**/.*/*",
        "[]a]*",
    ],
)
async def test_a_glob_matches_keys_as_it_matches_paths(tmp_path, pattern):
    keys = [".hidden.tar", "a.tar", "atar", "b.tar", "d/.e/g.tar", "d/.h", "d/c.tar", "d/e/f.tar"]
    for key in keys:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        put(tmp_path, key, 1)
    on_disk = [os.path.relpath(f.name, tmp_path) for f in await Storage().find(tmp_path / pattern)]
    assert [key for key in keys if glob_matches(pattern, key)] == on_disk


@pytest.mark.parametrize("rest", ["*.tar", "[ab].tar", "{a,b}.tar"])
async def test_a_folder_that_exists_may_have_brackets_and_braces_in_its_name(tmp_path, rest):
    folder = tmp_path / "set[v1]{1,2}"
    folder.mkdir()
    put(folder, "a.tar", 1), put(folder, "b.tar", 1)
    assert await names(folder / rest) == ["a.tar", "b.tar"]


async def test_control_characters_in_a_name_are_escaped(tmp_path):
    (tmp_path / "a\x1b[2J").mkdir()
    with pytest.raises(IsADirectoryError, match=r"a\\x1b\[2J is a folder"):
        await Storage().find(tmp_path / "a\x1b[2J")


async def test_a_folder_stands_for_its_data_files(tmp_path):
    data, others = ["_id=1/b", "a", "deep/er/c"], ["_SUCCESS", "_temporary/d", "notes.md"]
    for key in [*data, *others, ".crc", ".git/e"]:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        put(tmp_path, key, 1)
    (tmp_path / "deep/circle").symlink_to(tmp_path)
    found = await Storage().find(tmp_path, in_folder=DataFolders("", checks=False))
    assert [os.path.relpath(file.name, tmp_path) for file in found] == data
    assert list(await Storage().list_folder(tmp_path)) == sorted(data + others)
    with pytest.raises(FileNotFoundError, match="holds no data file"):
        await Storage().find(tmp_path, in_folder=Taking(lambda _: False))


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_known_file_costs_no_request_and_notices_a_change(server, is_remote):
    data, _ = put(server.root, "a", 100), put(server.root, "list", 1)
    root = server.url() if is_remote else f"{server.root}/"
    storage = Storage()
    origin, file = await storage.find([root + "list", root + "a"])
    server.requests.clear()
    assert storage.known(origin, "a", 100, file.version) == file
    assert not server.requests
    os.utime(server.root / "a", (1, 1))
    assert await storage.known(origin, "a", 100, None).aread(0, 100) == data
    for size, version in ((100, file.version), (99, None)):
        with pytest.raises(DataError, match="/a has changed"):
            await storage.known(origin, "a", size, version).aread(0, 5)


async def test_an_existing_path_with_glob_characters_is_that_file(tmp_path):
    for name in ("a[1]{1..2}", "a11", "a12"):
        put(tmp_path, name, 1)
    assert await names(tmp_path / "a[1]{1..2}") == ["a[1]{1..2}"]
    assert is_literal(tmp_path / "a[1]{1..2}")
    assert is_literal("https://example.invalid/a?signature=*")
    assert not any(map(is_literal, [tmp_path / "a*", "s3://b/{0..1}", [tmp_path / "a11"]]))


async def test_relative_paths_mean_the_folder_at_construction(tmp_path, monkeypatch):
    home = tmp_path / "[home]"
    home.mkdir()
    data = put(home, "a", 5)
    monkeypatch.chdir(home)
    storage = pickle.loads(pickle.dumps(Storage()))
    monkeypatch.chdir(tmp_path)
    assert [file.read(0, 5) for file in await storage.find(["a", "*"])] == [data, data]


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("absent", FileNotFoundError, "No such file"),
        ("folder", IsADirectoryError, "is a folder"),
        ("*.tar", FileNotFoundError, "No file matches"),
        ("pipe", DataError, "is a pipe"),
    ],
)
async def test_each_bad_path_has_its_own_message(tmp_path, name, kind, words):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(kind, match=words) as caught:
        await Storage().find(tmp_path / name)
    assert str(tmp_path / name) in str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        ([], ValueError, "empty"),
        (3, TypeError, "not int"),
        ("a{0..99999999999}", ValueError, "more than"),
        ("ftp://127.0.0.1/a", ValueError, "not a known kind"),
        ("http://127.0.0.1/*.tar", ValueError, "cannot list"),
        ("http://127.0.0.1/shards/", IsADirectoryError, "is a folder"),
        ("http://127.0.0.1:pass/word@127.0.0.1/a", ValueError, "^A URL has a bad port"),
        ("s3:///key", ValueError, "no host or bucket"),
    ],
)
async def test_bad_arguments_are_refused_before_any_request(files, kind, words):
    with pytest.raises(kind, match=words):
        await Storage().find(files)


@pytest.mark.parametrize("size", [0, -1, 1.5, "1GB", None, True, float("inf")])
def test_a_cache_needs_a_positive_size(tmp_path, size):
    with pytest.raises((TypeError, ValueError), match="max_bytes"):
        Cache(tmp_path, size)


async def test_local_files_never_make_a_cache(tmp_path, scratch):
    put(tmp_path, "a", 5)
    for storage in (Storage(), Storage(Cache(scratch / "cache", 1e9))):
        (file,) = await pickle.loads(pickle.dumps(storage)).find(tmp_path / "a")
        file.read(0, 5)
        assert not os.listdir(scratch)


async def test_a_published_file_is_a_sibling_and_leaves_no_partial_file(tmp_path):
    put(tmp_path, "a", 5)
    (file,) = await Storage().find(tmp_path / "a")
    with pytest.raises(FileNotFoundError, match=r"a\.index") as caught:
        await file.sibling("a.index")
    assert isinstance(caught.value, StorageFailure)
    await publish(file, "a.index", b"old")
    await publish(file, "a.index", b"new")
    assert await (await file.sibling("a.index")).aread(0, 3) == b"new"
    assert sorted(os.listdir(tmp_path)) == ["a", "a.index"]


@pytest.mark.parametrize("pattern", ["*/", "**/", "d/*/"])
async def test_a_glob_that_ends_with_a_slash_matches_no_file(tmp_path, pattern):
    (tmp_path / "d" / "e").mkdir(parents=True)
    for name in ("a", "d/b", "d/e/c"):
        put(tmp_path, name, 1)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        await Storage().find(f"{tmp_path}/{pattern}")
