"""Building one batch from its task, in whichever worker is free."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Allocate, rough_size
from aioloader._base.errors import DataError, StorageFailure, is_final, log_fallback
from aioloader._base.settings import Settings
from aioloader._base.work import (
    BATCH_MAP,
    COLLATE,
    PROGRESS,
    READ,
    SAMPLE,
    STEP_TIMES,
    WHOLE_BATCH,
    Progress,
    WorkerInfo,
    set_worker_info,
)
from aioloader._collate.collate import EarlyStacks, default_collate
from aioloader._collate.tree import copied
from aioloader._data.keys import BatchContext, SampleContext, key_at
from aioloader._data.node import Node
from aioloader._data.reading import SEED_BLOCK, blame, describe, read_samples, reason_for
from aioloader._data.user import forward_epoch
from aioloader._engine.arguments import runs_users_functions
from aioloader._engine.collation import Collation
from aioloader._engine.failures import DRAWS_FOR_A_PLACE, StandIns, seeded_picks
from aioloader._engine.tasks import Task, TaskRange, joined_keys
from aioloader._order import derive_seed
from aioloader._workers import Failure
from aioloader._workers.seeding import Generators

# A batch that is kept keeps all that was gathered with it: this many batches, or else these bytes.
_GATHERED_BATCHES = 16
_GATHERED_BYTES = 512 << 10
_MEASURED_EVERY = 8
_ROWS_READ_TOGETHER = 1024
_SMALL_SAMPLE_BYTES = 4 << 10
"""If the first sample is this small, no later one is searched for large arrays to copy early."""

Built: TypeAlias = tuple[Any, Mapping[int, str]]


_epoch_seed = functools.lru_cache(8)(derive_seed)
_is_finished = functools.partial(operator.is_not, None)


@dataclass
class BatchBuilder:
    """The ``Program`` of a ``DataLoader``, which reads, maps and collates.

    A task's result is a pair: the batch, and by position the reason for each sample that failed.
    If all did, it is a ``Failure`` with those reasons as its detail.
    """

    node: Node
    dataset: Any
    """The user's dataset for ``get_worker_info``, or ``None`` if it stays with the loader."""
    settings: Settings
    collate_fn: Callable[[Any], Any] | None = None
    worker_init_fn: Callable[[int], object] | None = None
    batch_map: Callable[[Any, "np.random.Generator"], Any] | None = None
    first_epoch: int = 0
    """The epoch in which the workers start, which their own seeds follow from."""
    reducers: Mapping[type, Callable[[Any], Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._in_own_process = False
        self._generators: Generators | None = None
        """Those of a worker process. A thread seeds none, since they are the script's own."""
        self._epoch: int | None = None
        self._stand_ins: StandIns | None = None
        batched = self.settings.batch_size is not None
        self._collates = batched and self.collate_fn in (None, default_collate)
        self._collation = Collation(self.node, self.collate_fn if batched else None)
        self._gathers = batched and self._collation.gathers
        self._splits = self._gathers and self.batch_map is None
        self._together, self._gathers_made = _GATHERED_BATCHES, 0
        traits = self.node.traits
        # Samples that lie ready in memory can be read again if one fails, and nobody can tell.
        self._reads_together = not (
            self._gathers
            or traits.needs_workers
            or traits.is_stored
            or traits.steps
            or (self.collate_fn and self._collation.padding is None)
            or self.batch_map
        )
        self._has_small_samples = self._is_measured = False
        self.packs_late = self._collates and self.batch_map is None

    def prepare(self) -> None:
        self._in_own_process, self._reads_together = True, False
        traits, functions = self.node.traits, (self.collate_fn, self.worker_init_fn, self.batch_map)
        # Seeding costs more than a small batch, so it is left out where nobody could draw.
        if traits.runs_users_code or traits.has_block_work or runs_users_functions(functions):
            # Given the builder itself, a cycle would keep a finished dataset in a worker.
            self._generators = Generators((self.node, self.dataset, *functions))

    def start(self, worker: int, workers: int) -> None:
        epoch = [self.first_epoch] if self.first_epoch else []
        seed = derive_seed(self.settings.seed, self.settings.rank, worker, *epoch) >> 1
        info = WorkerInfo(worker, workers, seed, self.dataset)
        set_worker_info(info, whole_process=self._in_own_process)
        if self.worker_init_fn is not None:
            if self._generators is not None:
                self._generators.seed(seed)
            self.worker_init_fn(worker)
            if self._generators is not None:
                self._generators.find_more()

    def run_together(self, tasks: Sequence[Task], allocate: Allocate) -> list[Any]:
        """Gather several small batches in one go, since a gather's cost is mostly fixed."""
        if not self._splits:
            return self._read_together(tasks, allocate) if self._reads_together else []
        tasks = tasks[: self._together]
        if not isinstance(tasks, TaskRange):
            tasks = list(itertools.takewhile(Task.is_plain, tasks))
        if len(tasks) < 2:
            return []
        (keys, edges), times = joined_keys(tasks), STEP_TIMES.get()
        began = times.begin()
        try:
            batches = self.node.gather_many(keys, edges, allocate)
            finished = [self._collation.finish(batch) for batch in batches or ()]
        except Exception:
            log_fallback("Gathering several batches failed, so each is built by itself.")
            batches, finished = [], []
        self._splits = batches is not None
        # A batch that cannot be finished is read one by one, which names the sample at fault.
        results: list[Built] = [
            (batch, {}) for batch in itertools.takewhile(_is_finished, finished)
        ]
        times.end(READ, began, edges[len(results)])
        self._gathers_made += 1
        if results and self._gathers_made % _MEASURED_EVERY == 1:
            size = max(1, rough_size(results[0][0]))
            self._together = max(_GATHERED_BATCHES, _GATHERED_BYTES // size)
        return results

    def _read_together(self, tasks: Sequence[Task], allocate: Allocate) -> list[Any]:
        """Read the samples of some small batches in one go, and collate each by itself."""
        if not isinstance(tasks, TaskRange) or tasks.size > _ROWS_READ_TOGETHER:
            return []
        tasks = tasks[: _ROWS_READ_TOGETHER // tasks.size]
        progress = Progress()  # The worker's own counts the samples of one task.
        progress.yielder = PROGRESS.get(progress).yielder
        size, times = tasks.size, STEP_TIMES.get()
        batches: list[Any] = []
        # The batch that fails is next built by itself, with the same code, and reports its error.
        with contextlib.suppress(Exception):
            samples, errors = self._read(tasks.whole, np.empty, progress, None)
            began = times.begin()
            if self.settings.batch_size is None:
                batches = samples[: min(errors, default=None)]
            else:
                for at, task in enumerate(tasks[: min(errors, default=len(samples)) // size]):
                    progress.yielder.maybe_yield()
                    own = samples[at * size : (at + 1) * size]
                    batches.append(self._collate(own, task, {}, allocate, None))
            times.end(COLLATE, began, len(batches))
        times.totals[READ].calls += len(batches) * size
        return [(batch, {}) for batch in batches]

    def run(self, task: Task, allocate: Allocate, progress: Progress) -> Any:
        if self._in_own_process and task.epoch != self._epoch and len(task.keys):
            forward_epoch(self.node, task.epoch)
            self._epoch = task.epoch
        if task.block is not None:
            seed_block = functools.partial(self._seed_block, task.epoch)
            SEED_BLOCK.set(None if self._generators is None else seed_block)
            if len(task.keys):
                seed_block(task.number)
            return task.block(self.node, task, progress)
        if self._generators is not None:
            self._generators.begin_job(self._seed_for(task))
        built = self._build(task, allocate, progress)
        if self.batch_map is None or isinstance(built, Failure):
            return built
        batch, reasons = built
        return self._map(batch, task), reasons

    def _seed_block(self, epoch: int, number: int) -> None:
        if self._generators is not None:  # Any rank must get the same block.
            self._generators.begin_job(derive_seed(self.settings.seed, epoch, number))

    def _seed_for(self, task: Task) -> int:
        settings = self.settings
        return derive_seed(task.number, after=_epoch_seed(settings.seed, task.epoch, settings.rank))

    def _map(self, batch: Any, task: Task) -> Any:
        assert self.batch_map is not None
        began = (times := STEP_TIMES.get()).begin()
        try:
            return self.batch_map(batch, np.random.Generator(np.random.PCG64(self._seed_for(task))))
        except Exception as error:
            first = describe(self.node, key_at(task.keys, 0)) if len(task.keys) else "padded_sample"
            error.add_note(f"Raised by batch_map, on the batch that starts with {first}.")
            raise
        finally:
            times.end(BATCH_MAP, began)

    def _build(self, task: Task, allocate: Allocate, progress: Progress) -> Built | Failure:
        times = STEP_TIMES.get()
        times.totals[READ].calls += len(task.keys)
        if self._gathers and task.is_plain():
            began = times.begin()
            try:
                batch = self.node.gather(task.keys, allocate)
                if batch is not None:
                    batch = self._collation.finish(batch)
                if batch is not None:
                    return batch, {}
            except StorageFailure:
                raise
            except Exception:
                log_fallback("Gathering a batch failed, so its samples are read one by one.")
            finally:
                times.end(READ, began, calls=0)
        stacks = None
        if self._collates and not self._has_small_samples:
            stacks = EarlyStacks(allocate, len(task.keys))
        settings = self.settings
        samples, errors = self._read(task, allocate, progress, stacks)
        if stacks is not None and samples and not self._is_measured:
            self._has_small_samples = rough_size(samples[0]) < _SMALL_SAMPLE_BYTES
            self._is_measured = True
        reasons = dict(task.omit or ())
        for position, error in errors.items():
            reasons[position] = reason_for(error)
        omitted: Mapping[int, str] = reasons
        if reasons and settings.replaces:
            samples = self._with_stand_ins(samples, reasons, task, progress)
            omitted, stacks = {}, None  # The early stacks have no rows for the stand-ins.
        if reasons and not samples:
            first = min(errors or reasons)
            error = errors.get(first) or DataError(reasons[first])
            return Failure(blame(error, self.node, *task.sample_at(first)), reasons)
        # Under pad_last a batch keeps its size even if samples were skipped.
        samples += [settings.padded_sample] * (task.pads + settings.pad_last * len(omitted))
        began = times.begin()
        batch = self._collate(samples, task, omitted, allocate, stacks)
        times.end(COLLATE, began)
        return batch, reasons

    def _read(
        self, task: Task, allocate: Allocate, progress: Progress, stacks: EarlyStacks | None
    ) -> tuple[list[Any], dict[int, Exception]]:
        """Return a task's samples, and by position the errors that ``on_error`` covers."""
        settings, values = self.settings, task.prefetched
        if values and settings.may_fill_steps and not self._in_own_process:
            # A map may change its sample in place, and a later step may have to borrow this one.
            values = [copied(value) for value in values]
        batch = BatchContext(settings.seed, task.epoch, task.draws, values)
        batch.allocate, batch.only_looks_up = allocate, self._reads_together
        samples, errors = read_samples(
            self.node,
            task.keys,
            SampleContext.of(batch, len(task.keys)),
            progress,
            keep_going=settings.skips,
            omit=task.omit or (),
            one_by_one=task.one_by_one,
            stacks=stacks,
        )
        for position, error in errors.items():
            if not settings.skips or is_final(error):
                raise blame(error, self.node, *task.sample_at(position))
        return samples, errors

    def _with_stand_ins(
        self, samples: list[Any], failed: Mapping[int, str], task: Task, progress: Progress
    ) -> list[Any]:
        """Return a sample for each position of a task, or none if there is no good one to copy."""
        positions = range(len(task.keys))
        found = dict(zip([at for at in positions if at not in failed], samples, strict=True))
        if StandIns.can_be_drawn(self.node, self.settings) and not self.node.traits.is_prefetched:
            # A position that the task omits has killed workers, and its stand-in may be the cause.
            for position in sorted(failed.keys() - (task.omit or {}).keys()):
                found.update(self._draw_stand_in(task, position, progress))
        if not found:
            return []
        missing = [at for at in positions if at not in found]
        if missing:
            picks = seeded_picks(self.settings.seed, task, list(found), len(missing))
            found |= {at: copied(found[pick]) for at, pick in zip(missing, picks, strict=True)}
        return [found[at] for at in positions]

    def _draw_stand_in(self, task: Task, position: int, progress: Progress) -> dict[int, Any]:
        """Return a good stand-in under its position, or nothing if the first few are bad too."""
        if self._stand_ins is None or self._stand_ins.epoch != task.epoch:
            self._stand_ins = StandIns(self.node, self.settings.seed, task.epoch)
        progress.cells[SAMPLE] = position
        samples: list[Any] = []
        for attempt in range(DRAWS_FOR_A_PLACE):
            stand_in = self._stand_ins.task(task, [(position, attempt)])
            samples, _ = self._read(stand_in, np.empty, Progress(), None)
            if samples:
                break
        progress.cells[SAMPLE] = WHOLE_BATCH
        return {position: samples[0]} if samples else {}

    def _collate(
        self,
        samples: list[Any],
        task: Task,
        omitted: Mapping[int, str],
        allocate: Allocate,
        stacks: EarlyStacks | None,
    ) -> Any:
        def name(row: int) -> str:
            kept = [at for at in range(len(task.keys)) if at not in omitted]
            if row >= len(kept):
                return "padded_sample"
            return describe(self.node, *task.sample_at(kept[row]))

        if self._collates or self._collation.padding is not None:
            return self._collation.collate(samples, allocate, name, stacks, task)
        batched = self.settings.batch_size is not None
        value = samples if batched else samples[0]
        try:
            batch = value if self.collate_fn is None else self.collate_fn(value)
            return self._collation.keep_documents_apart(batch) if batched else batch
        except Exception as error:
            error.add_note(f"Raised by collate_fn, on the batch that starts with {name(0)}.")
            raise
