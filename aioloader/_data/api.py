"""The public classes of indexed datasets. Each of ours is a thin cover over a ``Node``.

Users subclass these, and may give their attributes any name. So the classes have no private
members, and keep their own data in the instance's ``__dict__`` under keys that are not
identifiers.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, cast

import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.errors import counted
from aioloader._data.display import table_of
from aioloader._data.files import file_nodes
from aioloader._data.filtering import FilterNode
from aioloader._data.lazy_arrays import is_lazy
from aioloader._data.maps import mapped, mapped_many
from aioloader._data.node import Node
from aioloader._data.reading import read_one, read_one_async
from aioloader._data.routing import ConcatNode, SliceNode, SubsetNode
from aioloader._data.user import (
    ArrayNode,
    SubclassAdapter,
    is_async,
    is_indexed,
    length_is_users,
    node_for_object,
)

if TYPE_CHECKING:
    from os import PathLike

    from typing_extensions import TypeVar

    from aioloader._data.composed import ComposedDataset
    from aioloader._storage.cache.api import Cache

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    T_co = TypeVar("T_co", covariant=True)

_NODE = "aioloader.node"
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


class Dataset(Generic[T_co]):
    """Samples that can be read by index, in any order and by any worker.

    A subclass needs only ``__len__`` and ``__getitem__``, and gains the methods below. Each of
    those returns a new dataset and reads nothing.
    """

    def map(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Apply ``fn(sample)`` in the workers, or on the caller's loop if it is ``async def``."""
        return dataset_over(mapped(node_of(self), fn))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "Dataset":
        """Apply ``fn(sample, rng)``, with a generator keyed on the seed, epoch and sample."""
        return dataset_over(mapped(node_of(self), fn, random=True))

    def map_many(self, fn: Callable[[list[Any]], Iterable[Any]]) -> "Dataset":
        """Apply ``fn`` to a list of samples at a time, in the workers. It returns as many.

        If it is ``async def``, one coroutine is awaited for each batch, on the caller's loop.
        After a failure the samples are tried singly, so that the error names one of them.
        """
        return dataset_over(mapped_many(node_of(self), fn))

    def cache(
        self, cache: "Cache | str | PathLike[str] | None" = None, *, key: str | None = None
    ) -> "Dataset":
        """Compute these samples once, a block at a time, and read them from disk afterwards.

        Args:
            cache: A ``Cache``, or a folder that is bounded only by its disk. Other runs and ranks
                reuse the samples there. ``None`` keeps them for this dataset's life.
            key: Stands for the maps in place of their code. Change it when their results change.
        """
        from aioloader._data.cache import cached

        return dataset_over(cached(node_of(self), cache, key))

    def pack(
        self,
        length: int,
        *,
        columns: Sequence[str] | None = None,
        split: bool = True,
        pad: Mapping[str, Any] | None = None,
    ) -> "ComposedDataset":
        """Pack samples into rows of exactly ``length``, with ``position_ids`` and ``segment_ids``.

        Tokens that a sample's ``attention_mask`` hides are left out.

        Args:
            length: The tokens in a row.
            columns: The per-token columns. By default they are all arrays and lists of numbers
                but ``attention_mask``, and a bare one is ``input_ids``. Others are left out,
                but a class label or an image is refused unless this is given.
            split: Join the samples and cut them anywhere. ``False`` keeps each one whole.
            pad: Fill values by column. They are 0 by default, and -100 for ``labels``.
        """
        from aioloader._data.composed import packed

        return packed(node_of(self), length, columns, split, pad)

    def filter(
        self, fn: Callable[[Any], Any], *, columns: Sequence[str] | None = None
    ) -> "Dataset":
        """Keep the samples where ``fn(sample)`` is true. It runs once, in order, at open.

        With ``columns``, ``fn`` sees only those, and a file's other columns are not decoded.
        """
        return dataset_over(FilterNode(node_of(self), fn, columns), Subset, [self])

    def __add__(self, other: Any) -> "Dataset":
        # Nested, a sum of some hundreds would overflow the stack.
        return ConcatDataset([*(self.datasets if type(self) is ConcatDataset else [self]), other])

    async def open(self) -> None:
        """Find and index the files, after which ``len()`` does not block. Later calls are free."""
        if _NODE in vars(self):
            await _own_node(self).open()

    def __len__(self) -> int:
        if _NODE not in vars(self):
            raise TypeError(f"{type(self).__name__} has no __len__. Define one, or pass a sampler.")
        return len(_own_node(self))

    def __getitem__(self, index: Any) -> T_co:
        """Read one sample, blocking. Where a step is ``async def``, await the result.

        A slice gives a ``Subset``, and reads nothing.
        """
        if _NODE not in vars(self):
            raise TypeError(f"{type(self).__name__} has no __getitem__. Define one.")
        node = _own_node(self)
        if isinstance(index, slice) and is_own(type(self)) and node.is_sized:
            return cast(T_co, dataset_over(SliceNode(node, index), Subset, [self]))
        return cast(T_co, (read_one_async if node.traits.is_async else read_one)(node, index))

    @own_property
    def schema(self) -> dict[str, str]:
        """The type of each column of a reader's dataset, in words. Like ``len``, it opens it."""
        return _schema_of(_own_node(self))

    def __repr__(self) -> str:
        if not (is_own(type(self)) and _NODE in vars(self)):
            return super().__repr__()
        return _repr_of(_own_node(self))

    @own_property
    def _repr_html_(self) -> Callable[[], str | None]:
        """The method through which a notebook shows the first samples of an open dataset."""
        return lambda: table_of(_own_node(self), repr(self)) if _NODE in vars(self) else None


class _Reassignable(Dataset):
    """A dataset with a public attribute that is kept in its node, so a copy needs its own node."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update({**vars(self), _NODE: copy.copy(_own_node(self))})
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
        vars(self)[_NODE] = ArrayNode(arrays)

    @property
    def arrays(self) -> Any:
        return _own_node(self).arrays

    @arrays.setter
    def arrays(self, arrays: Sequence[Array]) -> None:
        vars(self).setdefault(_NODE, ArrayNode(arrays)).arrays = arrays


class Subset(_Reassignable):
    """The samples of ``dataset`` at ``indices``, in that order.

    A shuffle keeps the dataset's blocks together, as remote and compressed data need.
    """

    def __init__(self, dataset: Any, indices: Sequence[Any] | Array) -> None:
        vars(self).update({_NODE: SubsetNode(node_of(dataset), indices), _INPUTS: [dataset]})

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
        vars(self).update({_NODE: ConcatNode(list(map(node_of, inputs))), _INPUTS: inputs})

    @property
    def datasets(self) -> list[Any]:
        return list(vars(self)[_INPUTS])

    @property
    def cumulative_sizes(self) -> list[int]:
        return list(_own_node(self).cumulative_sizes())


def dataset_over(node: Node, kind: type[Dataset] = Dataset, inputs: Sequence[Any] = ()) -> Dataset:
    """Return a public dataset of this class that reads ``node``."""
    dataset = object.__new__(kind)
    vars(dataset).update({_NODE: node, _INPUTS: inputs})
    return dataset


def node_of(dataset: Any) -> Node:
    """Return the node that reads one of our datasets, or any object with ``__getitem__``."""
    kind, ours = type(dataset), isinstance(dataset, Dataset)
    reads_itself = hasattr(kind, "__getitems__") or not ours or _overrides(kind, "__getitem__")
    if not reads_itself and _NODE in vars(dataset):
        node: Node = _own_node(dataset)
        adapts = _overrides(kind, "__len__") or _overrides(kind, "open")
        return SubclassAdapter(dataset, node) if adapts else node
    if not is_indexed(dataset):
        raise TypeError(f"A {kind.__name__} cannot be read by index: it needs __getitem__.")
    if not ours:
        return node_for_object(dataset, sized=hasattr(kind, "__len__"), opens=False)
    sized = _overrides(kind, "__len__") or _NODE in vars(dataset)
    return node_for_object(dataset, sized=sized, opens=is_async(dataset.open))


def _own_node(dataset: Dataset) -> Any:
    return vars(dataset)[_NODE]


def _overrides(kind: type, method: str) -> bool:
    return getattr(kind, method) is not getattr(Dataset, method)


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
