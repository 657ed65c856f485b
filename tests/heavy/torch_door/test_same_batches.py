"""Comparisons with torch's own loader."""

import collections
import dataclasses
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import aioloader.torch
from aioloader.torch import DataLoader
from tests.heavy.torch_door.support import Bulk, Calls, Noisy, Uneven, draws, frozen, seed_all

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Custom:
    samples: object


class Tagged(torch.Tensor):
    pass


class Lazy:
    """Draws each key from the global generators, in between the training steps."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        for _ in range(self.size):
            yield (random.randrange(99) + int(torch.randint(99, ()))) % self.size


class Eager(Lazy):
    def __iter__(self):
        return iter(np.random.permutation(self.size).tolist())


ORDERS = {
    "sequential": lambda n, g: {},
    "shuffle": lambda n, g: {"shuffle": True},
    "replace": lambda n, g: {"sampler": data.RandomSampler(range(n), True, 2 * n, g)},
    "longer": lambda n, g: {"sampler": data.RandomSampler(range(n), False, 2 * n + 1, g)},
    "subset": lambda n, g: {"sampler": data.SubsetRandomSampler(range(0, n, 2), g)},
    "weighted": lambda n, g: {"sampler": data.WeightedRandomSampler([1] * n, n, generator=g)},
    "ranks": lambda n, g: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "lazy": lambda n, g: {"sampler": Lazy(n)},
    "eager": lambda n, g: {"sampler": Eager(n)},
}


@st.composite
def scripts(draw):
    workers = draw(st.integers(0, 3))
    options = {"num_workers": workers, "batch_size": draw(st.sampled_from([None, 1, 2, 5]))}
    options["drop_last"] = options["batch_size"] is not None and draw(st.booleans())
    if workers:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
    return types.SimpleNamespace(
        options=options,
        kind=draw(st.sampled_from([Noisy, Noisy, Bulk, Uneven])),
        size=draw(st.sampled_from([1, 7, 20, 45])),
        order=draw(st.sampled_from(list(ORDERS))),
        batch_sampler=draw(st.booleans()),
        generator=draw(st.sampled_from([None, "own", "global"])),
        collate_fn=draw(st.sampled_from([None, None, Custom])),
        init=draw(st.booleans()),
        steps=draw(st.lists(st.sampled_from([None, None, 0, 3]), min_size=2, max_size=3)),
    )


def train(loader_class, script):
    """Return all that a training loop sees, its own random draws included."""
    seed_all(7)
    generators = {"own": torch.Generator().manual_seed(3), "global": torch.default_generator}
    generator = generators.get(script.generator)
    options = {**script.options, "generator": generator, "collate_fn": script.collate_fn}
    options["worker_init_fn"] = (lambda worker: draws()) if script.init else None
    if script.kind is not Uneven:
        options |= ORDERS[script.order](script.size, generator)
    if script.batch_sampler and "sampler" in options and options["batch_size"]:
        parts = [options.pop(name) for name in ("sampler", "batch_size", "drop_last")]
        options["batch_sampler"] = data.BatchSampler(*parts)
    loader, seen = loader_class(script.kind(script.size), **options), []
    for steps in script.steps:
        batches = iter(loader)
        seen.append(draws())
        for batch in itertools.islice(batches, steps):
            seen += [frozen(batch), draws(), torch.rand((), generator=generator).item()]
    return seen


@settings(max_examples=60)
@given(scripts())
def test_a_training_loop_sees_what_it_saw_with_torch(script):
    assert train(DataLoader, script) == train(data.DataLoader, script)


@pytest.mark.parametrize("generator", [None, "own"])
def test_batches_that_travel_together_keep_their_draws(generator):
    script = types.SimpleNamespace(
        options={"num_workers": 2, "batch_size": 2},
        kind=Noisy,
        size=400,
        order="shuffle",
        generator=generator,
        batch_sampler=False,
        collate_fn=None,
        init=False,
        steps=[None, 150, 5],
    )
    assert train(DataLoader, script) == train(data.DataLoader, script)


def _tensor(dtype, shape, turned):
    def make(index):
        tensor = (torch.rand(shape) * 100).to(dtype)
        return tensor.transpose(0, -1) if turned and shape else tensor

    return make


def _array(dtype, shape, turned):
    def make(index):
        array = np.asarray(np.random.rand(*shape) * 100).astype(dtype)
        return array.T if turned else array

    return make


def _containers(parts):
    def wrap(kind, makers):
        return lambda index: kind([make(index) for make in makers])

    kinds = [
        list,
        tuple,
        lambda values: Pair(*values),
        lambda values: dict(zip("ab", values, strict=True)),
        lambda values: collections.OrderedDict(zip("ba", values, strict=True)),
        lambda values: collections.UserDict(zip("ab", values, strict=True)),
    ]
    return st.builds(wrap, st.sampled_from(kinds), st.tuples(parts, parts))


_SHAPES = st.sampled_from([(), (0, 2), (3,), (2, 1, 3), (150, 250)])
_DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.bool, torch.complex64]
_LEAVES = st.one_of(
    st.builds(_tensor, st.sampled_from(_DTYPES), _SHAPES, st.booleans()),
    st.builds(_array, st.sampled_from(["u1", "u2", "i4", "f2", "f8", "?"]), _SHAPES, st.booleans()),
    st.sampled_from([int, float, bool, str, bytes, np.float32, np.int16]),
)


@settings(max_examples=40)
@given(st.recursive(_LEAVES, _containers, max_leaves=5), st.sampled_from([None, 3]), st.booleans())
def test_any_structure_is_collated_as_torch_does(make, batch_size, workers):
    def epoch(loader_class):
        seed_all(1)
        return frozen(list(loader_class(Calls(4, make), batch_size, num_workers=int(workers))))

    assert epoch(DataLoader) == epoch(data.DataLoader)


ODD_TENSORS = {
    "sparse": lambda: torch.eye(4).to_sparse(),
    "gradient": lambda: torch.ones(3, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "subclass": lambda: torch.ones(3).as_subclass(Tagged),
    "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
    "expanded": lambda: torch.arange(3.0).expand(50_000, 3),
    "column": lambda: torch.arange(40_000).view(200, 200)[:, 7],
    "offset": lambda: torch.arange(90_000).to(torch.bfloat16)[3:],
    "float8": lambda: torch.arange(9.0).to(torch.float8_e4m3fn),
    "channels last": lambda: torch.arange(3e5).view(4, 100, 250, 3).permute(0, 3, 1, 2),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_unusual_tensors_arrive_intact():
    def collate(_):
        return Custom({name: make() for name, make in ODD_TENSORS.items()})

    (batch,) = DataLoader([0], num_workers=1, collate_fn=collate)
    assert frozen(batch) == frozen(collate(None))
    assert batch.samples["channels last"].is_contiguous(memory_format=torch.channels_last)


def outcomes(loader):
    batches, seen = iter(loader), []
    while len(seen) < 20:
        try:
            seen.append(frozen(next(batches)))
        except StopIteration:
            break
        except Exception as error:
            seen.append((type(error), str(error).split("Original Traceback")[0]))
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda index: 1 // (index - 3),
        lambda index: np.zeros(index // 5 + 1),
        lambda index: torch.zeros(index // 5 + 1),
        lambda index: np.zeros(2, "f4" if index % 2 else "i4"),
        lambda index: torch.zeros(2, dtype=torch.float64 if index % 2 else torch.float32),
        lambda index: np.array(["text"]),
        lambda index: None,
    ],
)
def test_errors_and_mixed_dtypes_go_as_in_torch(make, workers):
    ours, theirs = (kind(Calls(8, make), 2, num_workers=workers) for kind in LOADERS)
    assert outcomes(ours) == outcomes(theirs)


LOADERS = DataLoader, data.DataLoader


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"multiprocessing_context": "nothing", "num_workers": 1},
    ],
)
def test_bad_arguments_raise_what_they_do_in_torch(options):
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(data.DataLoader([0], **options))
    with pytest.raises(theirs.type):
        iter(DataLoader([0], **options))


def test_a_prefetch_factor_of_zero_is_refused_at_iter():
    with pytest.raises(AssertionError, match="prefetch_factor must be greater than 0"):
        iter(DataLoader([0], num_workers=1, prefetch_factor=0))


def test_the_other_names_are_torchs():
    for name in set(aioloader.torch.__all__) - {"DataLoader"}:
        assert getattr(aioloader.torch, name) is getattr(data, name)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_without_an_accelerator_warns_as_torch_does(workers):
    def epoch(kind):
        seed_all(0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            device = "cuda" if torch.__version__ >= "2.9" else ""  # Older ones raise for a device.
            loader = kind(Noisy(4), num_workers=workers, pin_memory=True, pin_memory_device=device)
            return frozen(list(loader)), [str(one.message) for one in caught if "pin" in str(one)]

    assert epoch(DataLoader) == epoch(data.DataLoader)
    assert len(epoch(DataLoader)[1]) == 2 or torch.__version__ < "2.9"


@pytest.mark.parametrize("workers", [0, 2])
def test_two_passes_at_once_are_as_in_torch(workers):
    def zipped(kind):
        seed_all(0)
        loader = kind(Noisy(12), 2, shuffle=True, num_workers=workers)
        return frozen([list(zip(loader, loader, strict=False)) for _ in range(2)])

    assert zipped(DataLoader) == zipped(data.DataLoader)


@pytest.mark.parametrize("kind", [Noisy, Uneven])
@pytest.mark.parametrize("workers", [0, 2])
async def test_async_for_gives_torchs_batches(kind, workers):
    seed_all(0)
    loader = DataLoader(kind(15), 2, num_workers=workers)
    ours = [(frozen(batch), draws()) for _ in range(2) async for batch in loader]
    seed_all(0)
    loader = data.DataLoader(kind(15), 2, num_workers=workers)
    assert ours == [(frozen(batch), draws()) for _ in range(2) for batch in loader]


def test_falling_back_from_shared_memory_warns_once(monkeypatch):
    def refused(name):
        raise PermissionError(1, "memfd_create failed")

    monkeypatch.setattr("aioloader._workers.choice.memfd_create", refused)
    monkeypatch.setattr("aioloader._workers.choice._warned_of_fallback", False)
    loader = DataLoader(range(2), 2, num_workers=1)
    with pytest.warns(RuntimeWarning, match="memfd_create failed") as caught:
        assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1]] * 2
    assert len(caught) == 1


@pytest.mark.parametrize("how", ["spawn", "no pool"])
def test_workers_that_are_not_forked_give_the_same_batches(how, monkeypatch):
    options = {"multiprocessing_context": "spawn"}
    if how == "no pool":
        options = {}
        for module in ("aioloader.torch._backend", "aioloader._workers.choice"):
            monkeypatch.setattr(f"{module}.pool_can_run", lambda: False)

    def epochs(kind, **options):
        seed_all(0)
        loader = kind(Uneven(9), 2, num_workers=2, persistent_workers=True, **options)
        return frozen([list(loader), list(loader)])

    assert epochs(DataLoader, **options) == epochs(data.DataLoader)


@pytest.mark.parametrize(
    "make",
    [
        lambda index: (torch.rand(200, 100).T, index),
        lambda index: {"x": np.random.rand(20_000), "y": torch.rand(40_000).bfloat16()},
        lambda index: torch.rand(20_000, dtype=torch.float32 if index % 2 else torch.float64),
    ],
)
def test_large_samples_that_are_stacked_early_give_torchs_batches(make):
    def batches(kind):
        seed_all(1)
        return frozen(list(kind(Calls(7, make), 4, num_workers=1)))

    assert batches(DataLoader) == batches(data.DataLoader)
