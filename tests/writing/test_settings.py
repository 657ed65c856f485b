"""Which values of a job's functions make it another job, and which may differ in a rerun."""

import contextlib
import time
from argparse import Namespace
from functools import partial

import pytest

import aioloader as al

ROWS = [{"n": n} for n in range(130)]
PROMPT = "a"


def run(step, folder, **options):
    return al.write(al.dataset(ROWS).map(step), folder, format="jsonl", num_workers=0, **options)


def labelled(sample, model="a"):
    return sample | {"label": model}


def closure(scale):
    async def scaled(sample):
        return {"n": [sample["n"] * scale for _ in range(2)]}

    return scaled


async def posted(sample, model):
    async with contextlib.nullcontext({"model": model}) as reply:
        return reply


def with_global(text):
    globals()["PROMPT"] = text
    return lambda sample: {"prompt": PROMPT.format(sample)}


def with_arguments(args):
    return lambda sample: labelled(sample, args.model)


class Labeller:
    def __init__(self, model):
        self.model, self.calls = model, 0

    def __call__(self, sample):
        self.calls += 1
        return sample | {"label": self.model, "call": self.calls}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda n: [labelled, partial(labelled, model="b")][n], "model in labelled"),
        (lambda n: partial(labelled, model=(0.5, n)), "model in labelled"),
        (lambda n: partial(posted, model="ab"[n]), "model in posted"),
        (lambda n: closure(2 + n), "scale in scaled"),
        (lambda n: with_global("ab"[n]), "PROMPT in <lambda>"),
        (lambda n: with_arguments(Namespace(model="ab"[n])), "args.model in <lambda>"),
        (lambda n: Labeller("ab"[n]), "self.model in Labeller"),
        (lambda n: Labeller("ab"[n]).__call__, "self.model in __call__"),
    ],
)
def test_another_setting_is_another_job_whether_it_is_finished_or_not(make, name, tmp_path):
    for rank in range(2):
        assert run(make(0), tmp_path, rank=rank, world_size=2).finished == (rank == 1)
        with pytest.raises(ValueError, match=f"another job: the value of {name} has changed"):
            run(make(1), tmp_path)


@pytest.mark.parametrize("step", ["map_many", "flat_map", "fn"])
def test_the_settings_of_other_steps_count(step, tmp_path):
    def write(model):
        def label(given, model):
            return [{"label": model} for _ in given]

        data, options = al.dataset(ROWS), {"format": "jsonl", "num_workers": 0}
        if step == "fn":
            return al.write(data, tmp_path, fn=partial(label, model=model), **options)
        return al.write(getattr(data, step)(partial(label, model=model)), tmp_path, **options)

    write("a")
    with pytest.raises(ValueError, match="the value of model in label has changed"):
        write("b")


def test_a_rerun_goes_on_with_another_flag_counter_device_and_log(tmp_path):
    def job(stop_at, where, calls, delay):
        session, trace = object(), str(tmp_path / f"calls-{calls}")

        def step(sample, api_key):
            nonlocal calls
            calls += 1
            if sample["n"] == stop_at:
                raise RuntimeError(f"stopped at {stop_at}")
            time.sleep(delay)
            with open(trace, "a") as file:
                file.write(".")
            return sample | {"uses": len([session, where, api_key, calls])}

        return run(partial(step, api_key=f"key {calls}"), tmp_path / "out", batch_size=16)

    for stop_at, where in [(70, "cuda:0"), (129, "cuda:1")]:
        with pytest.raises(RuntimeError, match="stopped"):
            job(stop_at, where, stop_at, 1e-6)
    assert job(-1, "cpu", 5, 0).written == 2
    assert job(-1, "cuda:2", 6, 1).written == 0


def test_a_value_that_is_only_tested_may_change_until_the_job_is_finished(tmp_path):
    def step(sample, limit):
        if sample["n"] > limit:
            return {"n": 1 / 0}
        return sample

    with pytest.raises(ZeroDivisionError):
        run(partial(step, limit=128), tmp_path)
    assert run(partial(step, limit=200), tmp_path).written == 2
    with pytest.raises(ValueError, match="the value of limit in step has changed"):
        run(partial(step, limit=128), tmp_path)


def test_the_settings_of_a_dataset_class_count(tmp_path):
    class Multiples:
        def __init__(self, factor):
            self.factor = factor

        def __len__(self):
            return 3

        def __getitem__(self, row):
            return {"n": row * self.factor}

    assert [al.write(Multiples(2), tmp_path, num_workers=0).written for _ in range(2)] == [3, 0]
    with pytest.raises(ValueError, match=r"the value of self\.factor in __getitem__ has changed"):
        al.write(Multiples(3), tmp_path, num_workers=0)
