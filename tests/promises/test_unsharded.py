"""In a job of several ranks, a loader has been told its share or delivers nothing."""

import json

import pytest

import aioloader as al
from aioloader._cli import main
from tests.promises.kit import epoch, flat, local

LAUNCHES = {
    "torchrun": {"WORLD_SIZE": "2", "RANK": "0"},
    "Lightning's launcher": {"WORLD_SIZE": "2", "LOCAL_RANK": "1"},
    "srun": {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"},
    "srun in a container": {"SLURM_PROCID": "1"},
    "Open MPI": {"OMPI_COMM_WORLD_SIZE": "2"},
    "MPICH": {"PMI_SIZE": "2"},
    "MVAPICH": {"MV2_COMM_WORLD_SIZE": "2"},
    "PMIx": {"PMIX_RANK": "3"},
}
LONE_PROCESSES = {
    "torchrun": {"WORLD_SIZE": "1", "RANK": "0"},
    "a batch script": {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
    "a step of one task": {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
    "what Lightning's launcher leaves": {"WORLD_SIZE": "2", "LOCAL_RANK": "0"},
    "an empty variable": {"WORLD_SIZE": ""},
}


def documents():
    return al.Subset([[1, 2, 3]] * 4, range(4))


@pytest.fixture
def two_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_first_batch_is_refused_under_each_launcher(launch, monkeypatch):
    loader = local(range(4))
    for name, value in LAUNCHES[launch].items():
        monkeypatch.setenv(name, value)
    batches = iter(loader)
    with pytest.raises(ValueError, match=rf"{next(iter(LAUNCHES[launch]))} is \d.*world_size=1"):
        next(batches)


@pytest.mark.parametrize("launch", LONE_PROCESSES)
def test_a_lone_process_is_one_rank(launch, monkeypatch):
    for name, value in LONE_PROCESSES[launch].items():
        monkeypatch.setenv(name, value)
    assert epoch(range(4), 4) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("data", "options", "missing"),
    [
        (range(4), {"rank": 0}, "world_size"),
        (range(4), {"world_size": 2}, "rank"),
        (range(4), {"sampler": al.SequentialSampler(range(4))}, "rank or world_size"),
        (documents(), {"batch_sampler": al.BucketSampler([3] * 4, 6)}, "rank or world_size"),
        (iter(range(4)), {}, "rank or world_size"),
        (documents().pack(4), {}, "rank or world_size"),
        (al.mix({"a": range(4)}, {"a": 1}), {}, "rank or world_size"),
    ],
)
def test_every_kind_of_data_needs_its_whole_share(data, options, missing, two_ranks):
    with pytest.raises(ValueError, match=f"given no {missing}, so"):
        next(iter(local(data, **options)))


async def test_async_for_is_refused_too(two_ranks):
    with pytest.raises(ValueError, match="several ranks"):
        await anext(aiter(local(range(4))))


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"world_size": 1}, [0, 1, 2, 3]),
        ({"rank": 1, "world_size": 2}, [1, 3]),
        ({"sampler": [3, 1]}, [3, 1]),
        ({"batch_sampler": [[2], [0]]}, [2, 0]),
    ],
)
def test_a_loader_with_a_share_or_a_users_sampler_delivers(options, samples, two_ranks):
    assert flat(epoch(range(4), **options)) == samples


def test_the_packages_own_loaders_are_not_refused(two_ranks, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"id": number}) + "\n" for number in range(3)))
    assert [row["id"] for row in al.read_jsonl(path, stream=True)] == [0, 1, 2]
    assert local(documents().pack(4)).count_steps() == 3
    assert main(["bench", str(path), "--seconds", "0.01", "--workers", "0"]) == 0
