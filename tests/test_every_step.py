"""Every step works on every kind of data, on each backend and across a resume.

Each case builds a dataset and, beside it, a ``Model`` made of plain lists. The batches of a loader
with no workers must match the model. A loader on the case's backend must then give the same
batches, although it is stopped midway and resumed from JSON.

By default each step meets each kind of data, and every other pair of choices is covered once.
``AIOLOADER_TEST_ALL=1`` crosses each step with all the choices, and each chain with each kind.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest

import aioloader as al

# A row is a tuple of tokens, and no token comes twice or is 0, which is padding. There are 36
# tokens, so that rows of either length come out even, and the model need not say what becomes of
# an epoch's padding when a pack is repeated or mixed.
DOCUMENTS = [
    tuple(range(10 * number + 1, 10 * number + 1 + length))
    for number, length in enumerate([3, 1, 4, 2, 5, 1, 2, 3, 1, 4, 2, 3, 1, 4])
]
KIND_LENGTH, STEP_LENGTH = 4, 6
TAKEN = 9
BATCH_SIZE, MAX_TOKENS = 4, 12
ENDLESS_STEPS = 16
ENDLESS_ROWS = 600
"""How many of an endless dataset's first rows the model holds, which is ample for those steps."""


def others(first):
    return [tuple(range(first + 10 * row, first + 10 * row + 1 + row % 3)) for row in range(5)]


# What the steps do to a row. The product and the model share these functions and nothing else.


def shifted(row):
    return tuple(token + 1000 for token in row)


def is_kept(row):
    return row[0] // 10 % 3 != 1


def exploded(row):
    """Return a row for each of most tokens, so that some rows give none."""
    return [(token,) * (1 + token % 2) for token in row if token % 3 != 2]


# The same as a user's functions of samples.


def row_of(sample):
    return tuple(int(token) for token in sample["input_ids"] if token)


def sample_of(row, origin=()):
    draw = {"draw": origin["draw"]} if "draw" in origin else {}
    return {"input_ids": list(row), **draw}


def shift(sample):
    return sample_of(shifted(row_of(sample)), sample)


async def shift_later(sample):
    # Calls finish out of order.
    for _ in range(row_of(sample)[0] % 3):
        await asyncio.sleep(0)
    return shift(sample)


def shift_and_draw(sample, rng):
    return {**shift(sample), "draw": rng.random()}


def shift_many(samples):
    return [shift(sample) for sample in samples]


async def shift_many_later(samples):
    await asyncio.sleep(0)
    return shift_many(samples)


def keep(sample):
    return is_kept(row_of(sample))


def drew_low(sample):
    return sample["draw"] < 0.5


def explode(sample):
    return [sample_of(row, sample) for row in exploded(row_of(sample))]


def explode_lazily(sample):
    yield from explode(sample)


async def explode_later(sample):
    for one in explode(sample):
        await asyncio.sleep(0)
        yield one


def ungroup(group):
    return [sample_of(row) for row in group["rows"]]


class Delivered(NamedTuple):
    row: tuple
    length: int
    draw: float | None


def collate(samples):
    return [Delivered(row_of(one), len(one["input_ids"]), one.get("draw")) for one in samples]


# The plain model.


def flat(lists):
    return [item for some in lists for item in some]


def cut(rows, length):
    tokens = flat(rows)
    return [tuple(tokens[at : at + length]) for at in range(0, len(tokens), length)]


def cycled(rows):
    return list(itertools.islice(itertools.cycle(rows), ENDLESS_ROWS))


@dataclass(frozen=True)
class Model:
    rows: list
    """What an unshuffled pass gives."""
    pool: list
    """All that a shuffled pass may give, whose order the model does not know."""
    whole: bool = True
    """Whether a shuffled pass gives all of the pool, once."""
    counted: bool = True
    """Whether a shuffled pass gives as many rows as an unshuffled one."""
    recut: bool = False
    """Whether a shuffle changes which tokens share a row, so that only tokens can be compared."""
    indexed: bool = False
    endless: bool = False
    mixed: bool = False
    drawn: bool = False
    awaited: bool = False

    def each(self, function, **changes):
        rows, pool = (flat(map(function, some)) for some in (self.rows, self.pool))
        return replace(self, rows=rows, pool=pool, **changes)

    def map(self, **changes):
        return self.each(lambda row: [shifted(row)], **changes)

    def filter(self):
        indexed = self.indexed and not self.drawn and not self.awaited
        kept = self.each(lambda row: [row] * is_kept(row), indexed=indexed, counted=self.whole)
        if self.recut:
            return replace(kept, pool=self.pool, whole=False, counted=False)
        return kept

    def flat_map(self, **changes):
        return self.each(exploded, indexed=False, counted=self.whole, **changes)

    def pack(self, length):
        rows = cut(self.rows, length)
        return replace(self, rows=rows, recut=True, indexed=False, counted=self.whole)

    def take(self):
        rows = self.rows[:TAKEN]
        if self.indexed:
            return replace(self, rows=rows, pool=rows)
        counted = self.counted or self.endless
        return replace(self, rows=rows, whole=False, counted=counted, endless=False)

    def repeat(self):
        rows = self.rows if self.endless else cycled(self.rows)
        return replace(self, rows=rows, whole=False, indexed=False, endless=True)

    def mix(self, other):
        """Mix at equal weights, which take turns."""
        own = self.repeat()
        rows = flat(zip(own.rows, cycled(other), strict=False))
        return replace(own, rows=rows, pool=self.pool + other, mixed=True)


def listed(rows=DOCUMENTS, **traits):
    return Model(rows, rows, **traits)


# The kinds of data.


class Documents(al.Dataset):
    def __len__(self):
        return len(DOCUMENTS)

    def __getitem__(self, index):
        return sample_of(DOCUMENTS[index])


class AsyncDocuments(Documents):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return sample_of(DOCUMENTS[index])


class Iterated(al.IterableDataset):
    def __iter__(self):
        return map(sample_of, DOCUMENTS)


class AsyncIterated(al.IterableDataset):
    async def __aiter__(self):
        for row in DOCUMENTS:
            await asyncio.sleep(0)
            yield sample_of(row)


def samples_of(rows):
    return [sample_of(row) for row in rows]


def files(folder, **options):
    return al.read_jsonl(folder / "documents-*.jsonl", **options)


def mixed(data, rows):
    return al.mix({"a": data, "b": samples_of(rows)}, {"a": 1, "b": 1})


KINDS = {
    "files": (files, listed(indexed=True)),
    "class": (lambda _: Documents(), listed(indexed=True)),
    "async class": (lambda _: AsyncDocuments(), listed(indexed=True, awaited=True)),
    "list": (lambda _: al.dataset(samples_of(DOCUMENTS)), listed(indexed=True)),
    "streamed files": (lambda folder: files(folder, stream=True), listed()),
    "iterable": (lambda _: Iterated(), listed()),
    "async iterable": (lambda _: AsyncIterated(), listed(awaited=True)),
    "pack": (lambda folder: files(folder).pack(KIND_LENGTH), listed().pack(KIND_LENGTH)),
    "mix": (lambda folder: mixed(files(folder), others(201)), listed().mix(others(201))),
    "flat map": (lambda folder: al.read_jsonl(folder / "groups.jsonl").flat_map(ungroup), listed()),
}
USERS_ITERABLES = ("iterable", "async iterable")
"""These cannot be shuffled."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def write(name, samples):
        (folder / name).write_text("".join(json.dumps(sample) + "\n" for sample in samples))

    folder = tmp_path_factory.mktemp("kinds")
    for shard, (start, stop) in enumerate(itertools.pairwise([0, 5, 6, 14])):
        write(f"documents-{shard}.jsonl", samples_of(DOCUMENTS[start:stop]))
    bounds = itertools.pairwise([0, 2, 2, 3, 6, 7, 9, 10, 12, 14])
    write("groups.jsonl", [{"rows": DOCUMENTS[start:stop]} for start, stop in bounds])
    return folder


# The steps. Each takes a dataset and its model, and returns both after the step.


def pack(data, model):
    weigh = {"weigh": "samples"} if model.mixed else {}
    return data.pack(STEP_LENGTH, columns=["input_ids"], **weigh), model.pack(STEP_LENGTH)


def mix(data, model):
    rows = others(401 if model.mixed else 301)
    return mixed(data, rows), model.mix(rows)


STEPS = {
    "map": lambda data, model: (data.map(shift), model.map()),
    "async map": lambda data, model: (data.map(shift_later), model.map(awaited=True)),
    "random_map": lambda data, model: (data.random_map(shift_and_draw), model.map(drawn=True)),
    "map_many": lambda data, model: (data.map_many(shift_many), model.map()),
    "async map_many": lambda data, model: (
        data.map_many(shift_many_later),
        model.map(awaited=True),
    ),
    "cache": lambda data, model: (data.cache(), model),
    "pack": pack,
    "filter": lambda data, model: (data.filter(keep), model.filter()),
    "flat_map": lambda data, model: (data.flat_map(explode), model.flat_map()),
    "generator flat_map": lambda data, model: (data.flat_map(explode_lazily), model.flat_map()),
    "async flat_map": lambda data, model: (
        data.flat_map(explode_later),
        model.flat_map(awaited=True),
    ),
    "take": lambda data, model: (data.take(TAKEN), model.take()),
    "repeat": lambda data, model: (data.repeat(), model.repeat()),
    "mix": mix,
    # The loader takes the sampler, so this can only come last.
    "buckets": lambda data, model: (data, model),
}
SINGLES = [*((step,) for step in STEPS), ("random_map", "filter"), ("async map", "filter")]
CHAINS = [
    (first, second)
    for first, second in itertools.product(STEPS, STEPS)
    if first != "buckets" and (first, second) not in [("random_map", "cache"), ("pack", "pack")]
]


# The cases.

BACKENDS = ["no workers", "thread", "fork", "executor", "spawn"]
"""From the cheapest to the dearest."""
LOOPS = ["for", "async for"]


class Case(NamedTuple):
    kind: str
    steps: tuple
    backend: str = "no workers"
    loop: str = "for"
    shuffle: bool = False

    def __str__(self):
        order = "shuffled" if self.shuffle else "in order"
        return f"{' > '.join([self.kind, *self.steps])}, {self.backend}, {self.loop}, {order}"

    def pairs(self):
        choices = [("kind", self.kind), self.backend, self.loop, self.shuffle]
        return {*itertools.combinations(choices, 2), *itertools.product(self.steps, choices)}


def cases_of(steps, kinds=KINDS, backends=BACKENDS, loops=LOOPS):
    product = itertools.product(kinds, [steps], backends, loops, [False, True])
    cases = itertools.starmap(Case, product)
    cases = (case for case in cases if not (case.kind == "pack" and "pack" in steps))
    return [case for case in cases if not (case.shuffle and case.kind in USERS_ITERABLES)]


def covering_cases():
    """Return every step on every kind, and every chain with the choices that cover most pairs."""
    cases, covered, chance = [], set(), random.Random(0)

    def add_best_of(candidates):
        def worth(case):
            return len(case.pairs() - covered), -BACKENDS.index(case.backend)

        if candidates:
            cases.append(max(chance.sample(candidates, min(len(candidates), 40)), key=worth))
            covered.update(cases[-1].pairs())

    for steps, kind in itertools.product(SINGLES, KINDS):
        add_best_of(cases_of(steps, [kind], ["no workers"]))
    for steps in chance.sample(CHAINS, len(CHAINS)):
        add_best_of(cases_of(steps))
    return list(dict.fromkeys(cases))


def all_cases():
    cases = covering_cases()
    cases += flat(cases_of(steps) for steps in SINGLES)
    cases += flat(cases_of(steps, KINDS, ["no workers"], ["for"]) for steps in CHAINS)
    return list(dict.fromkeys(cases))


CASES = all_cases() if os.environ.get("AIOLOADER_TEST_ALL") else covering_cases()


def test_the_cases_cover_every_pair_of_choices():
    wanted = set(flat(case.pairs() for step in STEPS for case in cases_of((step,))))
    assert wanted - set(flat(case.pairs() for case in CASES)) == set()


# Running a case.


@pytest.fixture(scope="module")
def executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()  # Its process starts now, and so is not taken for a leak.
        yield pool


def build(case, folder):
    make, model = KINDS[case.kind]
    data = make(folder)
    for step in case.steps:
        data, model = STEPS[step](data, model)
    return data, model


def loader_of(case, data, executor=None):
    options = {
        "no workers": {"num_workers": 0},
        "thread": {"num_workers": 2, "start_method": "thread"},
        "fork": {"num_workers": 2, "start_method": "fork"},
        "spawn": {"num_workers": 1, "start_method": "spawn", "persistent_workers": True},
        "executor": {"executor": executor},
    }[case.backend]
    if "buckets" in case.steps:
        options["batch_sampler"] = al.BucketSampler("input_ids", MAX_TOKENS, shuffle=case.shuffle)
    else:
        options.update(batch_size=BATCH_SIZE, shuffle=case.shuffle)
    return al.DataLoader(data, collate_fn=collate, seed=3, **options)


def run(loader, loop, limits, state=None):
    """Return a pass of at most so many batches for each limit, and the state after the last."""

    async def one_pass(limit):
        batches = []
        async with contextlib.aclosing(aiter(loader)) as iterator:
            async for batch in iterator:
                batches.append(batch)
                if len(batches) == limit:
                    break
        return batches

    async def all_passes():
        async with loader:
            return [await one_pass(limit) for limit in limits], loader.state_dict()

    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    if loop == "async for":
        return asyncio.run(all_passes())
    with loader:
        return [list(itertools.islice(loader, limit)) for limit in limits], loader.state_dict()


def unbroken(case, folder):
    """Return the dataset, its model, and two epochs or the start of an endless pass."""
    data, model = build(case, folder)
    limits = [ENDLESS_STEPS] if model.endless else [None, None]
    passes, _ = run(loader_of(case._replace(backend="no workers"), data), "for", limits)
    return data, model, passes


def rows_in(batches):
    return [one.row for one in flat(batches) if one.row]


def check_rows(case, model, batches):
    rows = rows_in(batches)
    if "buckets" in case.steps:
        assert all(len(batch) * max(one.length for one in batch) <= MAX_TOKENS for batch in batches)
    else:
        assert {len(batch) for batch in batches[:-1]} <= {BATCH_SIZE}
    if model.endless:
        assert len(batches) == ENDLESS_STEPS

    if case.shuffle:
        given, pool = (flat(some) if model.recut else some for some in (rows, model.pool))
        if model.whole:
            assert Counter(given) == Counter(pool)
        else:
            assert set(given) <= set(pool)
        if model.counted and not model.endless:
            assert len(rows) == len(model.rows)
    elif "buckets" not in case.steps:
        assert rows == model.rows[: len(flat(batches)) if model.endless else None]
    elif model.endless:
        assert set(rows) <= set(model.rows)
    else:
        assert Counter(rows) == Counter(model.rows)


def check_kind(case, data, model):
    if case.kind == "async class" and "filter" in case.steps:
        return  # Its filter may be eager or lazy, and the rows are checked either way.
    wanted = al.Dataset if model.indexed else al.IterableDataset
    assert isinstance(data, wanted), f"This should be a {wanted.__name__}."
    if model.indexed:
        assert len(data) == len(model.rows)


def marked(number, case):
    """Leave most chains, and every new interpreter, to the slow tests."""
    is_slow = case.backend == "spawn" or (len(case.steps) > 1 and number % 4 > 0)
    return pytest.param(case, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("case", [marked(*one) for one in enumerate(CASES)], ids=str)
def test_steps_match_plain_lists_on_any_backend_and_across_a_resume(case, folder, executor):
    data, model, passes = unbroken(case, folder)
    for batches in passes:
        check_rows(case, model, batches)
    if case.shuffle and len(set(model.rows)) > TAKEN:
        assert rows_in(passes[0]) != model.rows[: len(rows_in(passes[0]))]
    if case.steps[-1] == "random_map":
        draws = [one.draw for one in flat(passes[0] if model.mixed else flat(passes))]
        assert len(set(draws)) == len(draws)

    def leg(limits, state=None):
        return run(loader_of(case, build(case, folder)[0], executor), case.loop, limits, state)

    first = passes[0]
    stop = max(1, len(first) // 2)
    [before], state = leg([stop])
    assert before == first[:stop]
    if model.endless:
        assert leg([ENDLESS_STEPS - stop], state)[0] == [first[stop:]]
    elif stop < len(first):
        assert leg([None, None], state)[0] == [first[stop:], passes[1]]
    else:
        # The only batch was the last, so the state may stand just before its epoch's end.
        assert flat(leg([None, None], state)[0])[: len(passes[1])] == passes[1]
    check_kind(case, data, model)


# What the cases above cannot say, since the model knows no draws and no shuffled order.


def case_of(kind, *steps):
    return Case(kind, steps, shuffle=kind not in USERS_ITERABLES)


@pytest.mark.parametrize("kind", KINDS)
def test_a_filter_delivers_the_very_samples_whose_draws_it_judged(kind, folder):
    case = Case(kind, ("random_map",))
    data, model, passes = unbroken(case, folder)
    limits = [ENDLESS_STEPS] if model.endless else [None, None]
    kept, _ = run(loader_of(case, data.filter(drew_low)), "for", limits)
    for batches, judged in zip(kept, passes, strict=True):
        expected = [one for one in flat(judged) if one.draw < 0.5]
        assert flat(batches)[: len(expected) if model.endless else None] == expected != []


@pytest.mark.parametrize("kind", [kind for kind, (_, model) in KINDS.items() if not model.endless])
def test_each_round_of_a_repeat_is_whole_with_a_new_order_and_new_draws(kind, folder):
    case = case_of(kind, "random_map", "repeat")
    _, model, [batches] = unbroken(case, folder)
    size = len(KINDS[kind][1].rows)
    rounds = [flat(batches)[at : at + size] for at in range(0, 3 * size, size)]
    orders = [tuple(flat(one.row for one in delivered)) for delivered in rounds]
    assert [sorted(order) for order in orders] == [sorted(flat(model.pool))] * 3
    assert len(set(orders)) == (3 if case.shuffle else 1)
    assert len({one.draw for one in flat(rounds)}) == 3 * size


def test_the_first_rows_of_a_shuffled_mix_are_the_same_in_every_pass(folder):
    _, _, (first, second) = unbroken(case_of("mix", "take"), folder)
    assert first == second


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_refuses_to_keep_draws(kind, folder):
    with pytest.raises(ValueError, match="random_map"):
        unbroken(Case(kind, ("random_map", "cache")), folder)


def test_packed_rows_are_not_packed_again(folder):
    with pytest.raises(TypeError, match="packed already"):
        KINDS["pack"][0](folder).pack(STEP_LENGTH)


def test_a_cache_refuses_a_generator():
    case, generator = Case("iterable", ("cache",)), (sample_of(row) for row in DOCUMENTS)
    data = al.dataset(generator)
    with pytest.raises((TypeError, ValueError), match="cache"):
        run(loader_of(case, data.cache()), "for", [None])
