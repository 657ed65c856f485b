"""Every kind of order goes on from a stored state as it did in the release that saved the state.

``tests/golden/passes/`` has thousands of runs, which take minutes. By default each job is tested
with one run. Set ``AIOLOADER_TEST_ALL=1`` for all of them, after any change to orders or states.
"""

import gzip
import os
from pathlib import Path

import pytest

import aioloader as al
from tests.order import stored_passes

GOLDEN = Path(__file__).parent.parent / "golden" / "passes"
LATEST = "v3"


def streams_files(runs):
    states = [run["where"]["state"] for run in runs]
    return any(state and state["fingerprint"].startswith("files") for state in states)


def stored_runs(name, records):
    """Return a job's different runs by label. Only the latest version has a say on fresh starts."""
    runs = {}
    for version, jobs in records.items():
        for run in jobs.get(name, []):
            where = run["where"]
            if run in runs.values() or (where["state"] is None and version != LATEST):
                continue
            if where["state"] is None and streams_files(jobs[name]):
                continue  # Version 4 starts those in another order, which jobs-v4.json has.
            if version == "v1" and not run["passes"][0]:
                # That release gave an empty pass, and so lost an epoch, after an iterable's own
                # state from its very end. Later ones go on to the next epoch.
                continue
            rank = f"rank {where['rank']} of {where['world_size']}"
            runs[f"{name}: {version}, {run['moment']}, {rank}"] = run
    return runs


def cases():
    records = {
        path.name.removesuffix(".json.gz"): stored_passes.read_records(path)
        for path in sorted(GOLDEN.iterdir())
    }
    names = dict.fromkeys(name for jobs in records.values() for name in jobs)
    for number, name in enumerate(names):
        runs = list(stored_runs(name, records).items())
        if not os.environ.get("AIOLOADER_TEST_ALL"):
            # Neighbouring jobs are alike, so they take runs of different versions and moments.
            runs = [runs[7 * number % len(runs)]]
        for label, run in runs:
            yield pytest.param(name, run, id=label)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    stored_passes.write_files(folder)
    return folder


@pytest.mark.parametrize(("name", "run"), list(cases()))
def test_a_stored_run_gives_the_stored_batches_and_can_be_saved_again(folder, name, run):
    state, rank, world_size = run["where"].values()
    first, second = run["passes"]
    with stored_passes.loader_of(name, folder, rank, world_size) as loader:
        if state is not None:
            loader.load_state_dict(state)
        steps = [
            (batch, stored_passes.saved(loader)) for batch in stored_passes.one_pass(name, loader)
        ]
        assert [batch for batch, _ in steps] == first
        assert list(stored_passes.one_pass(name, loader)) == second

    if run["moment"] == "middle" and len(steps) > 1:
        # A job is resumed more than once, so the new state must carry the old order on.
        _, again = steps[0]
        resumed = stored_passes.two_passes(name, folder, again, rank, world_size)
        rest, expected = resumed[0] + resumed[1], first[1:] + second
        assert rest[: len(expected)] == expected


def old_state(name):
    """Return a state from before version 3, whose parts are plain JSON for a test to change."""
    runs = stored_passes.read_records(GOLDEN / "v2.json.gz")[name]
    return next(run["where"]["state"] for run in runs if run["moment"] == "middle")


def test_damage_to_a_source_of_a_mix_is_refused(folder):
    state = old_state("mix, on 1")
    state["source"]["sources"]["a"]["position"] = -1
    with pytest.raises(al.StateError, match="damaged"):
        stored_passes.two_passes("mix, on 1", folder, state)


def test_a_mix_resumes_after_a_trillion_rows_without_walking_them(folder):
    name = "mix of packs, on 1"
    state = {**old_state(name), "position": 10**13}
    state["source"]["counts"] = {"a": 7 * 10**12, "b": 3 * 10**12}
    state["source"]["sources"]["a"]["documents"]["epoch"] = 10**12
    with stored_passes.loader_of(name, folder) as loader:
        loader.load_state_dict(state)
        rows = " ".join(stored_passes.one_pass(name, loader)).split()
        assert loader.state_dict()["position"] == 10**13 + 14
    # Only the rows of "a" have two draws.
    assert sum(row.count(":") == 2 for row in rows) in (9, 10)


@pytest.mark.slow
def test_an_old_streams_shuffle_buffer_is_bounded_in_bytes_as_it_was(tmp_path):
    """These rows of 1 MiB start to leave the buffer at 16 MiB, and fill it at 128 MiB."""
    path, text = tmp_path / "large.jsonl.gz", gzip.compress(b"x" * (1 << 20))
    starts = [gzip.compress(b'{"row": %d, "text": "' % row) for row in range(300)]
    path.write_bytes(b"".join(start + text + gzip.compress(b'"}\n') for start in starts))
    state = {**old_state("jsonl stream shuffled, on 1"), "seed": 1, "position": 0}
    data = al.read_jsonl(path, stream=True).map(lambda sample: sample["row"])
    with al.DataLoader(data, 30, shuffle=True, seed=1, num_workers=0) as loader:
        loader.load_state_dict(state)
        assert [batch[0] for batch in loader] == [14, 48, 113, 111, 178, 249, 262, 158, 240, 258]
