"""States that a release saved on real data give the batches that they gave in that release."""

import json
import re
from pathlib import Path

import pytest

from tests.order import stored_jobs

GOLDEN = Path(__file__).parent.parent / "golden"
STORED = {
    version: json.loads((GOLDEN / f"jobs-v{version}.json").read_text()) for version in (2, 3, 4)
}
"""``jobs-v2.json`` has states of version 1 too, where the release that wrote it chose that."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stored_jobs.write_files(folder := tmp_path_factory.mktemp("shards"))
    return folder


@pytest.mark.parametrize("name", STORED[2])
@pytest.mark.parametrize("version", STORED)
def test_a_stored_state_gives_the_stored_batches_in_the_next_epoch_too(folder, version, name):
    state, ranks = STORED[version][name].values()
    rank = 1  # Its share is short in most of the jobs.
    assert stored_jobs.two_passes(name, folder, state, rank) == ranks[rank]


@pytest.mark.parametrize("name", STORED[4])
def test_a_state_is_written_as_it_is_stored(folder, name):
    def without_file_sizes(state):
        """Each release of pyarrow and zlib may write the test's files at another size."""
        return re.sub(r"(?<=[0-9a-f]{12}-)[0-9a-f]{12}=?-[0-9a-f]{12}-", "", json.dumps(state))

    written, stored = stored_jobs.state_after_a_step(name, folder), STORED[4][name]["state"]
    assert without_file_sizes(written) == without_file_sizes(stored)


@pytest.mark.parametrize(
    "name", ["parquet", "unshuffled", "unshuffled pack", "mix", "stream", "stream by files"]
)
def test_an_old_state_keeps_its_order_when_it_is_saved_again(folder, name):
    state, ranks = STORED[2][name].values()
    with stored_jobs.loader_of(name, folder, 0) as loader:
        loader.load_state_dict(state)
        assert stored_jobs.ids_of(next(iter(loader))) == ranks[0][0][0]
        again = json.loads(json.dumps(loader.state_dict()))
    assert again["version"] == 4
    rest, _ = stored_jobs.two_passes(name, folder, again, 2)
    assert rest[:6] == ranks[2][0][1:] or (again["done"] and rest == ranks[2][1])
