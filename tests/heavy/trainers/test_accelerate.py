import itertools

import accelerate
import pytest

import aioloader as al
from aioloader.accelerate import eval_loader, train_loader
from tests.heavy.numbered import ROWS, Stream, documents, mixed, rows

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


@pytest.mark.parametrize("data", [rows, Stream])
@pytest.mark.parametrize("new_loader", [train_loader, eval_loader])
def test_arguments_are_read_back_and_prepare_leaves_the_loader_alone(new_loader, data):
    accelerator = accelerate.Accelerator(cpu=True)
    with new_loader(accelerator, data(), 4, num_workers=0, collate_fn=len) as loader:
        assert (loader.num_workers, loader.drop_last, loader.collate_fn) == (0, False, len)
        assert accelerator.prepare(loader) is loader
        assert sum(loader) == ROWS


@pytest.mark.parametrize("options", [{"shuffle": True}, BUCKETS, {"on_error": "skip"}])
def test_evaluation_refuses_what_would_change_its_samples(options):
    with pytest.raises(ValueError, match="eval_loader"):
        eval_loader(accelerate.Accelerator(cpu=True), rows(), **options)
