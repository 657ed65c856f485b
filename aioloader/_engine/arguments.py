"""The checks on ``DataLoader``'s arguments that are not plain settings, and what they imply."""

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

from aioloader._base.settings import Settings
from aioloader._collate.collate import default_collate
from aioloader._collate.padding import PadCollate
from aioloader._data.node import Node
from aioloader._data.user import is_async
from aioloader._order import BucketSampler, Shuffle, is_ours


def shuffle_mode(shuffle: Any) -> Shuffle:
    if shuffle is None or shuffle in (False, True):
        return Shuffle.ADAPTIVE if shuffle else Shuffle.FALSE
    if not isinstance(shuffle, Shuffle):
        raise TypeError(f"shuffle must be True, False or an aioloader.Shuffle, not {shuffle!r}.")
    return shuffle


def check_conflicts(
    batch_size: int | None, shuffle: Shuffle, sampler: Any, batch_sampler: Any, drop_last: bool
) -> None:
    shuffles = shuffle is not Shuffle.FALSE
    if sampler is not None and shuffles:
        raise ValueError("sampler is mutually exclusive with shuffle: it sets the order itself.")
    if batch_sampler is not None and (
        batch_size != 1 or shuffles or sampler is not None or drop_last
    ):
        raise ValueError(
            "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last."
        )
    if isinstance(sampler, BucketSampler):
        raise ValueError("A BucketSampler makes whole batches. Pass it as batch_sampler.")
    for name, given in (("sampler", sampler), ("batch_sampler", batch_sampler)):
        if given is not None and not any(
            hasattr(given, method) for method in ("__iter__", "__aiter__", "__getitem__")
        ):
            raise TypeError(f"{name} must be iterable, but it is {given!r}.")


def check_against_dataset(
    node: Node, settings: Settings, shuffle: Shuffle, sampler: Any, batch_sampler: Any
) -> None:
    """Refuse the arguments that this data cannot follow, or would ignore."""
    traits, has_buckets = node.traits, type(batch_sampler) is BucketSampler
    order = sampler if batch_sampler is None or has_buckets else batch_sampler
    has_users_order = order is not None and not is_ours(sampler)
    if traits.is_indexed and not node.is_sized and not has_users_order:
        raise TypeError(f"{node.describe()} has no __len__. Define one, or pass a sampler.")
    if order is not None and not traits.is_indexed:
        raise ValueError(
            "Data with no index comes in its own order, so it takes no sampler, and no "
            "batch_sampler but a BucketSampler. A stream needs __getitem__ and __len__ for one."
        )
    if has_users_order and settings.world_size > 1:
        raise ValueError(
            "A sampler of your own may already shard, so it excludes world_size > 1. Shard "
            "in the sampler and leave rank and world_size out, or use one of aioloader's."
        )
    if traits.is_endless and not settings.in_order:
        raise ValueError(
            "Endless data has no end at which to save a state, so it needs in_order=True."
        )

    leaves = [one.traits for one in node.walk() if not one.parts]
    has_index = any(leaf.is_indexed for leaf in leaves)
    if shuffle is not Shuffle.FALSE and not (has_index or traits.streams_files):
        raise ValueError(
            "A stream comes in its own order, so it takes no shuffle. Give the dataset "
            "__getitem__ and __len__ to use that."
        )
    if shuffle in (Shuffle.GLOBAL, Shuffle.INFILE) and traits.streams_files:
        raise ValueError(
            f"Shuffle.{shuffle.name} needs an index of the rows, which stream=True does not "
            "make. Leave stream=True out, or pass shuffle=True or Shuffle.FILES."
        )
    has_windows = has_index or (traits.streams_files and shuffle is not Shuffle.FILES)
    is_unshuffled_stream = not has_index and shuffle is Shuffle.FALSE and not has_buckets
    if settings.shuffle_window is not None and (not has_windows or is_unshuffled_stream):
        raise ValueError(
            "shuffle_window would do nothing here. A stream of files has windows only under "
            "shuffle=True, and a stream of your own has none."
        )

    # A plain stream gives each sample as it comes. All else regroups them, or never has to wait.
    is_plain_stream = not (has_index or has_buckets or traits.regroups)
    if settings.max_wait is not None and not (is_plain_stream or has_users_order):
        raise ValueError(
            "max_wait is for streams, with maps and filters at most. An indexed dataset never "
            "has to wait, and a pack, a mix or a bucket cannot be cut short."
        )
    if has_users_order and settings.shard_by is not None:
        raise ValueError("A sampler of your own decides each rank's share, so leave shard_by out.")
    if settings.shard_by == "block" and not can_share(node):
        raise ValueError(
            "Every rank must read all of a stream of your own, or of the rows before this take(), "
            'so this data takes no shard_by="block".'
        )
    is_cut_short = traits.regroups and not traits.is_endless and _has_known_length(node)
    never_fills = has_users_order or (
        reads_own_share(node, settings) and not is_cut_short and not traits.is_indexed
    )
    if settings.padded_sample is not None and never_fills and not settings.pad_last:
        raise ValueError(
            "padded_sample fills short ranks, but this data is never evened out between "
            "ranks. Leave it out, or pass pad_last=True to fill the last batch."
        )


def _has_known_length(node: Node) -> bool:
    try:
        node.rows_in_a_pass()
    except TypeError:
        return False
    return True


def can_share(node: Node) -> bool:
    """Return whether each rank could read a share of this data, and nothing else."""
    if node.traits.is_indexed:
        return True
    from aioloader._data.take import takes_only_from_endless_data

    return not node.traits.reads_users_iterable and takes_only_from_endless_data(node)


def reads_own_share(node: Node, settings: Settings) -> bool:
    """Return whether each rank reads, mixes and packs its own share of data with no index."""
    if settings.shard_by is not None:
        return settings.shard_by == "block"
    return node.traits.streams_files and can_share(node)


def check_callables(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and (not callable(function) or is_async(function)):
            raise TypeError(f"{name} must be a plain function, not {function!r}.")


def check_executor(executor: object, worker_init_fn: object) -> None:
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if worker_init_fn is not None:
        raise ValueError("worker_init_fn is for our own pool. Use the executor's initializer.")


_FEW_ROWS = 4096
"""An epoch of this many gathered rows takes less time than a pool takes to start."""


def pool_pays(node: Node) -> bool:
    """Tell whether there is enough work on this node's batches to start a pool for."""
    traits = node.traits
    is_copied = traits.gathers and not traits.is_cached
    few = is_copied and node.is_sized and node.is_open and len(node) <= _FEW_ROWS
    reads_files = traits.is_stored and not traits.is_async
    return (traits.needs_workers or traits.has_block_work or reads_files) and not few


def only_copies(node: Node) -> bool:
    """Tell whether a batch is made by copying from files or arrays, which threads do at once."""
    traits = node.traits
    if traits.needs_workers:
        return False
    # The maps below a pack have all run by the time that its rows are cut.
    return (traits.gathers or traits.is_stored) and (traits.is_packed or not traits.runs_users_code)


def only_reads_caches(node: Node) -> bool:
    """Tell whether all samples come straight from caches, which once whole need no workers."""
    if not (node.traits.is_cached and node.traits.gathers):
        return False
    return node.token_source() is not None or all(map(only_reads_caches, node.parts))


def runs_users_functions(functions: Iterable[object]) -> bool:
    """Tell whether any of a loader's functions is not just our own collation."""
    return not all(map(_is_our_collation, functions))


def depends_on_script(node: Node, functions: Iterable[object]) -> bool:
    """Tell whether workers run the user's code or read the user's objects, which may change."""
    if node.traits.runs_users_code or runs_users_functions(functions):
        return True
    return any(leaf.identity().contents is not None for leaf in _leaves(node))


def _is_our_collation(function: object) -> bool:
    return function in (None, default_collate) or type(function) is PadCollate


def _leaves(node: Node) -> list[Node]:
    return [one for one in node.walk() if not one.parts]
