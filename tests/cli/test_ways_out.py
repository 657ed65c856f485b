"""The library's advice reaches the command's user in flags. Rewording it fails a test here."""

import errno

import numpy as np
import pytest

from aioloader._cli import terminal
from aioloader._storage.cache.entries import disk_error
from tests.cli.sets import write_jsonl, write_mindrecord
from tests.support.server import Server

ADVICE = {
    "inspect secret": "no key was given. Put it in AIOLOADER_KEY.\n",
    "convert a.jsonl secret": "exists. Pass --overwrite to replace it.\n",
    "inspect {url}a.jsonl": "Run `aioloader index` on them once.\n",
    "bench {url}a.npy --cache cache --cache-size 1": ": --cache-size is 1, and",
    "convert {url}a.npy out --cache a.jsonl/cache": "Move it with --cache.\n",
    "inspect a.npy --columns x": "each sample is a row. Leave out --columns.\n",
    "convert wide.npy out": ". Split it, or leave a column out.\n",
    "convert pets out --classes dog": "which --classes lacks.",
}


@pytest.mark.parametrize(("arguments", "advice"), ADVICE.items())
def test_advice_is_given_in_the_terms_of_the_command(run, tmp_path, arguments, advice):
    write_mindrecord("secret", key=b"0123456789abcdef")
    write_jsonl("a.jsonl", [{"a": 1}])
    np.save("a.npy", np.arange(3))
    (tmp_path / "pets/cat").mkdir(parents=True)
    (tmp_path / "pets/cat/1.jpg").write_text("-")
    if "wide" in arguments:
        np.save("wide.npy", np.zeros((1, 4 << 20)))
    with Server(tmp_path) as server:
        assert advice in run(*arguments.format(url=server.url("")).split()).err


def test_a_full_cache_disk_names_both_flags():
    line = terminal.explain(disk_error(OSError(errno.ENOSPC, "No space"), "cache"))
    assert line.endswith("lower --cache-size, or move it with --cache.")


def test_every_rewriting_has_a_case_above():
    assert len(terminal._WAYS_OUT) == len(ADVICE)
