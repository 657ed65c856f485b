"""One pass over a sampler: what it has drawn, what was delivered, and how to draw it again."""

import itertools
import zlib
from typing import Any

import msgspec
import numpy as np
import torch

from aioloader._base.errors import StateError
from aioloader.torch._rng_state import RngState
from aioloader.torch._samplers import SamplerPass, SamplerState, is_stock, sampler_state

END: Any = object()


class EpochPosition(msgspec.Struct, forbid_unknown_fields=True):
    """A position in mid-epoch. The stored names of its fields are part of the state's format."""

    at_iter: dict[str, Any]
    """The values of the ``RngState`` when the sampler's iterator was made."""
    position: int
    """Every batch before this one was delivered."""
    beyond: list[int]
    """The later batches that were delivered too, with ``in_order=False``."""
    index_checksum: int | None = msgspec.field(name="witness")
    """A checksum of the last index before ``position``."""
    sampler_state: SamplerState | None = msgspec.field(name="bookmark")
    """The sampler's own state after that index."""
    at_first: dict[str, Any] = {}
    """The values that had changed by the first draw. ``torch.distributed.checkpoint`` stored no
    key for an empty dict in versions 1 and 2."""


class Epoch:
    """Draws an epoch's indices, and tracks which of their batches the consumer has received.

    Batches are numbered from the epoch's start, also after a resume. One thread at a time uses it.
    """

    def __init__(self, sampler: Any, rng: RngState) -> None:
        self._sampler = sampler
        self._rng = rng
        self._at_iter = rng.read()
        self._at_first: dict[str, Any] | None = None
        self._last: tuple[Any, SamplerState | None] = (None, sampler_state(sampler))
        """The last index before ``position``, and the sampler's state after it."""
        self._pass = SamplerPass(sampler)
        self._indices = self._pass.indices
        self._failed: int | None = None
        self._drawn: dict[int, tuple[Any, SamplerState | None]] = {}
        self._beyond: set[int] = set()
        self.count = 0
        """How many indices are drawn."""
        self.position = 0
        """Every batch before this one was delivered or passed over."""
        self.delivered = 0
        """How many batches this pass has delivered, not counting those before a resume."""
        self.exhausted = False

    @property
    def done(self) -> bool:
        return self.exhausted and self.position == self.count

    def draw(self) -> Any:
        """Return the index of batch ``count - 1``, or ``END``."""
        if self._at_first is None:
            self._at_first = self._rng.read()
        for index in () if self.exhausted else self._indices:
            number, self.count = self.count, self.count + 1
            self._drawn[number] = index, self._pass.state()
            if number not in self._beyond:
                return index
            self._advance()
        self.exhausted = True
        return END

    def index_of(self, number: int) -> Any:
        """Return the index of a batch that is drawn and not yet delivered."""
        return self._drawn[number][0]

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

    def save(self) -> EpochPosition:
        at_first = self._at_first or self._rng.read()
        changed = {name: one for name, one in at_first.items() if one != self._at_iter[name]}
        index, state = self._last
        checksum = None if is_stock(self._sampler) else _checksum(index)
        beyond = sorted(self._beyond)
        return EpochPosition(self._at_iter, self.position, beyond, checksum, state, changed)

    def skip_to(self, saved: EpochPosition, *, verify: bool) -> None:
        """Go on from a position, by the sampler's own state or by drawing its indices again.

        The ``RngState`` must have been ``saved.at_iter`` when this epoch was made.
        """
        state = saved.sampler_state or {}
        loads = "iterator" in state or (bool(state) and self._last[1] is not None)
        if loads:
            self._rng.write(saved.at_iter)
            self._pass, self._last = SamplerPass(self._sampler, state), (None, state)
            self._indices = self._pass.indices
        self._rng.write(saved.at_first)
        self._at_first = self._rng.read()
        self.count = self.position = saved.position
        self._beyond = set(saved.beyond)
        if saved.position and not loads:
            index = next(itertools.islice(self._indices, saved.position - 1, None), END)
            if index is END or (verify and saved.index_checksum not in (None, _checksum(index))):
                raise StateError(
                    "The sampler does not repeat the order that the state was saved in. Give it "
                    "state_dict() and load_state_dict(), or start without the state."
                )
            self._last = index, None

    def peek(self) -> bool:
        """Make the sampler's next draw now, and tell whether there is one."""
        if self._at_first is None:
            self._at_first = self._rng.read()
        ahead = list(itertools.islice(self._indices, 1))
        self._indices = itertools.chain(ahead, self._indices)
        return bool(ahead)

    def _advance(self) -> None:
        while self.position in self._beyond and self.position in self._drawn:
            self._beyond.remove(self.position)
            self._last = self._drawn.pop(self.position)
            self.position += 1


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
