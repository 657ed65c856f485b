"""The order of each epoch under a chain of samplers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from aioloader.mindspore._orders import Order, Table
from aioloader.mindspore._samplers import DistributedSampler, Sampler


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
