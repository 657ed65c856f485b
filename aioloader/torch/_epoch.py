"""One pass over a sampler: what it has drawn, what was delivered, and how to draw it again."""

import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch

from aioloader._base.errors import StateError
from aioloader._pipeline.planning.reader import is_stateful, source_state
from aioloader.torch._rng_state import RngState
from aioloader.torch._samplers import is_stock

END: Any = object()


class EpochPosition(msgspec.Struct, forbid_unknown_fields=True):
    """A position in mid-epoch."""

    at_iter: dict[str, Any]
    """The ``RngState`` when the sampler's iterator was made."""
    at_first: dict[str, Any]
    """Those that had changed by its first draw."""
    position: int
    """Every batch before this one was delivered."""
    beyond: list[int]
    """So were these, with ``in_order=False``."""
    witness: int | None
    """A checksum of the last index before ``position``."""
    bookmark: dict[str, Any] | None
    """The sampler's own ``state_dict()`` after that index."""


class Epoch:
    """Batches are numbered from the epoch's start, also after a resume."""

    def __init__(self, sampler: Any, inputs: RngState) -> None:
        self._sampler = sampler
        self._inputs = inputs
        self._at_iter = inputs.read()
        self._at_first: dict[str, Any] | None = None
        self._last: tuple[Any, Any] = (None, bookmark_of(sampler))
        self._indices: Iterator[Any] = iter(sampler)
        self._keeps_place = self._last[1] is not None
        self._failed: int | None = None
        self._drawn: dict[int, tuple[Any, Any]] = {}
        self._beyond: set[int] = set()
        self.count = 0
        """How many indices are drawn."""
        self.position = 0
        self.delivered = 0
        """Since this pass began, which on a resume is not the epoch's start."""
        self.exhausted = False

    @property
    def done(self) -> bool:
        return self.exhausted and self.position == self.count

    def draw(self) -> Any:
        """Return the index of batch ``count - 1``, or ``END``."""
        if self._at_first is None:
            self._at_first = self._inputs.read()
        for index in () if self.exhausted else self._indices:
            number, self.count = self.count, self.count + 1
            self._drawn[number] = index, bookmark_of(self._sampler) if self._keeps_place else None
            if number not in self._beyond:
                return index
            self._advance()
        self.exhausted = True
        return END

    def deliver(self, number: int) -> None:
        self.delivered += 1
        self.pass_over(number)

    def fail(self, number: int) -> None:
        """Count an error in place of a batch. A state saved now tries that batch again."""
        self.delivered += 1
        self._failed = number

    def go_on(self) -> None:
        """Note that the consumer asks for more, and so does without a batch that failed."""
        if self._failed is not None:
            self.pass_over(self._failed)
            self._failed = None

    def pass_over(self, number: int) -> None:
        self._beyond.add(number)
        self._advance()

    def finish(self) -> None:
        """End the epoch of an ``IterableDataset``, whose sampler has no end."""
        self.exhausted, self.position = True, self.count

    def place(self) -> EpochPosition:
        at_first = self._at_first or self._inputs.read()
        changed = {name: one for name, one in at_first.items() if one != self._at_iter[name]}
        index, bookmark = self._last
        witness = None if is_stock(self._sampler) else _checksum(index)
        return EpochPosition(
            self._at_iter, changed, self.position, sorted(self._beyond), witness, bookmark
        )

    def skip_to(self, place: EpochPosition, *, verify: bool) -> None:
        """Draw again what was delivered. The ``RngState`` must have been ``place.at_iter``."""
        self._inputs.write(place.at_first)
        self._at_first = self._inputs.read()
        self.count = self.position = place.position
        self._beyond = set(place.beyond)
        if place.bookmark is not None and self._keeps_place:
            turn_to(self._sampler, place.bookmark)
            self._indices, self._last = iter(self._sampler), (None, place.bookmark)
        elif place.position:
            index = next(itertools.islice(self._indices, place.position - 1, None), END)
            if index is END or (verify and place.witness not in (None, _checksum(index))):
                raise StateError(
                    "The sampler does not repeat the order that the state was saved in. Give it "
                    "state_dict() and load_state_dict(), or start without the state."
                )
            self._last = index, None

    def peek(self) -> bool:
        """Make the sampler's next draw now, and tell whether there is one."""
        if self._at_first is None:
            self._at_first = self._inputs.read()
        ahead = list(itertools.islice(self._indices, 1))
        self._indices = itertools.chain(ahead, self._indices)
        return bool(ahead)

    def _advance(self) -> None:
        while self.position in self._beyond and self.position in self._drawn:
            self._beyond.remove(self.position)
            self._last = self._drawn.pop(self.position)
            self.position += 1


def _keeper(sampler: Any) -> Any:
    return next(filter(is_stateful, (sampler, getattr(sampler, "sampler", None))), None)


def bookmark_of(sampler: Any) -> dict[str, Any] | None:
    """Return the state of a sampler, or of the one that it batches, if it can save its own."""
    return source_state(_keeper(sampler))


def turn_to(sampler: Any, bookmark: dict[str, Any] | None) -> None:
    if bookmark is not None and (keeper := _keeper(sampler)) is not None:
        keeper.load_state_dict(copy.deepcopy(bookmark.get("state")))


def _checksum(index: Any) -> int | None:
    """Return ``None`` for keys that may look different in another process."""

    def plain(key: Any) -> Any:
        if isinstance(key, np.ndarray | np.generic | torch.Tensor):
            return key.tolist()
        raise TypeError

    try:
        return None if index is None else zlib.crc32(msgspec.json.encode(index, enc_hook=plain))
    except (TypeError, OverflowError):
        return None
