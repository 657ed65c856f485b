"""Tar members are grouped as WebDataset groups them."""

import io
import random
import tarfile

import pytest

import aioloader as al
from aioloader import DataError
from tests.formats.shards import read_all, special, tar_of, write

tariterators = pytest.importorskip("webdataset.tariterators")

FOLDERS = ["", "", "./", "/", "a/", "a.b/", "a.b/c/", "__meta__/", "a/__b__/", "é" * 60 + "/"]
STEMS = ["0", "0", "0", "1", "", "__x", "x y"]
ENDINGS = ["", ".", ".jpg", ".PNG", ".seg.png", "..a", ".y__", ".cls"]


def random_members(rng):
    names = {}
    for _ in range(10):
        key = rng.choice(FOLDERS) + rng.choice(STEMS)
        names |= dict.fromkeys(key + ending for ending in rng.sample(ENDINGS, 3))
    for name in names:
        if rng.random() < 0.1:
            yield special(name, rng.choice([tarfile.FIFOTYPE, tarfile.DIRTYPE]))
        elif name:
            yield name, rng.randbytes(rng.choice([0, 5, 512]))


def has_halves(samples):
    """Tell whether WebDataset split a sample whose members lie apart, which we refuse."""
    first = {}
    return any(
        first.setdefault(one["__key__"], one).keys() & one.keys() == {"__key__"} for one in samples
    )


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
async def test_random_names_make_the_same_samples(tmp_path, format):
    compared = 0
    for seed in range(300):
        data = tar_of(random_members(random.Random(seed)), format)
        members = tariterators.tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])
        expected = list(tariterators.group_by_keys(members))
        for sample in expected:
            del sample["__url__"]
        path = write(tmp_path / "a.tar", data)
        if not has_halves(expected):
            assert await read_all(al.read_tar, path) == expected, seed
            compared += 1
        else:
            with pytest.raises(DataError, match="must be neighbours"):
                await read_all(al.read_tar, path)
    assert compared > 100
