"""``write`` and ``awrite``: a loader over the missing units, whose batches go to an ``Output``."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import anyio
from anyio import to_thread

from aioloader._base.current_device import on_current_device
from aioloader._base.settings import Settings, whole_number
from aioloader._data.cursor import Cursor, Scope
from aioloader._data.files import file_nodes
from aioloader._data.keys import as_list
from aioloader._data.node import Node
from aioloader._data.reading import describe
from aioloader._data.stream import tree_of
from aioloader._data.user import is_async
from aioloader._dataset import dataset_over
from aioloader._engine.arguments import pool_pays
from aioloader._engine.ranks import GivenRanks
from aioloader._formats.written import VERSION, Job
from aioloader._loader import DataLoader
from aioloader._order.state import CursorState
from aioloader._writing import identity
from aioloader._writing.folders import folder_at
from aioloader._writing.formats import BadRow, Chunk, Format, Jsonl, Tar, Tokens, rows_of
from aioloader._writing.ledger import Ledger
from aioloader._writing.output import Output
from aioloader._writing.parquet import Parquet
from aioloader._writing.units import Agenda, PassingNode, Step, StepCursor, cutting_of, with_cut

T = TypeVar("T")

FormatName = Literal["parquet", "jsonl", "tar", "tokens"]

_ORDER_OPTIONS = (
    *("shuffle", "sampler", "batch_sampler", "drop_last", "in_order", "shard_by"),
    *("padded_sample", "pad_last", "max_wait", "shuffle_window"),
)
"""The loader's arguments that would reorder, drop or add rows."""

_NO_POOL_OPTIONS = {"collate_fn", "seed", "on_error", "concurrency"}
"""The loader's arguments that say nothing about workers."""


@dataclass(frozen=True)
class WriteResult:
    """What one call of ``write`` did on this rank."""

    written: int
    """The rows that it stored."""
    skipped: list[Any]
    """The keys of the samples that ``on_error="skip"`` left out, as in ``DataLoader.stats()``."""
    skip_reasons: list[str]
    finished: bool
    """Whether the whole job is done. Among several ranks, that holds for the last to end."""


def write(
    data: Any,
    folder: Any,
    *,
    format: FormatName = "parquet",
    fn: Callable[[Any], Any] | None = None,
    batch_size: int = 256,
    overwrite: bool = False,
    dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    **loader_options: Any,
) -> WriteResult:
    """Run ``data`` once, in order, and store each result exactly once.

    If the call is stopped in any way, calling it again, on any number of ranks, writes only the
    parts that are missing. Read back, the folder has the order of ``data``.

    Args:
        data: Anything finite that a ``DataLoader`` takes. Its samples are the rows.
        folder: A path, or a bucket's URL.
        format: ``"tar"`` is WebDataset's, and ``"tokens"`` is Megatron's ``.bin`` and ``.idx``.
        fn: Maps a collated batch to the batch to store, in this thread, as a model on a GPU must.
            It returns a dict of columns or a list of samples, with any number of rows.
        batch_size: The most samples in a batch.
        overwrite: Start afresh, and delete what ``write`` has put in the folder. Without it, a
            folder that holds another job raises ``ValueError``.
        dtype: The type of the stored tokens, ``int32`` by default. Each is checked to fit.
        storage_options: The bucket's endpoint and credentials, as the readers take them.
        **loader_options: The arguments of ``DataLoader`` that leave the rows as they are, such
            as ``rank``, ``world_size``, ``num_workers``, ``executor`` and ``on_error="skip"``.
    """
    if fn is not None and is_async(fn):
        raise TypeError("fn is a coroutine function, which only awrite() can await.")
    arguments = data, folder, format, fn, batch_size, overwrite, dtype, storage_options
    run = _Run(*arguments, loader_options)
    with contextlib.closing(run.output), run.loader:
        with contextlib.suppress(_NothingToDo):
            for batch in run.loader:
                step = run.agenda.delivered
                with run.blaming_fn(step):
                    result = batch if fn is None else fn(batch)
                run.store(step, result)
        return run.finish()


async def awrite(
    data: Any,
    folder: Any,
    *,
    format: FormatName = "parquet",
    fn: Callable[[Any], Any] | None = None,
    batch_size: int = 256,
    overwrite: bool = False,
    dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    **loader_options: Any,
) -> WriteResult:
    """Like ``write``, without blocking the loop. Cancelling it keeps every part that is whole.

    The dataset's coroutines run on the caller's loop, and so does ``fn`` if it is ``async def``.
    A plain ``fn`` runs on one other thread, with the caller's current GPU.
    """
    arguments = data, folder, format, fn, batch_size, overwrite, dtype, storage_options
    run = await to_thread.run_sync(_Run, *arguments, loader_options)
    thread = ThreadPoolExecutor(1, "aioloader-awrite")

    async def off_loop(function: Callable[..., T], *args: Any) -> T:
        call = functools.partial(contextvars.copy_context().run, function, *args)
        return await asyncio.wrap_future(thread.submit(call))

    if fn is not None and not is_async(fn):
        fn = functools.partial(off_loop, on_current_device(fn))
    try:
        async with run.loader:
            with contextlib.suppress(_NothingToDo):
                async for batch in run.loader:
                    step = run.agenda.delivered
                    with run.blaming_fn(step):
                        result = batch if fn is None else await fn(batch)
                    await off_loop(run.store, step, result)
            return await off_loop(run.finish)
    finally:
        thread.submit(run.output.close)  # It follows whichever call a cancellation left running.
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(thread.shutdown)


class _NothingToDo(Exception):
    """Ends the pass before any worker starts, since the folder has every unit."""


class _Run:
    """One call of ``write`` or ``awrite``. Making it checks the arguments, and does no I/O."""

    def __init__(
        self,
        data: Any,
        folder: Any,
        format: str,
        fn: Callable[[Any], Any] | None,
        batch_size: int,
        overwrite: bool,
        dtype: Any,
        storage_options: Mapping[str, Any] | None,
        options: dict[str, Any],
    ) -> None:
        self._node = node = tree_of(data)
        _check_arguments(node, fn, options)
        self._format = _format_named(format, dtype)
        self._format.prepare()
        rank, world_size = _take_ranks(options)
        self._ledger = Ledger(folder_at(folder, storage_options), self._format, rank, world_size)
        self.agenda, self._overwrite = Agenda(self._ledger), overwrite
        self._seed = options.get("seed", 0)
        functions = [options.get("collate_fn"), options.get("batch_map"), fn]
        self._functions = [function for function in functions if function is not None]

        if not self._functions:
            options["collate_fn"] = self._format.encode_or_refuse
            # Rows that are at hand take less time to encode than to send to a worker and back.
            is_at_hand = not (pool_pays(node) or node.traits.streams_files or node.traits.is_async)
            if is_at_hand and options.keys() <= _NO_POOL_OPTIONS:
                # A tar's may be images, which Pillow compresses with the GIL released.
                options |= {"start_method": "thread"} if format == "tar" else {"num_workers": 0}
        root = _Root(with_cut(node, self.agenda), self.agenda, self._begin)
        size = whole_number("batch_size", batch_size, 1)
        self.loader = DataLoader(dataset_over(root), size, world_size=1, **options)
        self.loader._dataset = data  # It is what the workers' ``get_worker_info`` shows.
        self.output = Output(self.agenda, self._format)

    async def _begin(self) -> None:
        """Find out what is left to do. It runs on the loader's loop, once the data is open."""
        data = await identity.data_identity(self._node, self._seed)
        await to_thread.run_sync(self._begin_job, data)

    def _begin_job(self, data: str) -> None:
        node = self._node
        switches = identity.settings_identity(node, self._functions, switches=True)
        steps = identity.step_names(node, self._functions)
        code = identity.code_identity(node, self._functions)
        only_copies = not steps and not code and self._ledger.world_size == 1
        job = Job(
            version=VERSION,
            format=self._format.name,
            data=data,
            steps=steps,
            code=code,
            python=identity.PYTHON,
            settings=identity.settings_identity(node, self._functions, switches=False),
            switches=switches if self._ledger.world_size == 1 else {},  # Ranks branch apart.
            **cutting_of(node, only_copies=only_copies)._asdict(),
        )
        inputs = [name for reader in file_nodes(node) for name in reader.names]
        inputs += [name for source in identity.stream_sources(node) for name in source.names]
        self._ledger.begin(job, inputs, overwrite=self._overwrite)
        # Only reading a user's iterable can tell that it is the one that the folder was made of.
        if self._ledger.is_complete and not node.traits.reads_users_iterable:
            raise _NothingToDo

    @contextlib.contextmanager
    def blaming_fn(self, step: Step) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"Raised by fn, on the batch that starts with {self._samples(step)[0]}.")
            raise

    def store(self, step: Step, result: Any) -> None:
        chunk: Chunk | BadRow | None = result
        count = None
        if self._functions:
            with self.blaming_fn(step):
                samples = rows_of(result)
            chunk, count = self._format.encode_or_refuse(samples) if samples else None, len(samples)
        self.output.add(step, chunk, functools.partial(self._name_row, step, count))

    def finish(self) -> WriteResult:
        finished, stats = self.output.finish(), self.loader.stats()
        return WriteResult(self.output.written, stats.skipped, stats.skip_reasons, finished)

    def _name_row(self, step: Step, count: int | None, row: int) -> str:
        samples = self._samples(step)
        if count in (None, len(samples)):
            return samples[row]
        return f"row {row} of what fn made of the batch that starts with {samples[0]}"

    def _samples(self, step: Step) -> list[str]:
        """Name the samples of a step that were not skipped."""
        node, skipped = self._node, set(map(repr, self.loader.stats().skipped))
        rows = zip(as_list(step.keys), step.values or [None] * len(step.keys), strict=True)
        names = [(repr(node.name_of(key)), describe(node, key, value)) for key, value in rows]
        # The steps below a flat map number their samples in another way, so this may hide too many.
        return [text for key, text in names if key not in skipped] or [text for _, text in names]


class _Root(PassingNode):
    """The node that the loader is given. Opening it also opens the folder."""

    def __init__(self, inner: Node, agenda: Agenda, begin: Callable[[], Any]) -> None:
        super().__init__(inner)
        self._agenda, self._begin, self._has_begun = agenda, begin, False

    async def open(self) -> None:
        await super().open()
        await self._begin()
        self._has_begun = True

    @property
    def is_open(self) -> bool:
        return self._has_begun

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        return StepCursor(self.inner, self._agenda, scope)


def _check_arguments(node: Node, fn: Any, options: Mapping[str, Any]) -> None:
    if node.traits.is_endless:
        raise ValueError(
            "This data is endless, so it cannot be written. End it with take(n), or leave out "
            "repeat() and write each source of a mix by itself."
        )
    if node.traits.is_indexed and not node.is_sized:
        raise TypeError(f"{node.describe()} has no __len__, which write() needs. Define one.")
    if fn is not None and not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r}.")
    defaults = inspect.signature(DataLoader).parameters
    for name, value in options.items():
        if name not in defaults or name == "dataset":
            raise TypeError(f"Neither write() nor DataLoader has an argument {name!r}.")
        is_off = value is defaults[name].default or (name == "shuffle" and value is False)
        if name in _ORDER_OPTIONS and not is_off:
            raise ValueError(f"write() stores each row once and in order, so it takes no {name}.")
    if options.get("on_error") == "replace":
        raise ValueError('on_error="replace" would store some rows twice. Pass "skip".')
    if fn is None and options.get("to_device") is not None:
        raise ValueError("to_device moves the batches for fn, so it needs fn.")


def _take_ranks(options: dict[str, Any]) -> tuple[int, int]:
    """Remove ``rank`` and ``world_size`` from the options, since the loader is to see one rank."""
    rank, world_size = options.pop("rank", None), options.pop("world_size", None)
    checked = Settings(rank=rank or 0, world_size=1 if world_size is None else world_size)
    GivenRanks(rank, world_size).check()
    return checked.rank, checked.world_size


def _format_named(name: str, dtype: Any) -> Format:
    if name == "tokens":
        return Tokens(dtype)
    formats = {one.name: one for one in (Parquet(), Jsonl(), Tar())}
    if name not in formats:
        raise ValueError(f'format must be "parquet", "jsonl", "tar" or "tokens", not {name!r}.')
    if dtype is not None:
        raise ValueError('dtype is for format="tokens". Give other columns their types in a map.')
    return formats[name]
