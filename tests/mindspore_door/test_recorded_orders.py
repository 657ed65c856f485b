"""Every call of a grid gives the rows, or the error, that MindSpore 2.10.0 gave."""

import builtins
import contextlib
import json

import pytest

import aioloader.mindspore as ds
from aioloader.mindspore._files import Files
from tests.mindspore_door.sets import epochs, ids
from tests.support.mindrecord import FULL, expected, needs_full

GROUPS = ["sequential", "shard", "padded", "sampler", "chain", "pk", "files", "seeded", "error"]


def revive(value):
    if isinstance(value, dict) and "Shuffle" in value:
        return ds.Shuffle[value["Shuffle"]]
    if isinstance(value, dict) and "class" in value:
        sampler = getattr(ds, value["class"])(**{k: revive(v) for k, v in value["args"].items()})
        if "child" in value:
            sampler.add_child(revive(value["child"]))
        return sampler
    return value


def check(case):
    def stage(name):
        if case.get("stage") == name:
            return pytest.raises(getattr(builtins, case["error"]))
        return contextlib.nullcontext()

    if "seed" in case:
        ds.config.set_seed(case["seed"])
    with stage("sampler") as failed:
        args = {name: revive(value) for name, value in case["args"].items()}
    if failed:
        return
    with stage("construct") as failed:
        dataset = ds.MindDataset(case.get("files", expected(case["set"])["open"]), **args)
    if failed:
        return
    with stage("iterate") as failed:
        drawn = epochs(dataset, case.get("epochs", 1))
    if failed:
        return
    if "epoch_ids" in case or "ids" in case:
        assert drawn == case.get("epoch_ids", [case.get("ids")])
    if "labels" in case:
        column = args["sampler"].class_column
        assert ids(dataset, column) == case["labels"]
    assert len(dataset) == (len(drawn[0]) if "size_is_wrong" in case else case["size"])


@needs_full
@pytest.mark.parametrize("group", GROUPS)
def test_every_recorded_case_matches(group, monkeypatch):
    cases = json.loads((FULL / "orders.json").read_bytes())["cases"]
    assert {case["group"] for case in cases} == set(GROUPS)
    read, opened = Files._read, {}

    def read_once(files):  # Opening is most of the cost of so short an epoch.
        key = repr((files.paths, files._columns))
        return opened.get(key) or opened.setdefault(key, read(files))

    monkeypatch.setattr(Files, "_read", read_once)
    for case in cases:
        if case["group"] == group and "quirk" not in case:
            monkeypatch.chdir(expected(case["set"])["dir"])
            monkeypatch.setenv("MS_DEV_MINDRECORD_SHARD_BY_BLOCK", str(case["by_block"]))
            try:
                check(case)
            except BaseException as error:
                error.add_note(f"The case: {case}")
                raise
