"""The nodes that read a user's own objects: datasets, sequences, arrays and tables.

``node_for_object`` picks the node. No library is imported to recognise one of its objects, since
a script that has such an object has imported the library already.
"""

import inspect
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base import native
from aioloader._base.arrays import Allocate, Array, Indices
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.layout import Layout
from aioloader._base.work import READ
from aioloader._data.display import array_type, listed, object_text
from aioloader._data.keys import CURRENT_BATCH, Keys, SampleContext, as_indices, as_list, in_bulk
from aioloader._data.lazy_arrays import LazyArray, is_lazy, layout_by_chunks, lazily
from aioloader._data.node import Identity, Node, Prefetched, Traits, Transform
from aioloader._data.reading import await_in_bulk
from aioloader._data.table_rows import HuggingFaceRows, TableRows, by_row, is_instance

_PLAIN_SEQUENCES = (list, tuple, range, np.ndarray)
_HUGGING_FACE_SPLITS = ("DatasetDict", "IterableDatasetDict")

NODE = "aioloader.node"
"""The key under which a public dataset keeps its node. It is no identifier, so it cannot clash."""
_PUBLIC_CLASSES = "aioloader._dataset"


def is_async(function: Any) -> bool:
    """Tell whether calling a function, or an object with ``__call__``, gives a coroutine."""
    call = type(function).__call__ if callable(function) else None
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def is_indexed(target: Any) -> bool:
    """Tell whether an object is read by key, and not as a stream."""
    kind = type(target)
    if not (hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")):
        return False
    # torch's IterableDataset inherits a __getitem__ that only raises.
    if any(base.__name__ == "IterableDataset" for base in kind.__mro__):
        return False
    streams = hasattr(kind, "__iter__") or hasattr(kind, "__aiter__")
    return hasattr(kind, "__len__") or not streams


def node_for_object(target: Any, *, sized: bool, opens: bool) -> Node:
    """Return the node that reads an object for which ``is_indexed`` holds.

    Args:
        target: The user's object. Nothing is read from it here.
        sized: Whether ``len(target)`` works.
        opens: Whether ``target.open()`` must be awaited before it is read.
    """
    if is_lazy(target):
        return LazyArrayNode(target)
    if any(is_instance(target, "datasets", name) for name in _HUGGING_FACE_SPLITS):
        raise TypeError(f"This holds the splits {list(target)}. Pass one, as in data['train'].")
    if HuggingFaceRows.can_read(target):
        return HuggingFaceNode(target)
    target = by_row(target)
    kind = TableRowsNode if isinstance(target, TableRows) else UserDatasetAdapter
    return kind(target, sized=sized, opens=opens)


def user_objects(node: Node) -> list[Any]:
    """Return the users' own datasets that a node reads, each once."""
    targets = (part.target for part in node.walk() if isinstance(part, UserDatasetAdapter))
    return list({id(target): target for target in targets}.values())


def length_is_users(node: Node) -> bool:
    """Tell whether ``len(node)`` may call the user's code."""
    return any(isinstance(part, UserDatasetAdapter | SubclassAdapter) for part in node.walk())


def forward_epoch(node: Node, epoch: int) -> bool:
    """Call ``set_epoch`` on the users' datasets that have one, and tell whether any does."""
    listeners = [one for one in user_objects(node) if hasattr(type(one), "set_epoch")]
    if not listeners:
        return False
    for listener in listeners:
        listener.set_epoch(epoch)
    for part in node.walk():  # A dataset may have another length in each epoch.
        part.forget_lengths()
    return True


class UserDatasetAdapter(Node):
    """Reads any object that has ``__getitem__`` or ``__getitems__``, synchronous or not."""

    def __init__(self, target: Any, *, sized: bool, opens: bool) -> None:
        self.target = target
        self._sized = sized
        self._opens = opens
        read_many = getattr(type(target), "__getitems__", None)
        read_one = getattr(type(target), "__getitem__", None)
        # A coroutine for each sample is preferred to one blocking call for them all.
        bulk = read_many is not None and (is_async(read_many) or not is_async(read_one))
        awaits = is_async(read_many if bulk else read_one)
        self._is_in_memory = type(target) in (*_PLAIN_SEQUENCES, dict)
        self.traits = Traits(
            is_async=awaits,
            needs_workers=not (awaits or self._is_in_memory),
            runs_users_code=True,
            reads_in_bulk=bulk,
            maps_in_bulk=bulk,
            awaits_in_bulk=bulk and awaits,
        )

    def describe(self) -> str:
        return object_text(self.target)

    def identity(self) -> Identity:
        target = self.target
        if type(target) in _PLAIN_SEQUENCES:
            return Identity(contents=lambda keys: [target[key] for key in as_list(keys)])
        if is_instance(target, "datasets", "Dataset") and hasattr(target, "_fingerprint"):
            # Hugging Face changes it with every map, selection and format.
            version = target._fingerprint
            return Identity(contents=lambda keys: version, version=version)
        # Nothing says what such an object holds, so a cache reads it again to check its entries.
        return Identity()

    async def open(self) -> None:
        if self._opens:
            await self.target.open()

    def __len__(self) -> int:
        return len(self.target)

    @property
    def is_sized(self) -> bool:
        return self._sized

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        target, batch = self.target, context.batch
        if self._is_in_memory and batch.only_looks_up:
            yield from map(target.__getitem__, as_list(keys))
            return
        # The target may index one of our datasets, whose draws depend on the sample in hand.
        if self.traits.reads_in_bulk:
            batch.position, batch.salt = context.positions[0], context.salts[0]
            with in_bulk(keys):
                samples = self._one_for_each_key(self._read_many(keys), keys)
            yield from samples
            return
        for key, position, salt in zip(
            as_list(keys), context.positions, context.salts, strict=True
        ):
            batch.position, batch.salt = position, salt
            yield target[key]

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if not self.traits.is_async:
            return await super().prefetch(keys, context, runner)
        all_keys = as_list(keys)

        async def read_many(rows: Sequence[int]) -> list[Any]:
            context.enter_task(rows[0])
            some = [all_keys[row] for row in rows]
            return self._one_for_each_key(await self.target.__getitems__(some), some)

        async def read_one(row: int) -> Any:
            context.enter_task(row)
            return await self.target[all_keys[row]]

        if self.traits.reads_in_bulk:
            rows = range(len(keys))
            return await await_in_bulk(read_many, rows, runner, step=READ, name="__getitems__")
        return await runner.run_each(read_one, len(keys), READ)

    def worker_part(self) -> Node:
        return Prefetched.replacing(self) if self.traits.is_async else self

    def _read_many(self, keys: Keys) -> Any:
        return self.target.__getitems__(as_list(keys))

    def _one_for_each_key(self, samples: Any, keys: Keys) -> list[Any]:
        name = f"{type(self.target).__name__}.__getitems__"
        if isinstance(samples, dict):
            raise TypeError(f"{name} returned a dict. It must return a list of samples.")
        results = list(samples)
        if len(results) != len(keys):
            raise ValueError(f"{name} returned {len(results)} samples for {len(keys)} keys.")
        return results


class TableRowsNode(UserDatasetAdapter):
    """Reads a table in memory, a column at a time."""

    def __init__(self, target: TableRows, *, sized: bool, opens: bool) -> None:
        super().__init__(target, sized=sized, opens=opens)
        self.traits = replace(self.traits, gathers=True, needs_workers=False)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.target.batch(keys)

    def gather_many(self, keys: Keys, edges: Sequence[int], allocate: Allocate) -> list[Any] | None:
        return self.target.batches(keys, edges)  # type: ignore[no-any-return]


class HuggingFaceNode(UserDatasetAdapter):
    """Reads a Hugging Face dataset from its table, for as long as it has no format."""

    def __init__(self, target: Any) -> None:
        super().__init__(target, sized=True, opens=False)
        self.traits = replace(self.traits, gathers=True, needs_workers=False)
        self._rows = HuggingFaceRows(target)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self._rows.batch(keys) if self._can_read(keys) else None

    def gather_many(self, keys: Keys, edges: Sequence[int], allocate: Allocate) -> list[Any] | None:
        return self._rows.batches(keys, edges) if self._can_read(keys) else None

    def _read_many(self, keys: Keys) -> Any:
        return (self._rows if self._can_read(keys) else self.target).__getitems__(as_list(keys))

    def _can_read(self, keys: Keys) -> bool:
        return _are_indices(keys) and self._rows.is_unformatted


class SubclassAdapter(Transform):
    """Reads a user's subclass of one of our datasets that overrides ``__len__`` or ``open``."""

    def __init__(self, target: Any, inner: Node) -> None:
        super().__init__(inner, runs_users_code=True)
        self.target = target

    def describe(self) -> str:
        return object_text(self.target)

    def identity(self) -> Identity:
        return Identity()

    async def open(self) -> None:
        await self.target.open()

    def __len__(self) -> int:
        return len(self.target)

    def layout(self) -> Layout:
        layout = self.inner.layout()
        return layout if layout.rows == len(self) else Layout.uniform(len(self))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return self.inner.read(keys, context)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.inner.gather(keys, allocate)

    def dtypes(self) -> Any:
        return self.inner.dtypes()

    def worker_part(self) -> Node:
        return self.inner.worker_part() if self.traits.is_async else self


class ArrayNode(Node):
    """The rows of arrays of one length, as tuples. Those in HDF5 or Zarr are read as needed."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays

    @property
    def arrays(self) -> Any:
        """The user's own arrays. A subclass of ``ArrayDataset`` may assign others."""
        if not self._lazy:
            return self._columns
        return tuple(one.array if isinstance(one, LazyArray) else one for one in self._columns)

    @arrays.setter
    def arrays(self, arrays: Sequence[Any]) -> None:
        self._columns = arrays
        if any(map(is_lazy, arrays)):
            self._columns = [lazily(one) if is_lazy(one) else one for one in arrays]
        self._lazy = [one for one in self._columns if isinstance(one, LazyArray)]
        self._layout: Layout | None = None
        self._was_opened = False
        is_numeric = all(one.dtype.kind in "biufc" for one in self._columns)
        self.traits = Traits(gathers=is_numeric, needs_workers=bool(self._lazy))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layout": None}  # It may list every row, and workers need none.

    def describe(self) -> str:
        return f"ArrayDataset({listed(self._columns, array_type)})"

    def identity(self) -> Identity:
        versions = [array.version() for array in self._lazy]
        if len(versions) < len(self._columns) or None in versions:
            return Identity(contents=self._values)
        # The files' versions say as much as the rows would, and cost no reading.
        return Identity(contents=lambda keys: versions, version=repr(versions))

    def _values(self, keys: Keys) -> list[Array]:
        indices = as_indices(keys, len(self))
        return [one[indices] for one in self._columns]

    async def open(self) -> None:
        self._was_opened = True
        for array in self._lazy:
            await to_thread.run_sync(array.start_pass)

    def __len__(self) -> int:
        return len(self._columns[0])

    def layout(self) -> Layout:
        if self._layout is None or self._layout.rows != len(self):
            self._layout = layout_by_chunks(len(self), self._lazy)
        return self._layout

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        # Only a loader that opens this node orders its rows by block, and drops stale blocks.
        by_block = self._was_opened and CURRENT_BATCH.get(None) is not None
        with in_bulk(keys):
            indices = as_indices(keys, len(self))
            # Indexing by array copies, so a map that works in place cannot change the dataset.
            columns = [
                one.read_by_block(indices)
                if by_block and isinstance(one, LazyArray)
                else one[indices]
                for one in self._columns
            ]
        yield from zip(*columns, strict=True)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        indices = as_indices(keys, len(self))
        return tuple(_gathered(one, indices, allocate) for one in self._columns)

    def dtypes(self) -> dict[int, np.dtype[Any]]:
        return {place: _native(one.dtype) for place, one in enumerate(self._columns)}


class LazyArrayNode(ArrayNode):
    """The rows of one HDF5 or Zarr array. A sample is the row itself, and not a tuple."""

    def __init__(self, array: Any) -> None:
        super().__init__([array])

    def describe(self) -> str:
        return f"<{array_type(self._lazy[0])} on disk>"

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        if _are_indices(keys):
            return (row for (row,) in super().read(keys, context))
        # A sampler may give slices or lists, which the array itself knows how to read.
        return (self._lazy[0].array[key] for key in keys)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        if not _are_indices(keys):
            return None
        return _gathered(self._lazy[0], as_indices(keys, len(self)), allocate)

    def dtypes(self) -> dict[int, np.dtype[Any]]:
        return {}  # The batch is one array, which has no columns.


def _are_indices(keys: Keys) -> bool:
    return not isinstance(keys, list) or all(isinstance(key, numbers.Integral) for key in keys)


def _gathered(array: Array | LazyArray, indices: Indices, allocate: Allocate) -> Array:
    """Return these rows of an array in newly allocated memory, in the machine's byte order."""
    rows = allocate((len(indices), *array.shape[1:]), _native(array.dtype))
    if isinstance(array, LazyArray):
        rows[...] = array.read_by_block(indices)
    elif array.flags.c_contiguous and array.dtype.isnative and array.size and native.compiled:
        # Unlike NumPy, the core asks the memory for later rows while it copies one.
        width = array.nbytes // len(array)
        out = rows.reshape(-1).view(np.uint8).reshape(len(rows), width)
        native.gather_rows(array.reshape(-1).view(np.uint8), indices * width, out)
    elif array.flags.c_contiguous:
        # The indices are in range, and under the default mode NumPy would copy twice.
        np.take(array, indices, axis=0, out=rows, mode="clip")
    else:  # np.take would first copy the whole array.
        rows[...] = array[indices]
    return rows


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_our_dataset(target: Any) -> bool:
    """Tell whether an object is a ``Dataset``, which is defined a layer above."""
    return any(base.__module__ == _PUBLIC_CLASSES for base in type(target).__mro__)


def node_of(dataset: Any) -> Node:
    """Return the node that reads one of our datasets, or any object with ``__getitem__``."""
    kind, ours = type(dataset), is_our_dataset(dataset)
    own: Node | None = getattr(dataset, "__dict__", {}).get(NODE)
    if own is not None and not own.traits.is_indexed:
        raise TypeError(
            f"{own.describe()} has no index, and this needs one. Take subsets and sums before a "
            "lazy filter, a flat map or a pack, or join the data with mix()."
        )
    reads_itself = hasattr(kind, "__getitems__") or not ours or _overrides(kind, "__getitem__")
    if not reads_itself and NODE in vars(dataset):
        node: Node = vars(dataset)[NODE]
        adapts = _overrides(kind, "__len__") or _overrides(kind, "open")
        return SubclassAdapter(dataset, node) if adapts else node
    if not is_indexed(dataset):
        raise TypeError(f"A {kind.__name__} cannot be read by index: it needs __getitem__.")
    if not ours:
        return node_for_object(dataset, sized=hasattr(kind, "__len__"), opens=False)
    sized = _overrides(kind, "__len__") or NODE in vars(dataset)
    return node_for_object(dataset, sized=sized, opens=is_async(dataset.open))


def _overrides(kind: type, method: str) -> bool:
    """Tell whether a subclass of one of our datasets has its own version of a method."""
    return getattr(getattr(kind, method), "__module__", None) != _PUBLIC_CLASSES
