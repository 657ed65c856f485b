"""Reading a batch's samples one at a time, so that every failure has a name."""

from collections.abc import Container, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from aioloader._base.errors import StorageFailure
from aioloader._base.progress import ABANDONED, JOB, SAMPLE, WHOLE_BATCH, Abandoned
from aioloader._datasets.dataset import Dataset
from aioloader._datasets.keys import BulkFailure, Keys, pick
from aioloader._datasets.scope import SCOPE, Scope
from aioloader._datasets.stacking import EarlyStacks


class Reading(NamedTuple):
    samples: list[Any]
    failures: dict[int, Exception]
    """By position in the batch."""


def read_samples(
    dataset: Dataset,
    keys: Keys,
    scope: Scope,
    *,
    keep_going: bool,
    omit: Container[int] = (),
    one_by_one: bool = False,
    stacks: EarlyStacks | None = None,
) -> Reading:
    """Read all but the positions in ``omit``, marking each in the scope's progress first.

    It stops at the first failure unless ``keep_going``, and always at one of the storage.
    """
    reading = Reading([], {})
    rest: Sequence[int] = range(len(keys))
    if omit:
        rest = [position for position in rest if position not in omit]
    turns, cells, append = scope.progress.turns, scope.progress.cells, reading.samples.append
    job = cells[JOB] or 1
    token = SCOPE.set(scope)
    try:
        while rest:
            run = rest[:1] if one_by_one else rest
            position = run[0]
            try:
                samples = dataset._read(pick(keys, run))
                if stacks is not None:
                    samples = stacks.filling(samples)
                for position in run:
                    cells[SAMPLE] = position
                    if cells[ABANDONED] >= job:
                        raise Abandoned
                    if perf_counter() > turns.ends:
                        turns.give_way()
                    append(next(samples))
            except BulkFailure:
                one_by_one, rest = True, rest[rest.index(position) :]
                continue
            except Exception as error:
                reading.failures[position] = error
                if not keep_going or isinstance(error, StorageFailure):
                    break
            rest = rest[rest.index(position) + 1 :]
    finally:
        SCOPE.reset(token)
    cells[SAMPLE] = WHOLE_BATCH
    return reading


def describe(dataset: Dataset, key: Any) -> str:
    """Name a sample: ``sample 7 (row 3 of train.mindrecord1)``."""
    try:
        place = dataset._locate(key)
    except (IndexError, TypeError):  # The key itself is what is wrong.
        place = None
    return f"sample {key!r}" + (f" ({place})" if place else "")


def blame(error: Exception, dataset: Dataset, key: Any) -> Exception:
    """Note on an error which sample raised it."""
    note = f"Raised by {describe(dataset, key)}."
    if note not in getattr(error, "__notes__", ()):
        if type(error).__module__ == "sqlite3" and "same thread" in str(error):
            error.add_note(
                "Samples are read on the loader's own thread, even with num_workers=0. Open the "
                "connection on first use, or with check_same_thread=False."
            )
        error.add_note(note)
    return error
