"""Documents whose every token says where it came from, and jobs of several ranks."""

import contextlib
import itertools
import warnings

import numpy as np

import aioloader as al
from tests.promises.kit import local, saved

SOURCE, DOCUMENT = 10**8, 10**4


def tokens_of(lengths, source=0):
    """Return documents in which token t of document d is ``source * 1e8 + d * 1e4 + t + 1``."""
    firsts = (source * SOURCE + number * DOCUMENT + 1 for number in itertools.count())
    return [list(range(first, first + size)) for first, size in zip(firsts, lengths, strict=False)]


def indexed(samples):
    return al.Subset(samples, range(len(samples)))


def documents(lengths, source=0):
    return indexed(tokens_of(lengths, source))


def rows_of(batch):
    """Return a packed batch's rows as tuples of their real tokens."""
    pairs = zip(batch["input_ids"], batch["segment_ids"], strict=True)
    return [tuple(ids[segments > 0].tolist()) for ids, segments in pairs]


def tokens_in(steps):
    return [token for step in steps for row in step for token in row]


@contextlib.contextmanager
def quietly(match):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", match)
        yield


def packed_mix(datasets, weights, length, **options):
    return al.mix(datasets, weights).pack(length, weigh="samples", **options)


def job(data, size, ranks=1, *, steps=None, state=None, read=rows_of, **options):
    """Run every rank. Return each step's rows, sorted, and the state, which must be common."""
    taken, states = [], []
    fill = {name: np.zeros(options.pop("length", 0), int) for name in ["input_ids"]}
    if len(fill["input_ids"]):
        options["padded_sample"] = dict.fromkeys(
            ["input_ids", "position_ids", "segment_ids"], fill["input_ids"]
        )
    for rank in range(ranks):
        with local(data, size // ranks or 1, rank=rank, world_size=ranks, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            taken.append([read(batch) for batch in itertools.islice(loader, steps)])
            states.append(saved(loader))
    assert all(one == states[0] for one in states)
    merged = [sorted(filter(None, itertools.chain(*step))) for step in zip(*taken, strict=True)]
    return merged, states[0]
