"""Each pass is the next epoch, and the workers stay up between them."""

import pytest

import aioloader as al
from tests.promises.datasets import Logged, with_pid
from tests.promises.kit import batches, epoch, flat, local, plain, saved
from tests.support import leaks


@pytest.fixture(scope="module")
def epochs():
    with local(range(20), 4, True) as loader:
        return [batches(loader) for _ in range(4)]


@pytest.fixture
def loader():
    with local(range(20), 4, True) as loader:
        yield loader


def state_after(steps, number):
    with local(range(20), 4, True) as loader:
        loader.set_epoch(number)
        return [saved(loader) for _ in loader][steps - 1]


def test_each_pass_has_a_new_order(epochs):
    assert len({str(one) for one in epochs}) == 4


def test_an_abandoned_pass_counts_as_an_epoch(loader, epochs):
    next(iter(loader))
    assert batches(loader) == epochs[1]


def test_a_closed_loader_goes_on_with_the_next_epoch(loader, epochs):
    batches(loader)
    loader.close()
    assert batches(loader) == epochs[1]


def test_iter_alone_starts_nothing():
    data, before = Logged(20), leaks.holdings()
    with local(data, 4, True, num_workers=2) as loader:
        probes = iter(loader), aiter(loader)
        assert (leaks.holdings() - before, data.reads) == (set(), [])
        assert loader.state_dict()["epoch"] == 0
        del probes


def test_the_epoch_is_read_at_the_first_next(loader, epochs):
    iter(loader)
    steps = iter(loader)
    loader.set_epoch(2)
    assert [batches(steps), batches(loader)] == epochs[2:]


def test_set_epoch_repeats_an_epoch(loader, epochs):
    batches(loader)
    loader.set_epoch(0)
    assert batches(loader) == epochs[0]


def test_set_epoch_keeps_a_position_loaded_in_that_epoch(loader, epochs):
    loader.load_state_dict(state_after(2, 1))
    loader.set_epoch(1)
    assert [batches(loader), batches(loader)] == [epochs[1][2:], epochs[2]]


def test_set_epoch_drops_a_position_loaded_in_another(loader, epochs):
    loader.load_state_dict(state_after(2, 1))
    loader.set_epoch(3)
    assert batches(loader) == epochs[3]


def test_a_state_saved_after_the_last_batch_goes_on_with_the_next_epoch(loader, epochs):
    loader.load_state_dict(state_after(5, 1))
    assert [batches(loader), batches(loader)] == epochs[2:]


def test_a_loop_over_epochs_repeats_none_after_such_a_state(loader, epochs):
    state, seen = state_after(5, 1), []
    loader.load_state_dict(state)
    for number in range(state["epoch"], 4):
        loader.set_epoch(number)
        seen += batches(loader)
    assert seen == epochs[2] + epochs[3]


def test_a_state_saved_after_set_epoch_starts_that_epoch(loader, epochs):
    batches(loader)
    loader.set_epoch(3)
    assert epoch(range(20), 4, True, state=saved(loader)) == epochs[3]


def test_persistent_workers_see_the_dataset_of_the_first_batch_until_closed():
    values = [1, 2, 3]
    data = al.ConcatDataset([values]).map(with_pid)
    with local(data, 3, num_workers=1, persistent_workers=True) as loader:
        first = batches(loader)
        values[:] = [4, 5, 6, 7]
        assert (batches(loader), len(loader)) == (first, 1)
        loader.close()
        assert len(loader) == 2
        assert [value for value, _ in flat(batches(loader))] == values


def test_set_epoch_reaches_the_dataset_in_the_workers():
    class Curriculum:
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2 + (self.epoch or 0)

        def __getitem__(self, index):
            return self.epoch

    with local(Curriculum(), num_workers=2) as loader:
        assert [flat(batches(loader)), flat(batches(loader))] == [[0] * 2, [1] * 3]
        loader.set_epoch(3)
        steps = iter(loader)
        assert [plain(next(steps)) for _ in range(3)] == [[3]] * 3
        state = saved(loader)
    assert epoch(Curriculum(), state=state) == [[3]] * 2
