"""``batch_map``, ``pad_last`` and ``to_device`` with a function. torch's devices are in heavy/."""

import threading

import numpy as np
import pytest

import aioloader as al
from tests.promises.kit import batches, epoch, local, saved, told

DATA = al.ArrayDataset(np.arange(20))


def with_noise(batch, rng):
    return batch[0] * 1000 + rng.integers(1000)


def noise(lists):
    return [batch[0] % 1000 for batch in lists]


def test_batch_map_draws_the_same_at_any_worker_count_and_after_a_resume():
    whole = epoch(DATA, 2, True, batch_map=with_noise)
    assert whole == epoch(DATA, 2, True, batch_map=with_noise, num_workers=2)
    assert len(set(noise(whole))) > 5
    with local(DATA, 2, True, batch_map=with_noise) as loader:
        next(iter(loader))
        state = saved(loader)
        assert noise(batches(loader)) != noise(whole)
    assert epoch(DATA, 2, True, batch_map=with_noise, state=state) == whole[1:]


def test_batch_map_draws_differ_by_rank_and_seed():
    options = [{"rank": 0}, {"rank": 1}, {"rank": 0, "seed": 1}]
    draws = [noise(epoch(DATA, 2, batch_map=with_noise, world_size=2, **one)) for one in options]
    assert len(set(map(tuple, draws))) == 3


def test_an_error_in_batch_map_names_the_batch():
    with pytest.raises(ZeroDivisionError) as raised:
        epoch(DATA, 2, batch_map=lambda batch, rng: 1 // 0)
    assert "batch_map, on the batch that starts with sample 0" in told(raised.value)


@pytest.mark.parametrize("data", [range(5), iter(range(5))], ids=["indexed", "stream"])
def test_pad_last_fills_the_last_batch(data):
    with local(data, 4, pad_last=True, padded_sample=-1) as loader:
        assert batches(loader) == [[0, 1, 2, 3], [4, -1, -1, -1]]
        assert loader.stats().padded == 3


def test_pad_last_keeps_one_shape_over_ranks_and_skips():
    data = al.Subset(range(7), range(7)).map(lambda x: x + 0 // (x - 1))
    options = {"pad_last": True, "padded_sample": -1, "on_error": "skip", "world_size": 2}
    assert epoch(data, 3, rank=0, **options) == [[0, 2, 4], [6, -1, -1]]
    assert epoch(data, 3, rank=1, **options) == [[3, 5, -1], [-1, -1, -1]]


@pytest.mark.parametrize(
    "options",
    [
        {"pad_last": True},
        {"pad_last": True, "padded_sample": 0, "batch_sampler": [[0]]},
        {"shuffle_window": 0},
        {"to_device": 1.5},
        {"batch_map": "mixup"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        al.DataLoader(DATA, **options)


def test_to_device_runs_ahead_and_the_state_counts_only_what_was_delivered():
    moved = threading.Semaphore(0)

    def move(batch):
        moved.release()
        return batch[0].tolist()

    with local(DATA, 2, to_device=move) as loader:
        running = iter(loader)
        assert next(running) == [0, 1]
        assert moved.acquire(timeout=30)
        assert moved.acquire(timeout=30)
        assert loader.state_dict()["position"] == 2
