"""The ``DataLoader``, which checks its arguments and puts the pipeline together."""

import asyncio
import contextlib
import copy
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Literal, Self

from aioloader._base.coroutines import CallerLoop
from aioloader._base.settings import Settings, whole_number
from aioloader._base.waiting import running_loop
from aioloader._controls import Controls
from aioloader._data.reading import describe
from aioloader._engine.arguments import (
    check_callables,
    check_conflicts,
    check_executor,
    depends_on_script,
    only_copies,
    only_reads_caches,
    pool_pays,
    runs_users_functions,
    shuffle_mode,
)
from aioloader._engine.builder import BatchBuilder
from aioloader._engine.devices import check_device, result_mover
from aioloader._engine.dispatcher import Dispatcher, PrefetchTuner
from aioloader._engine.engine import Engine
from aioloader._engine.epoch_pass import EpochPass, EpochStart, cannot_wait
from aioloader._engine.epochs import EpochTracker
from aioloader._engine.iterator import Batches
from aioloader._engine.planner import Planner
from aioloader._engine.ranks import GivenRanks
from aioloader._engine.recovery import RetryPolicy
from aioloader._engine.report import Setup, Stats, write_trace
from aioloader._engine.stats import StatsCollector
from aioloader._order import BatchSampler, Shuffle, is_ours
from aioloader._workers import Backend, pool_can_run
from aioloader._workers.choice import (
    PoolForBlocks,
    StartMethod,
    check_start_method,
    choose_backend,
    copying_threads,
)

if TYPE_CHECKING:
    from aioloader._lightning.link import LightningLink


class EpochSampler:
    """What trainers see as a loader's sampler. It takes their epoch, and yields no indices."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader
        self.batch_size = loader.batch_size

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the loader's own ``set_epoch`` does."""
        lightning = self._loader._lightning_link
        if lightning is None or not lightning.ignores_set_epoch():
            self._loader._controls.set_epoch(epoch)


def _sampler_attribute(name: str) -> Any:
    """Return a property that gives an ``EpochSampler``, unless a subclass has stored its own.

    The sampler is made on demand. A stored one would form a cycle with the loader, and dropping
    the loader would then not end its workers at once.
    """

    def read(loader: "DataLoader") -> Any:
        return vars(loader).get(name, EpochSampler(loader))

    def store(loader: "DataLoader", sampler: Any) -> None:
        vars(loader)[name] = sampler

    return property(read, store, doc="For trainers: an object whose set_epoch is the loader's.")


class DataLoader:
    """Batches from a dataset, for ``async for`` or plain ``for``.

    Nothing starts before the first batch is asked for, and everything ends when the loader is
    closed or dropped. Each pass is the next epoch.

    Args:
        dataset: One of ours, or any object with ``__getitem__`` and ``__len__``, ``__iter__``
            or ``__aiter__``. ``__getitem__`` and ``__getitems__`` may be ``async def``.
        batch_size: Samples in a batch on this rank. ``None`` yields samples uncollated.
        shuffle: A ``Shuffle`` mode. ``True`` is ``Shuffle.ADAPTIVE``.
        sampler: One of ours, or any iterable of keys, sync or async.
        batch_sampler: A ``BucketSampler``, or any iterable of lists of keys, sync or async.
        num_workers: ``0`` builds on one thread of this process. ``None`` fits this rank's CPUs,
            and starts no process for data that only has to be copied.
        collate_fn: Turns a list of samples into a batch, in the workers.
        drop_last: Drop the last global batch if it is incomplete.
        timeout: Seconds that one sample may take before a ``TimeoutError`` names it.
        worker_init_fn: Called with its id in each worker as it starts.
        prefetch_factor: Jobs ahead of the consumer, for each worker. A job is one batch, or as
            many small ones as are built in a few milliseconds and taken in a tenth of a second.
        in_order: ``False`` delivers batches as they finish.
        seed: With the epoch, it decides the order and every random draw.
        rank: This process's place among ``world_size``, which all take the same steps.
        world_size: The data-parallel ranks. ``None`` is one, or those of a Lightning trainer. In
            any other job of several ranks, it makes the first batch raise ``ValueError``.
        shard_by: ``"row"`` deals rows to ranks in turn, and ``"block"`` gives each one run.
            ``None`` picks ``"block"`` for large remote or compressed data.
        padded_sample: Fills short ranks, bypassing the maps. Without it, they wrap round if
            the data is shuffled, and otherwise have shorter batches.
        concurrency: The most reads in flight: requests to storage, or a dataset's coroutines.
        max_wait: Seconds after its first sample at which a stream's short batch leaves.
        max_buffer_bytes: The most bytes of batches that wait for the consumer.
        on_error: ``"skip"`` leaves a failing sample out, and lists it in ``stats().skipped``.
            ``"replace"`` also puts another in its place, chosen by the seed.
        executor: Builds the batches in place of our pool. It stays yours to close.
        start_method: ``"fork"`` copies this process, so the workers see all that it has set.
            ``"thread"`` makes them threads. ``"spawn"`` sends the pickled dataset, and nothing
            else, to a new interpreter. ``None`` is ``"fork"`` on Linux and ``"thread"`` elsewhere.
        persistent_workers: Keep the workers, with the dataset as they first saw it, from pass
            to pass. By default each pass sees the dataset, and its length, as they are then.
        batch_map: ``fn(batch, rng)``, applied after collation, in the workers. The generator
            follows from the seed, the epoch, the rank and the batch's position.
        pad_last: Fill the last batch to ``batch_size`` with ``padded_sample``.
        to_device: A torch device, or a function of the batch. It runs ahead of the consumer.
        shuffle_window: The stored bytes that ``Shuffle.PARTIAL`` mixes at a time. ``None`` is
            128 MiB, or what a loaded state has.
    """

    sampler = _sampler_attribute("sampler")
    batch_sampler = _sampler_attribute("batch_sampler")

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | Shuffle | None = None,
        *,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        prefetch_factor: int = 2,
        in_order: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shard_by: Literal["row", "block"] | None = None,
        padded_sample: Any = None,
        concurrency: int = 64,
        max_wait: float | None = None,
        max_buffer_bytes: int = 1 << 30,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        executor: Executor | None = None,
        start_method: StartMethod | None = None,
        persistent_workers: bool = False,
        batch_map: Callable[[Any, Any], Any] | None = None,
        pad_last: bool = False,
        to_device: Any = None,
        shuffle_window: int | None = None,
    ) -> None:
        mode = shuffle_mode(shuffle)
        check_conflicts(batch_size, mode, sampler, batch_sampler, drop_last)
        check_callables(collate_fn=collate_fn, worker_init_fn=worker_init_fn, batch_map=batch_map)
        if executor is not None:
            check_executor(executor, worker_init_fn)
        self._given_drop_last = drop_last
        if type(batch_sampler) is BatchSampler and is_ours(batch_sampler.sampler):
            sampler, batch_size = batch_sampler.sampler, batch_sampler.batch_size
            drop_last, batch_sampler = batch_sampler.drop_last, None
        if pad_last and batch_sampler is not None:
            raise ValueError("pad_last fills batches to batch_size, so it excludes batch_sampler.")
        self._dataset = dataset
        self._to_device = None if to_device is None else check_device(to_device)
        settings = Settings(
            batch_size=batch_size,
            drop_last=drop_last,
            seed=seed,
            rank=0 if rank is None else rank,
            world_size=1 if world_size is None else world_size,
            shard_by=shard_by,
            padded_sample=padded_sample,
            prefetch_factor=prefetch_factor,
            in_order=in_order,
            timeout=timeout,
            concurrency=concurrency,
            max_wait=max_wait,
            max_buffer_bytes=max_buffer_bytes,
            on_error=on_error,
            pad_last=pad_last,
            shuffle_window=shuffle_window,
            has_sampler=sampler is not None or batch_sampler is not None,
            only_collates=not (batch_size is None or runs_users_functions([collate_fn, batch_map])),
        )
        self._workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        check_start_method(start_method, self._workers, executor)
        self._controls = Controls(
            dataset,
            settings,
            GivenRanks(rank, world_size),
            shuffle=mode,
            sampler=sampler,
            batch_sampler=batch_sampler,
            worker_options={
                "num_workers": num_workers,
                "executor": executor,
                "start_method": start_method,
                "worker_init_fn": worker_init_fn,
                "timeout": timeout,
                "concurrency": concurrency,
                "max_buffer_bytes": max_buffer_bytes,
            },
        )
        self._start_method, self._persistent_workers = start_method, persistent_workers
        self._functions = collate_fn, worker_init_fn, batch_map
        self._executor = executor
        self._stats = StatsCollector()
        self._engine: Engine | None = None
        self._engine_node = self._planner.node
        self._async_loop: asyncio.AbstractEventLoop | None = None
        """The loop on which the loader was last entered or iterated, if any."""
        self._lightning_link: LightningLink | None = None

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._settings.batch_size

    # A subclass may use these three names for attributes of its own.

    @functools.cached_property
    def num_workers(self) -> int | None:
        """The argument as it was given. ``stats().workers`` has the number that run."""
        return self._workers

    @functools.cached_property
    def drop_last(self) -> bool:
        return self._given_drop_last

    @functools.cached_property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        return self._functions[0]

    def __len__(self) -> int:
        """Return the steps of a whole epoch, the same on every rank. It may open the dataset."""
        self._forget_length_between_passes()
        return self._planner.length()

    def count_steps(self) -> int:
        """Return the steps of the coming epoch, which packed rows and buckets have no ``len`` for.

        It blocks while workers of its own measure all the data. What they cache is kept.
        """
        if not self._planner.must_count_steps:
            return len(self)
        epoch, state, rolls_over, _ = self._epochs.next_start()
        if rolls_over and state is not None and state.done:
            epoch += 1
        # A copy has workers of its own, so a pass that is running goes on undisturbed.
        with self._copy_at(epoch, only_counts=True) as twin:
            if state is not None:
                twin._epochs.load(state.at_epoch(epoch, self._settings.world_size))
            return Batches(functools.partial(twin._begin, only_counts=True)).steps_counted()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Batches:
        if (lightning := self._lightning()) is not None:
            return lightning.iterate(self, lambda loader: Batches(loader._begin))
        return Batches(self._begin)

    def __aiter__(self) -> Batches:
        return Batches(self._begin)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded position within that epoch is kept."""
        self._controls.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches delivered, as small JSON.

        It is alike on all ranks, unless it holds the own state of data that may shard itself.
        """
        self._find_place_after_skips()
        if (lightning := self._lightning()) is not None:
            return lightning.state_dict()
        return self._controls.state_dict(self._controls.position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, at any world size or batch size.

        It may open the dataset, to raise ``StateError`` now if the state is another's.
        """
        self._forget_length_between_passes()
        self._controls.load_state_dict(state)

    def skip(self, steps: int) -> None:
        """Move past the next steps without building them, as after a loss spike.

        Call it on every rank, between loops or inside one, which then goes on after those steps.
        Steps that an epoch has no room for are skipped in the next. It returns at once, and the
        next batch or ``state_dict`` waits while data that must be measured or filtered is read.
        """
        self._epochs.skip(whole_number("steps", steps, 0))

    def explain(self) -> list[list[dict[str, Any]]]:
        """Say what this rank's next batch is made of, without moving on.

        Each row has a list of dicts with ``source``, ``file`` and ``row``. Those of a packed row
        also have the ``start`` and ``stop`` of its tokens in that document. The list of rows is
        empty if no batch is to come. It blocks until the batch is planned, but builds nothing.
        """
        if not self._settings.in_order:
            raise ValueError("With in_order=False any batch may come next, so none is explained.")
        while (running := self._running_pass()) is not None:
            rows = running.explain()
            if rows is not None:
                return rows
            if not running.failed_on_a_skipped_batch:
                break
        with self._preview() as preview:
            if preview is None:
                raise cannot_wait()
            return preview.explain() or []

    def stats(self) -> Stats:
        """Return rates, waits and counts so far. Printed, it names the bottleneck."""
        restarts = 0 if self._engine is None else self._engine.backend.restarts
        traits = self._planner.node.traits
        awaiting = ["fetch"] if traits.is_async else []
        if any(hasattr(one, "__aiter__") for one in self._planner.user_objects):
            awaiting.append("plan")
        setup = Setup(
            awaiting,
            streams_files=traits.streams_files,
            has_deadline=self._settings.max_wait is not None,
            has_executor=self._executor is not None,
            is_stream=traits.streams_files or traits.reads_users_iterable,
            maps=traits.steps,
        )
        mixes = traits.is_mixed and self._stats.batches and self._settings.in_order
        return self._stats.report(restarts, setup, self._epochs.cursor() if mixes else None)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline of the stages' latest work, which Perfetto opens."""
        write_trace(self._stats.spans, path)

    def close(self) -> None:
        """End the pass and the workers, and wait for that. Another pass starts them again."""
        if self._engine is not None:
            self._engine.close()

    async def aclose(self) -> None:
        """Like ``close``, without blocking the loop. It also waits for ``__aexit__``."""
        if self._engine is not None:
            await self._engine.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._async_loop = asyncio.get_running_loop()
        try:
            await self._usable_engine().enter_contexts(CallerLoop(asyncio.get_running_loop()))
        except BaseException:  # Python calls no __aexit__ after this.
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        running = {"_engine": None, "_on_drop": None, "_tuner": None, "_lightning_link": None}
        running["_async_loop"] = None
        own = {"_stats": StatsCollector(), "_controls": copy.copy(self._controls)}
        return {**vars(self), **running, **own}

    # For trainers. These two and ``_controls`` are the only private members that they use.

    def _copy_at(self, epoch: int, *, only_counts: bool = False) -> Self:
        """Return a loader of the same share at the start of an epoch, and leave this one as it is.

        A copy that ``only_counts`` steps delivers no batch, so it can share what was measured.
        """
        twin = copy.copy(self)
        twin._controls.given_ranks = None  # It keeps this share, whoever chose that.
        if only_counts:
            twin._controls.epochs = EpochTracker(self._planner, self._settings)
        else:
            twin._controls.start_anew()
        twin._controls.set_epoch(epoch)
        return twin

    def _delivered(self) -> tuple[int, int]:
        """Return the samples delivered so far, and how many of them only fill a short batch."""
        return self._stats.samples, self._stats.padded

    # The rest is the loader's own.

    @property
    def _settings(self) -> Settings:
        return self._controls.settings

    @property
    def _planner(self) -> Planner:
        return self._controls.planner

    @property
    def _epochs(self) -> EpochTracker:
        return self._controls.epochs

    def _lightning(self) -> "LightningLink | None":
        """Return the link to Lightning, if the program has imported Lightning.

        Lightning has no hooks for a loader that is not torch's, so the loader hands over to it.
        """
        is_loaded = "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
        if is_loaded and self._lightning_link is None:
            from aioloader._lightning.link import LightningLink

            self._lightning_link = LightningLink(self._controls)
        return self._lightning_link

    def _check_ranks(self) -> None:
        """Raise ``ValueError`` if a pass would give several ranks the same batches unasked."""
        given, lightning = self._controls.given_ranks, self._lightning_link
        if given is None or (lightning is not None and lightning.has_running_trainer):
            return
        given.check()
        # A share that a trainer handed out is no longer due once that trainer has stopped.
        self._controls.take_share(given.rank or 0, given.world_size or 1, self.close)

    def _running_pass(self) -> EpochPass | None:
        """Return the pass that gives the next batch. One that a skipped batch ended is replaced."""
        running = self._epochs.running_pass
        if running is not None and running.failed_on_a_skipped_batch:
            return self._begin(running.caller, after=running)[1]
        return running

    def _find_place_after_skips(self) -> None:
        """Plan the steps that are still to be skipped, so that a state can stand after them."""
        while (running := self._running_pass()) is not None:
            running.finish_skipping()
            if not running.failed_on_a_skipped_batch:
                break
        if self._epochs.has_steps_to_skip and self._epochs.next_state().skip:
            with self._preview() as preview:
                if preview is not None:
                    preview.finish_skipping()

    @contextlib.contextmanager
    def _preview(self) -> Iterator[EpochPass | None]:
        """Plan the start of the next pass, or give ``None`` if waiting for that would hang.

        A user's iterable or sampler may not give the same again, so that preview is kept, and
        becomes the next pass. Any other is stopped, and the next pass sees later changes.
        """
        planner, caller = self._planner, CallerLoop()
        if planner.awaits_to_plan:
            if running_loop() is not None:
                yield None
                return
            if self._async_loop is not None and self._async_loop.is_running():
                caller = CallerLoop(self._async_loop)
        self._check_ranks()
        start, is_kept = self._epochs.next_start(), planner.reads_users_iterable
        preview = self._epochs.preview(start)
        if preview is None or not preview.can_go_on:
            stats = self._stats if is_kept else StatsCollector()
            begin = functools.partial(self._start_pass, caller, stats, start, is_held=True)
            preview = self._epochs.begin_preview(start, begin)
        try:
            yield preview
        finally:
            if not is_kept:
                preview.stop()

    def _begin(
        self, caller: CallerLoop, *, only_counts: bool = False, after: EpochPass | None = None
    ) -> tuple[Engine, EpochPass]:
        """Start a pass, on the consumer's thread. With ``after``, it is that pass's successor."""
        if after is not None and after.successor is not None:
            assert self._engine is not None
            return self._engine, after.successor
        self._check_ranks()
        self._async_loop = caller.loop
        self._stats.consumer_begins()
        with self._stats.consumer_waiting():
            if after is not None:
                self._epochs.go_on_from(after)
            start = self._epochs.next_start()
            pass_ = self._released_preview(start, caller)
            if pass_ is None:
                pass_ = self._start_pass(caller, self._stats, start, only_counts=only_counts)
            self._epochs.follow(pass_)
        if after is not None:
            after.successor = pass_
        assert self._engine is not None
        return self._engine, pass_

    def _released_preview(self, start: EpochStart, caller: CallerLoop) -> EpochPass | None:
        preview = self._epochs.preview(start)
        if preview is None or not preview.can_go_on:
            return None
        if self._planner.awaits_to_plan and preview.caller.loop is not caller.loop:
            return None
        preview.caller.loop = caller.loop
        preview.steps.release()
        return preview

    def _start_pass(
        self, caller: CallerLoop, stats: StatsCollector, start: EpochStart, **kind: bool
    ) -> EpochPass:
        settings, node = self._settings, self._planner.node
        engine = self._usable_engine()
        if not engine.persistent:
            self._forget_length()
        engine.make_program = self._program_maker(start.epoch)
        name = functools.partial(describe, node)
        policy = RetryPolicy(name, node.traits, settings.timeout, settings.skips)
        dispatcher = Dispatcher(
            engine.backend,
            self._tuner,
            stats,
            policy,
            in_order=settings.in_order,
            finish=None if self._to_device is None else result_mover(self._to_device),
        )
        reads_files = node.traits.streams_files or any(one.traits.is_stored for one in node.walk())
        starts_processes = self._workers != 0 and self._executor is None and pool_can_run()
        pass_ = EpochPass(
            start,
            self._planner,
            settings,
            dispatcher,
            caller,
            downloader=reads_files and starts_processes,
            **kind,
        )
        engine.start(pass_)
        return pass_

    def _forget_length_between_passes(self) -> None:
        engine = self._engine
        if engine is None or not engine.usable or (engine.is_idle and not engine.persistent):
            self._forget_length()

    def _forget_length(self) -> None:
        self._planner.forget_length()
        for node in self._planner.node.walk():
            node.forget_lengths()

    def _program_maker(self, epoch: int) -> Callable[[], BatchBuilder]:
        # The engine's thread must not refer to the loader, or dropping it would end nothing.
        node, settings, functions = self._planner.node, self._settings, self._functions
        dataset = None if node.traits.is_async or node.traits.is_prefetched else self._dataset
        return lambda: BatchBuilder(node.worker_part(), dataset, settings, *functions, epoch)

    def _usable_engine(self) -> Engine:
        if self._engine is not None and self._engine.usable:
            if self._engine_node is self._planner.node:
                return self._engine
            self._engine.begin_close()  # A loaded state has brought another tree with it.
        self._engine_node = self._planner.node
        self._forget_length()
        if self._engine is not None:
            self._stats.restarts += self._engine.backend.restarts
            self._on_drop.detach()
        node, settings, functions = self._planner.node, self._settings, self._functions
        backend, self._stats.workers = self._new_backend()
        self._engine = Engine(
            backend,
            self._program_maker(0),
            self._planner.user_objects,
            persistent=self._persistent_workers or not depends_on_script(node, functions),
        )
        is_noticed = (
            node.traits.needs_workers
            or node.traits.is_async
            # The calls before a lazy filter or a flat map are made as batches are planned.
            or (not node.traits.is_cached and any(one.traits.is_async for one in node.walk()))
            or self._planner.reads_users_iterable
            # A rank has other blocks in each epoch, so reading far ahead downloads more.
            or (self._planner.shares_by_default and settings.world_size > 1)
            or runs_users_functions(functions)
        )
        self._tuner = PrefetchTuner(
            backend.size,
            settings.prefetch_factor,
            settings.max_buffer_bytes,
            self._stats,
            is_harmless=not is_noticed,
        )
        self._on_drop: weakref.finalize[[], Any] = weakref.finalize(self, self._engine.begin_close)
        self._on_drop.atexit = False
        return self._engine

    def _new_backend(self) -> tuple[Backend, int]:
        """Return what builds the batches, and how many workers it has in the user's eyes."""
        node, timeout, workers = self._planner.node, self._settings.timeout, self._workers
        if workers is None and self._executor is None and not runs_users_functions(self._functions):
            # A thread cannot be killed when its time is up.
            may_use_threads = timeout is None and self._start_method is None
            if may_use_threads and not node.traits.needs_workers:
                return self._backend_with_threads()
            if may_use_threads and only_reads_caches(node) and pool_can_run():
                threads, is_left = choose_backend(0, None, None), node.has_block_work_left
                pool = PoolForBlocks(threads, is_left, takes_batches=True)
                return pool, pool.size
            if not pool_pays(node):
                workers = 0
        backend = choose_backend(workers, self._executor, timeout, start_method=self._start_method)
        return backend, 0 if workers == 0 and not self._executor else backend.size

    def _backend_with_threads(self) -> tuple[Backend, int]:
        """Choose for data whose batches would cost more to send than to build in this process."""
        node = self._planner.node
        threads = copying_threads() if only_copies(node) else choose_backend(0, None, None)
        if not node.traits.has_block_work:
            return threads, 0
        if pool_can_run():
            backend: Backend = PoolForBlocks(threads, node.has_block_work_left)
        else:
            backend = choose_backend(None, None, None)
        return backend, backend.size
