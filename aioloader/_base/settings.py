"""What a loader was asked for, checked once."""

import numbers
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The plain arguments of a ``DataLoader``, validated. Every worker gets a copy."""

    batch_size: int | None = 1
    drop_last: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    shard_by: str | None = None
    padded_sample: Any = None
    prefetch_factor: int = 2
    in_order: bool = True
    timeout: float | None = None
    concurrency: int = 64
    max_wait: float | None = None
    max_buffer_bytes: int = 1 << 30
    on_error: str = "raise"
    pad_last: bool = False
    shuffle_window: int | None = None
    has_sampler: bool = False
    only_collates: bool = False
    """Whether samples are batched by our own collation, and no function of the user's gets them."""
    fills_ranks: bool = False
    """Whether short ranks are filled even if unshuffled, for a trainer that gathers batches."""

    def __post_init__(self) -> None:
        least = {"seed": None, "rank": 0, "world_size": 1, "prefetch_factor": 1}
        least |= {"concurrency": 1, "max_buffer_bytes": 1}
        if self.batch_size is not None:
            least["batch_size"] = 1
        if isinstance(window := self.shuffle_window, float) and window.is_integer():
            object.__setattr__(self, "shuffle_window", int(window))  # 1e9 is welcome.
        if window is not None:
            least["shuffle_window"] = 1
        for name, bound in least.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), bound))
        for name in ("timeout", "max_wait"):
            _check_seconds(name, getattr(self, name))
        if not self.timeout:  # In torch, 0 means no limit.
            object.__setattr__(self, "timeout", None)
        if self.rank >= self.world_size:
            raise ValueError(f"rank={self.rank} must be below world_size={self.world_size}.")
        if self.shard_by not in (None, "row", "block"):
            raise ValueError(f'shard_by must be "row", "block" or None, not {self.shard_by!r}.')
        if self.on_error not in ("raise", "skip", "replace"):
            raise ValueError(
                f'on_error must be "raise", "skip" or "replace", not {self.on_error!r}.'
            )
        if self.batch_size is None and self.drop_last:
            raise ValueError("batch_size=None makes no batches, so it excludes drop_last.")
        if self.pad_last and (self.padded_sample is None or self.batch_size is None):
            raise ValueError(
                "pad_last=True fills the last batch to batch_size with padded_sample. Pass both."
            )
        if self.max_wait is not None and (self.drop_last or self.world_size > 1):
            raise ValueError(
                "max_wait cuts batches by the clock, so it excludes drop_last and world_size > 1."
            )

    @property
    def rows(self) -> int:
        """The samples in a full batch."""
        return self.batch_size or 1

    @property
    def wants_equal_batches(self) -> bool:
        """Whether the ranks' batches must have one size, even if the data is not shuffled."""
        return self.fills_ranks or self.padded_sample is not None

    def tolerance(self, *, is_share: bool) -> Literal["none", "repeatable", "any"]:
        """Return which failing samples are left out, where that changes the order after them.

        Ranks that walk the same samples must agree on them, unless each has its own share.
        """
        if not self.skips:
            return "none"
        return "any" if is_share or self.world_size == 1 else "repeatable"

    @property
    def skips(self) -> bool:
        """Whether a failing sample is left out, be it replaced or not."""
        return self.on_error != "raise"

    @property
    def replaces(self) -> bool:
        return self.on_error == "replace"

    @property
    def may_fill_steps(self) -> bool:
        """Whether a step whose samples all fail may have to borrow from another."""
        return self.replaces or (self.skips and (self.world_size > 1 or self.has_sampler))


class Opening(NamedTuple):
    """How a loader reads data while it opens its dataset, as an eager filter does."""

    tolerance: Literal["none", "repeatable", "any"]
    """Which failing samples are left out."""
    options: Mapping[str, Any]
    """The loader's arguments about its workers."""


OPENING: ContextVar[Opening] = ContextVar("aioloader.opening")


def whole_number(name: str, value: Any, least: int | None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}.")
    return int(value)


def _check_seconds(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"{name} must be None or a number of seconds from 0 up, not {value!r}.")
