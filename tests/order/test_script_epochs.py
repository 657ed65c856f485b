"""An epoch that the script sets on its own dataset or sampler is the loader's too."""

import multiprocessing
import random

import pytest

import aioloader as al
from tests.promises.kit import batches, epoch, local, saved


class Curriculum:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def stage(self):
        return self.epoch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.stage()


class OtherName(Curriculum):
    epoch, level = None, 0

    def set_epoch(self, number):
        self.level = number

    def stage(self):
        return self.level


class Busy(OtherName):
    epoch, place = 0, 5

    def set_epoch(self, number):
        self.place = 0
        self.level = number
        self.rng = random.Random(number)


class Wrapper:
    def __init__(self):
        self.parts = [Curriculum()]

    def set_epoch(self, epoch):
        for part in self.parts:
            part.set_epoch(epoch)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.parts[0][index]


class Shared(Curriculum):
    def __init__(self):
        self._epoch, self.epoch = multiprocessing.RawValue("i"), None

    def set_epoch(self, epoch):
        self._epoch.value = epoch

    def stage(self):
        return self._epoch.value


class Stream:
    epoch = 0
    set_epoch = Curriculum.set_epoch

    def __iter__(self):
        yield self.epoch


LOADERS = {
    "dataset": (Curriculum, local),
    "in workers": (Curriculum, lambda data: local(data, num_workers=1)),
    "other name": (OtherName, local),
    "one attribute of several": (Busy, local),
    "passed on": (Wrapper, local),
    "shared value": (Shared, local),
    "subset": (Curriculum, lambda data: local(al.Subset(data, [0]))),
    "buckets": (Curriculum, lambda data: local(data, batch_sampler=al.BucketSampler([1], 4))),
    "stream": (Stream, local),
    "sampler": (Stream, lambda sampler: local(range(20), sampler=sampler)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_loader_follows_the_script_and_counts_on_from_there(name):
    kind, loader_of = LOADERS[name]
    holder, seen = kind(), []
    holder.set_epoch(7)
    with loader_of(holder) as loader:
        assert loader.state_dict()["epoch"] == 7
        for chosen in (None, 8, None, 0, 3):
            if chosen is not None:
                holder.set_epoch(chosen)
            [[stage]] = batches(loader)
            seen.append((stage, loader.state_dict()["epoch"]))
    assert seen == [(number, number) for number in (7, 8, 9, 0, 3)]


def test_the_loaders_own_epoch_or_state_comes_first():
    data = Curriculum()
    with local(data) as loader:
        loader.set_epoch(2)
        state = saved(loader)
        data.set_epoch(7)
        assert batches(loader) == [[2]]
    data.set_epoch(9)
    assert epoch(data, state=state) == [[2]]


def test_an_epoch_that_another_loader_left_is_not_the_scripts():
    data = Curriculum()
    with local(data) as training, local(data) as validation:
        assert [batches(training) for _ in range(3)] == [[[0]], [[1]], [[2]]]
        assert [batches(validation), batches(training)] == [[[0]], [[3]]]
    data.set_epoch(7)
    assert epoch(data) == epoch(data) == [[7]]


def test_epochs_that_the_loader_cannot_follow_are_refused():
    data, sampler = Curriculum(), Stream()
    data.set_epoch(1)
    sampler.set_epoch(2)
    with pytest.raises(ValueError, match="Curriculum is at epoch 1 and Stream is at epoch 2"):
        epoch(data, sampler=sampler)
    with pytest.raises(ValueError, match="a mix is one endless epoch"):
        epoch(al.mix({"a": data}, {"a": 1}))
