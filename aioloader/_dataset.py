"""The public classes of datasets. Each of ours is a thin cover over a tree of nodes.

Users subclass these, and may give their attributes any name. So the classes have no private
members, and keep their own data in the instance's ``__dict__`` under keys that are not
identifiers.
"""

import copy
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, cast

import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.errors import counted
from aioloader._base.settings import OPENING, whole_number
from aioloader._base.waiting import run_blocking
from aioloader._data.display import table_of
from aioloader._data.files import file_nodes
from aioloader._data.keys import seed_under_torch
from aioloader._data.lazy_arrays import is_lazy
from aioloader._data.maps import call_policy, has_coroutines, mapped, mapped_many
from aioloader._data.node import Node
from aioloader._data.reading import read_one, read_one_async
from aioloader._data.routing import ConcatNode, SliceNode, SubsetNode
from aioloader._data.stream import OLDER_NODE, tree_before_version_4, tree_of
from aioloader._data.user import (
    NODE,
    ArrayNode,
    length_is_users,
    node_of,
)
from aioloader._loader import DataLoader

if TYPE_CHECKING:
    from os import PathLike

    from typing_extensions import TypeVar

    from aioloader._storage.cache.api import Cache

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    T_co = TypeVar("T_co", covariant=True)

Kind = TypeVar("Kind")
"""The kind of dataset that a step returns, where that is the kind that it was called on."""

_INPUTS = "aioloader.inputs"


def is_own(kind: type) -> bool:
    """Tell whether a class is one of aioloader's, and not a user's subclass of one."""
    return kind.__module__.startswith("aioloader.")


class own_property:
    """A property that an instance may overwrite, and that does not exist on a user's subclass.

    There the name means what it would without it: a mixin's member, ``__getattr__``, or nothing.
    """

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter = getter

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, kind: type) -> Any:
        if not is_own(kind):
            return getattr(super(self._owner, kind if instance is None else instance), self._name)
        return property(self._getter) if instance is None else self._getter(instance)


class _Steps(Generic[Kind]):
    """The steps that both kinds of dataset have. Each returns a new dataset, and reads nothing.

    The modules of the rarer steps are imported on use, so that a plain loader starts sooner.
    """

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        concurrency: int | None = None,
        retries: int = 0,
        rate: float | None = None,
    ) -> Kind:
        """Apply ``fn(sample)`` in the workers, or on the caller's loop if it is ``async def``.

        Args:
            fn: Maps a sample to a sample.
            concurrency: This step's calls in flight: coroutines, or threads in this process for a
                plain function that blocks.
            retries: How often to repeat a call that raised, after waits that double from 0.1 s.
            rate: The most calls a second on this rank, retries included. A plain function then
                runs in this process, on one thread unless ``concurrency`` allows more.
        """
        step = functools.partial(mapped, fn=fn, policy=call_policy(concurrency, retries, rate))
        return _with_step(self, lambda node: node.then(step))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> Kind:
        """Apply ``fn(sample, rng)``, with a generator keyed on the seed, epoch and sample."""
        step = functools.partial(mapped, fn=fn, random=True)
        return _with_step(self, lambda node: node.then(step))

    def map_many(
        self,
        fn: Callable[[list[Any]], Any],
        *,
        concurrency: int | None = None,
        retries: int = 0,
        rate: float | None = None,
    ) -> Kind:
        """Apply ``fn`` to a list of samples at a time, in the workers. It returns as many.

        If it is ``async def``, one coroutine is awaited for each batch, on the caller's loop.
        After a failure the samples are tried singly, so that the error names one of them.
        The other arguments are those of ``map``, and count the calls of ``fn``.
        """
        policy = call_policy(concurrency, retries, rate)
        return _with_step(self, lambda node: mapped_many(node, fn, policy))

    def flat_map(
        self,
        fn: Callable[[Any], Any],
        *,
        concurrency: int | None = None,
        retries: int = 0,
        rate: float | None = None,
    ) -> "IterableDataset":
        """Give any number of samples for each: ``fn(sample)`` returns a list, or is a generator.

        It runs in the workers, or on the caller's loop if it is ``async def``. The other
        arguments are those of ``map``. A generator is one call, and a retry starts it again.
        """
        from aioloader._data.flat_map import FlatMapNode

        return _Chain(FlatMapNode(tree_of(self), fn, call_policy(concurrency, retries, rate)))

    def filter(self, fn: Callable[[Any], Any], *, columns: Sequence[str] | None = None) -> Kind:
        """Keep the samples where ``fn(sample)`` is true. It runs in order, in this process.

        A ``Dataset`` is judged once, at open, and stays one. After a ``random_map`` or a
        coroutine, and on data with no index, samples are judged as they pass, and the result is
        an ``IterableDataset``. With ``columns``, ``fn`` sees only those, and at open a file's
        other columns are not decoded.
        """
        from aioloader._data.filter import filtered

        inner, older = tree_of(self), tree_before_version_4(self)
        node = filtered(inner, fn, columns, _loader_at_open)
        kept = _of_kind(self, node, Subset, [self])
        if older is not None or node.traits.is_indexed != inner.traits.is_indexed:
            before = inner if older is None else older
            vars(kept)[OLDER_NODE] = filtered(
                before, fn, columns, _loader_at_open, always_at_open=True
            )
        return kept

    def cache(
        self, cache: "Cache | str | PathLike[str] | None" = None, *, key: str | None = None
    ) -> Kind:
        """Compute these samples once, a block at a time, and read them from disk afterwards.

        Args:
            cache: A ``Cache``, or a folder that is bounded only by its disk. Other runs and ranks
                reuse the samples there. ``None`` keeps them for this dataset's life.
            key: Stands for the maps in place of their code. Change it when their results change.
        """
        from aioloader._data.cache_placing import cached

        return _with_step(self, lambda node: cached(node, cache, key))

    def pack(
        self,
        length: int,
        *,
        columns: Sequence[str] | None = None,
        split: bool = True,
        pad: Mapping[str, Any] | None = None,
        weigh: Literal["samples"] | None = None,
    ) -> "IterableDataset":
        """Pack samples into rows of exactly ``length``, with ``position_ids`` and ``segment_ids``.

        Tokens that a sample's ``attention_mask`` hides are left out.

        Args:
            length: The tokens in a row.
            columns: The per-token columns. By default they are all arrays and lists of numbers
                but ``attention_mask``, and a bare one is ``input_ids``. Others are left out,
                but a class label or an image is refused unless this is given.
            split: Join the samples and cut them anywhere. ``False`` keeps each one whole.
            pad: Fill values by column. They are 0 by default, and -100 for ``labels``.
            weigh: A mix that is packed has weights that count samples and not tokens, which
                ``"samples"`` must confirm. To weigh tokens, pack each source and mix those.
        """
        from aioloader._data.pack import packed

        rows = _with_step(self, lambda node: packed(node, length, columns, split, pad, weigh))
        return cast(IterableDataset, rows)

    def take(self, n: int) -> Kind:
        """Keep the first ``n`` rows of the whole job, which for a ``Dataset`` is a slice.

        Of a mix or other endless data they are the same rows in every pass, for validation.
        """
        from aioloader._data.take import TakeNode

        node, count = tree_of(self), whole_number("n", n, 0)
        if node.traits.is_indexed:
            return _of_kind(self, SliceNode(_sized(node, "take"), slice(count)), Subset, [self])
        return _of_kind(self, TakeNode(node, count))

    def repeat(self) -> "IterableDataset":
        """Go round without end, with a new order and new random draws in each round."""
        from aioloader._data.mix import RepeatNode

        node = tree_of(self)
        return _Chain(node if node.traits.is_endless else RepeatNode(node))


class IterableDataset(_Steps["IterableDataset"], Generic[T_co]):
    """Samples with no index: a stream, packed rows, a mix, or what a lazy step gives.

    A subclass defines ``__iter__`` or ``__aiter__``. It is read once on each rank, in the loader's
    process, so it must not split itself by worker. With ``state_dict`` and ``load_state_dict`` of
    its own, it resumes without a replay.
    """


class _Chain(IterableDataset):
    """An ``IterableDataset`` that a reader or a step returned. It can be iterated by itself."""

    def __init__(self, node: Node) -> None:
        vars(self)[NODE] = node

    async def open(self) -> None:
        """Find the files, and index those that have an index."""
        await _own_node(self).open()

    def __iter__(self) -> Iterator[Any]:
        return iter(_loader_of_samples(self))

    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(_loader_of_samples(self))

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError("These rows have no index. Iterate them, or pass them to a DataLoader.")

    def __repr__(self) -> str:
        return f"<IterableDataset: {_own_node(self).describe()}>"


_Chain.__name__ = "IterableDataset"  # Python's own errors, such as that of len(), show this name.


class Dataset(_Steps["Dataset"], Generic[T_co]):
    """Samples that can be read by index, in any order and by any worker.

    A subclass needs only ``__len__`` and ``__getitem__``, and gains all the steps.
    """

    def __iter__(self) -> Iterator[T_co]:
        if NODE in vars(self) and node_of(self).traits.is_async:
            yield from _loader_of_samples(self)
            return
        if is_own(type(self)) and NODE in vars(self) and _own_node(self).is_sized:
            # A map's own IndexError must not pass for the end.
            yield from (self[index] for index in range(len(self)))
            return
        # As for any sequence, the end is where indexing fails, so a subclass needs no length.
        for index in itertools.count():
            try:
                sample = self[index]
            except IndexError:
                return
            yield sample

    def __aiter__(self) -> AsyncIterator[T_co]:
        return aiter(_loader_of_samples(self))

    def __add__(self, other: Any) -> "Dataset":
        if type(self) is not ConcatDataset:
            return ConcatDataset([self, other])
        # Nested, a sum of some hundreds would overflow the stack.
        node = _own_node(self).plus(node_of(other))
        return cast(Dataset, dataset_over(node, ConcatDataset, [*self.datasets, other]))

    async def open(self) -> None:
        """Find and index the files, after which ``len()`` does not block. Later calls are free."""
        if NODE in vars(self):
            await _own_node(self).open()

    def __len__(self) -> int:
        if NODE not in vars(self):
            raise TypeError(f"{type(self).__name__} has no __len__. Define one, or pass a sampler.")
        return len(_own_node(self))

    def __getitem__(self, index: Any) -> T_co:
        """Read one sample, blocking. Where a step is ``async def``, await the result.

        A slice gives a ``Subset``, and reads nothing.
        """
        if NODE not in vars(self):
            raise TypeError(f"{type(self).__name__} has no __getitem__. Define one.")
        node = _own_node(self)
        if isinstance(index, slice) and is_own(type(self)) and node.is_sized:
            return cast(T_co, dataset_over(SliceNode(node, index), Subset, [self]))
        if not node.traits.is_async:
            return cast(T_co, read_one(node, index))
        if has_coroutines(node):
            return cast(T_co, read_one_async(node, index))
        return cast(T_co, run_blocking(read_one_async, node, index))

    @own_property
    def schema(self) -> dict[str, str]:
        """The type of each column of a reader's dataset, in words. Like ``len``, it opens it."""
        return _schema_of(_own_node(self))

    def __repr__(self) -> str:
        if not (is_own(type(self)) and NODE in vars(self)):
            return super().__repr__()
        return _repr_of(_own_node(self))

    @own_property
    def _repr_html_(self) -> Callable[[], str | None]:
        """The method through which a notebook shows the first samples of an open dataset."""
        return lambda: table_of(_own_node(self), repr(self)) if NODE in vars(self) else None


class _Reassignable(Dataset):
    """A dataset with a public attribute that is kept in its node, so a copy needs its own node."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update({**vars(self), NODE: copy.copy(_own_node(self))})
        return twin


class ArrayDataset(_Reassignable):
    """Rows of arrays of one length. A sample is a tuple with a row of each."""

    def __init__(self, *arrays: Any) -> None:
        arrays = tuple(one if is_lazy(one) else np.asarray(one) for one in arrays)
        lengths = [one.shape[0] if one.ndim else None for one in arrays]
        if len(set(lengths)) != 1 or None in lengths:
            raise ValueError(
                f"ArrayDataset needs one or more arrays of one length, but got lengths {lengths}."
            )
        vars(self)[NODE] = ArrayNode(arrays)

    @property
    def arrays(self) -> Any:
        return _own_node(self).arrays

    @arrays.setter
    def arrays(self, arrays: Sequence[Array]) -> None:
        vars(self).setdefault(NODE, ArrayNode(arrays)).arrays = arrays


class Subset(_Reassignable):
    """The samples of ``dataset`` at ``indices``, in that order.

    A shuffle keeps the dataset's blocks together, as remote and compressed data need.
    """

    def __init__(self, dataset: Any, indices: Sequence[Any] | Array) -> None:
        vars(self).update({NODE: SubsetNode(node_of(dataset), indices), _INPUTS: [dataset]})

    @property
    def dataset(self) -> Any:
        return vars(self)[_INPUTS][0]

    @property
    def indices(self) -> Any:
        return _own_node(self).keys

    @indices.setter
    def indices(self, indices: Sequence[Any] | Array) -> None:
        _own_node(self).set_keys(indices)


class ConcatDataset(Dataset):
    """Several datasets, one after another. ``a + b`` makes one too."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        if not (inputs := list(datasets)):
            raise ValueError("ConcatDataset needs at least one dataset.")
        vars(self).update({NODE: ConcatNode(list(map(node_of, inputs))), _INPUTS: inputs})

    @property
    def datasets(self) -> list[Any]:
        return list(vars(self)[_INPUTS])

    @property
    def cumulative_sizes(self) -> list[int]:
        return list(_own_node(self).cumulative_sizes())


def dataset(obj: Any) -> Any:
    """Give anything that can be loaded the steps of a ``Dataset`` or an ``IterableDataset``.

    That is a sequence or an iterable, a Hugging Face dataset, a pyarrow table or a DataFrame, or
    an HDF5 or Zarr array. ``DataLoader`` and ``mix`` do the same to what they are given.
    """
    is_ours = isinstance(obj, _Steps) and is_own(type(obj))
    return obj if is_ours else dataset_over(tree_of(obj))


def dataset_over(node: Node, kind: type[Dataset] = Dataset, inputs: Sequence[Any] = ()) -> Any:
    """Return the public dataset that reads a node. If that has an index, it is of this class."""
    if not node.traits.is_indexed:
        return _Chain(node)
    cover = object.__new__(kind)
    vars(cover).update({NODE: node, _INPUTS: inputs})
    return cover


def _with_step(data: _Steps[Kind], step: Callable[[Node], Node]) -> Kind:
    """Return a dataset with one more step, which is also added to the tree of its older states."""
    result, older = _of_kind(data, step(tree_of(data))), tree_before_version_4(data)
    if older is not None:
        vars(result)[OLDER_NODE] = step(older)
    return result


def _of_kind(_: _Steps[Kind], node: Node, *cover: Any) -> Kind:
    return cast(Kind, dataset_over(node, *cover))


def _sized(node: Node, step: str) -> Node:
    if not node.is_sized:
        raise TypeError(f"{step}() needs a dataset with __len__.")
    return node


def _loader_of_samples(data: Any) -> DataLoader:
    seed = seed_under_torch() if tree_of(data).traits.random_maps else 0
    return DataLoader(data, None, num_workers=0, seed=seed, world_size=1)


def _loader_at_open(
    node: Node, rows: int, collate_fn: Callable[[list[Any]], Any], *, in_workers: bool
) -> DataLoader:
    """Return the loader through which an eager filter reads, with the opening loader's workers."""
    opening = OPENING.get(None)
    options: dict[str, Any] = {"num_workers": 0}
    if in_workers:
        options = dict(opening.options) if opening else {}
    if opening and opening.tolerance == "any":
        options["on_error"] = "skip"  # The filter itself covers all but crashes and timeouts.
    return DataLoader(dataset_over(node), rows, collate_fn=collate_fn, world_size=1, **options)


def _own_node(dataset: object) -> Any:
    return vars(dataset)[NODE]


def _repr_of(node: Node) -> str:
    """Return the steps, and the length if that is known without I/O or the user's code."""
    if not node.is_open:
        return f"<Dataset, not open: {node.describe()}>"
    if not node.is_sized or length_is_users(node):
        return f"<Dataset: {node.describe()}>"
    return f"<Dataset of {counted(len(node), 'sample')}: {node.describe()}>"


def _schema_of(node: Node) -> dict[str, str]:
    """Return the type of each column in words. It opens the files."""
    leaves = [one for one in node.walk() if not one.parts]
    readers = file_nodes(node)
    if node.traits.steps or node.traits.is_packed or len(readers) < len(leaves):
        raise AttributeError(
            f"{node.describe()} has no schema: only a reader knows one, and a map may change it. "
            "Look at a sample, or at the schema before the map."
        )
    for reader in readers:
        reader.open_blocking()
    first, *others = (dict(reader.schema) for reader in readers)
    if any(other != first for other in others):
        raise AttributeError("These datasets have different schemas. Ask each of `.datasets`.")
    return first
