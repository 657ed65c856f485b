"""The order of each epoch under a chain of samplers, and the parts of a split."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from aioloader._order import Shuffle
from aioloader.mindspore import config
from aioloader.mindspore._orders import Order, Table
from aioloader.mindspore._random import buffered, twister
from aioloader.mindspore._samplers import DistributedSampler, Sampler

SPLIT_BUFFER = 10_000
"""The shuffle buffer behind MindSpore's ``split`` of anything but a bare source."""


def epochs(chain: Sequence[Sampler], table: Table) -> Iterator[Order]:
    """Yield the order of each epoch, for ever."""
    if table.pads and len(chain) > 1 and not isinstance(chain[-2], DistributedSampler):
        raise RuntimeError("With padded_sample, a child sampler must be a DistributedSampler.")
    sharders = [each for each in chain if isinstance(each, DistributedSampler)]
    if sharders and table.seed is None:
        table = replace(table, seed=sharders[0].seed)  # Ranks must agree on what they share out.
    settled = chain[: chain.index(sharders[0])] if sharders else ()
    starts_over = any(each._starts_over(table) for each in chain)
    for epoch in itertools.count(1):
        if epoch == 1 or starts_over:
            order = table.sequence()
            for each in chain:
                stays = each in settled and not each._starts_over(table)
                order = each._pick(order, table, 1 if stays else epoch)
        else:
            order = _stirred(order, chain, table, epoch)
        yield order


def _stirred(order: Order, chain: Sequence[Sampler], table: Table, epoch: int) -> Order:
    stirred = order
    for each in chain:
        stirred = each._stir(stirred, table, epoch)
    if stirred is order:
        return order
    # Written out, so that an order does not hold on to those of all earlier epochs.
    rows = np.empty(order.size, np.int32 if table.rows + table.pads < 2**31 else np.int64)
    for start in range(0, order.size, 1 << 20):
        rows[start : start + (1 << 20)] = stirred.part(start, start + (1 << 20))
    return Order.of(rows)


class Pin:
    """The seed that all parts of one split share, so they never overlap. First use fixes it.

    With no seed set it is a constant, so that all ranks and runs hold out the same rows.
    """

    def __init__(self) -> None:
        self._fixed: dict[None, int] = {}

    def seed(self, current: int | None) -> int:
        return self._fixed.setdefault(None, config._DEFAULT_SEED if current is None else current)


class Part(Sampler):
    """A fixed run of another chain's first epoch, mixed beforehand by ``mix``."""

    def __init__(
        self,
        whole: Sequence[Sampler],
        rows: range,
        mix: Literal["nothing", "permutation", "buffer"],
        pin: Pin,
    ) -> None:
        super().__init__()
        self._whole, self._rows, self._mix, self._pin = whole, rows, mix, pin
        if mix != "nothing" or any(each._mode is not Shuffle.FALSE for each in whole):
            self._mode = Shuffle.GLOBAL

    def _pick(self, order: Order, table: Table, epoch: int) -> Order:
        seed = self._pin.seed(table.seed)
        whole = next(epochs(self._whole, replace(table, seed=seed)))
        if self._mix == "permutation":
            whole = whole.permuted(seed)
        elif self._mix == "buffer":
            mixed = buffered(range(whole.size), SPLIT_BUFFER, twister(seed))
            whole = whole.through(whole.size, np.fromiter(mixed, np.int64).__getitem__)
        if self._rows.stop > whole.size:
            raise RuntimeError("The dataset has shrunk since it was split. Split it again.")
        part = whole.through(len(self._rows), lambda places: places + self._rows.start)
        if seed == table.seed or self._mode is Shuffle.FALSE:
            return part
        return part.permuted(table.seed_at(epoch))

    def _stir(self, order: Order, table: Table, epoch: int) -> Order:
        for each in self._whole:
            order = each._stir(order, table, epoch)
        return order.permuted(table.seed) if self._mix == "permutation" else order
