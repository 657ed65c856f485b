"""The checks on ``DataLoader``'s arguments that are not plain settings."""

from concurrent.futures import Executor
from typing import Any

from aioloader._data.user import is_async
from aioloader._order import BucketSampler, Shuffle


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
