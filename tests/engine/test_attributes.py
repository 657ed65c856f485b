"""What a script or a trainer can read from a loader, and set through its sampler."""

import subprocess
import sys

import pytest

import aioloader as al

NAMES = ("num_workers", "drop_last", "collate_fn")


def read_back(loader):
    return [getattr(loader, name) for name in NAMES]


def test_arguments_are_read_back_as_they_were_given():
    with al.DataLoader(range(5), 2, num_workers=0, drop_last=True, collate_fn=sum) as loader:
        assert list(loader) == [1, 5]
        assert read_back(loader) == [0, True, sum]
    with al.DataLoader(al.Subset(range(5), [0, 1])) as loader:
        list(loader)  # Choosing a number of workers does not change the argument.
        assert read_back(loader) == [None, False, None]


@pytest.mark.parametrize("name", NAMES)
def test_a_subclass_may_keep_a_value_of_its_own_under_the_name(name):
    class Subclass(al.DataLoader):
        def __init__(self):
            setattr(self, name, "mine")
            super().__init__(range(5), 2, num_workers=0)

    with Subclass() as loader:
        assert (getattr(loader, name), len(list(loader))) == ("mine", 3)


@pytest.mark.parametrize("name", ["sampler", "batch_sampler"])
def test_a_trainer_sets_the_epoch_through_the_sampler(name):
    loader = al.DataLoader(range(5), 2)
    getattr(loader, name).set_epoch(3)
    assert loader.state_dict()["epoch"] == 3


def test_a_subclass_keeps_a_sampler_attribute_of_its_own():
    class Loader(al.DataLoader):
        def __init__(self, sampler):
            self.sampler = sampler
            super().__init__(range(5), sampler=sampler)

    assert Loader([4, 2]).sampler == [4, 2]


def test_without_lightning_none_of_its_support_is_imported():
    code = """if True:
        import sys, aioloader as al
        with al.DataLoader(range(4), 2, num_workers=0) as loader:
            loader.sampler.set_epoch(1)
            list(loader)
            loader.load_state_dict(loader.state_dict())
        print([name for name in sys.modules if "lightning" in name])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
