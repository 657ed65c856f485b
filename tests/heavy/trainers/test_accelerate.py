import itertools

import accelerate
import pytest

import aioloader as al
from aioloader.accelerate import eval_loader, train_loader
from tests.heavy.numbered import documents, mixed, rows

BUCKETS = {"batch_sampler": al.BucketSampler("id", 8), "collate_fn": al.PadCollate()}


@pytest.mark.parametrize(
    ("data", "options"), [(mixed, {"batch_size": 4, "shuffle": True}), (documents, BUCKETS)]
)
def test_save_state_resumes_data_with_no_length(data, options, tmp_path):
    def take(loader, steps):
        return [batch["id"].tolist() for batch in itertools.islice(loader, steps)]

    first, second = (accelerate.Accelerator(cpu=True) for _ in range(2))
    with train_loader(first, data(), num_workers=0, **options) as loader:
        batches = iter(loader)
        take(batches, 2)
        first.save_state(tmp_path)
        expected = take(batches, 3)
        batches.close()
    with train_loader(second, data(), num_workers=0, **options) as loader:
        second.load_state(tmp_path)
        assert take(loader, 3) == expected
    assert len(expected) == 3


@pytest.mark.parametrize("options", [{"shuffle": True}, BUCKETS, {"on_error": "skip"}])
def test_evaluation_refuses_what_would_change_its_samples(options):
    with pytest.raises(ValueError, match="eval_loader"):
        eval_loader(accelerate.Accelerator(cpu=True), rows(), **options)
