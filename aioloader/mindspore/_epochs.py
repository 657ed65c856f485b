"""The order of each epoch under a chain of samplers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from aioloader.mindspore._orders import RowOrder, SamplingContext
from aioloader.mindspore._samplers import DistributedSampler, Sampler


def epochs(chain: Sequence[Sampler], context: SamplingContext) -> Iterator[RowOrder]:
    """Yield the order of each epoch, for ever."""
    if context.pads and len(chain) > 1 and not isinstance(chain[-2], DistributedSampler):
        raise RuntimeError("With padded_sample, a child sampler must be a DistributedSampler.")
    sharders = [each for each in chain if isinstance(each, DistributedSampler)]
    if sharders and context.seed is None:
        context = replace(
            context, seed=sharders[0].seed
        )  # Ranks must agree on what they share out.
    before_sharding = chain[: chain.index(sharders[0])] if sharders else ()
    starts_over = any(each._starts_over(context) for each in chain)
    for epoch in itertools.count(1):
        if epoch == 1 or starts_over:
            order = context.sequence()
            for each in chain:
                stays = each in before_sharding and not each._starts_over(context)
                order = each._pick(order, context, 1 if stays else epoch)
        else:
            order = _reshuffled(order, chain, context, epoch)
        yield order


def _reshuffled(
    order: RowOrder, chain: Sequence[Sampler], context: SamplingContext, epoch: int
) -> RowOrder:
    reshuffled = order
    for each in chain:
        reshuffled = each._reshuffle(reshuffled, context, epoch)
    if reshuffled is order:
        return order
    # Written out, so that an order does not hold on to those of all earlier epochs.
    rows = np.empty(order.size, np.int32 if context.rows + context.pads < 2**31 else np.int64)
    for start in range(0, order.size, 1 << 20):
        rows[start : start + (1 << 20)] = reshuffled.part(start, start + (1 << 20))
    return RowOrder.of(rows)
