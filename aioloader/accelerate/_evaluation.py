"""The evaluation loader for Accelerate, under which gathering gives each sample once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aioloader._collate.collate import default_collate
from aioloader._dataset_parts import has_index, keep_documents_apart
from aioloader._loader import DataLoader
from aioloader.accelerate._prepared import (
    PreparedLoader,
    batch_size_per_rank,
    picked,
    processes_per_model,
    with_defaults,
)


def eval_loader(accelerator: Any, dataset: Any, batch_size: int = 1, **options: Any) -> DataLoader:
    """Return a loader under which ``gather_for_metrics`` gives each sample once, in order.

    Each rank reads only its own samples of indexed data. Of packed data or a stream, each reads
    them all and collates its own. The other arguments are those of ``aioloader.DataLoader``.
    """
    return EvalLoader(accelerator, dataset, batch_size, options, keeps_batches=False)


class Step(NamedTuple):
    """One rank's part of a step: its keys, its samples or its batch."""

    part: Any
    real: int
    """How many of all ranks' samples are not repeats. In the order of the ranks, they lead."""


@dataclass(frozen=True)
class Share:
    """One rank's consecutive part of each global batch, so that gathering restores the order."""

    rank: int
    world_size: int
    batch_size: int
    keeps_batches: bool
    """Whether a batch must be all real samples or all repeats, so that its mean can be used."""

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world_size

    def steps(self, items: Sequence[Any]) -> list[Step]:
        """Return the steps of a global batch. In each, all ranks have as many items.

        A short global batch wraps round. To keep batches, it takes up to two steps: one for its
        full batches, and one in which every rank has the rest.
        """
        size, count = self.batch_size, len(items)
        if self.world_size > 1 and not self.keeps_batches:
            places = range(self.rank * size, (self.rank + 1) * size)
            return [Step([items[place % count] for place in places], count)]
        full, rest = divmod(count, size)
        steps = []
        if full:
            start = (self.rank % full) * size  # The ranks beyond the full batches repeat one.
            steps.append(Step(list(items[start : start + size]), full * size))
        if rest:
            steps.append(Step(list(items[-rest:]), rest))
        return steps

    def collate(self, collate_fn: Callable[[Any], Any], samples: Sequence[Any]) -> list[Step]:
        return [Step(collate_fn(part), real) for part, real in self.steps(samples)]


@dataclass(frozen=True)
class _ShareSampler:
    """The batch sampler of one rank's share of indexed data."""

    dataset: Any
    share: Share

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.share.global_size)
        if rest == 0:
            return whole
        return whole + len(self.share.steps(range(rest)))

    def __iter__(self) -> Iterator[list[int]]:
        return (step.part for step in self.steps())

    def steps(self) -> Iterator[Step]:
        indices, size = range(len(self.dataset)), self.share.global_size
        for start in indices[::size]:
            yield from self.share.steps(indices[start : start + size])


class EvalLoader(PreparedLoader):
    """Gives each rank its ``Share`` of every global batch, and knows which samples are repeats.

    Indexed data is shared out by a batch sampler, so a rank reads only its own samples. Other data
    cannot be, so every rank reads whole global batches, and its ``collate_fn`` picks its share.
    """

    def __init__(
        self,
        accelerator: Any,
        dataset: Any,
        batch_size: int,
        options: dict[str, Any],
        *,
        keeps_batches: bool,
    ) -> None:
        _check_options(options)
        options = with_defaults(accelerator, options)
        rank, world_size = options.pop("rank"), options.pop("world_size")
        batch_size = batch_size_per_rank(accelerator, batch_size, world_size)
        self.share = share = Share(rank, world_size, batch_size, keeps_batches)
        is_sharded_model = processes_per_model(accelerator) > 1
        self._group = accelerator.num_processes // world_size if is_sharded_model else 1
        """How many neighbouring processes take the same batches."""
        self._given_collate_fn: Callable[[Any], Any] | None = options.get("collate_fn")
        self._keys: _ShareSampler | None = None
        """The batch sampler, if the data is indexed."""
        if has_index(dataset):
            self._keys = _ShareSampler(dataset, share)
            super().__init__(dataset, batch_sampler=self._keys, **options)
        else:
            collate_fn = options.pop("collate_fn", None) or default_collate
            options["collate_fn"] = functools.partial(share.collate, collate_fn)
            super().__init__(dataset, share.global_size, world_size=1, **options)
        if self._controls.is_endless:
            raise ValueError(
                "A mix or repeated data is endless, so it cannot be evaluated. Evaluate each "
                "source, or its first rows with take(rows)."
            )
        self._attach(accelerator, even_batches=False)  # Its steps are even already.

    @property
    def batch_size(self) -> int:
        return self.share.batch_size

    @property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        return self._given_collate_fn

    def __iter__(self) -> Any:
        self.set_epoch(0)  # Every evaluation makes the same random draws.
        # Accelerate's own gathering has a copy from each process of a group.
        with self._reporting(), self._gathering(stands_in=self._group > 1):
            steps = self._steps()
            step = next(steps, None)
            while step is not None:
                following = next(steps, None)  # Only looking ahead tells the last step.
                self.end_of_dataloader = following is None
                self.remainder = step.real % self.share.global_size
                yield self._checked(step.part)
                step = following

    def _without_repeats(self, values: Any) -> Any:
        if self._group > 1:
            # Keep the values of the first process of each group.
            per_process = len(values) // self.accelerator.num_processes
            kept = [
                place for place in range(len(values)) if (place // per_process) % self._group == 0
            ]
            values = picked(values, kept)
        return values[: self.remainder] if self.remainder else values

    def _steps(self) -> Iterator[Step]:
        results = super().__iter__()
        if self._keys is None:
            # The loader saw a list of steps, and so did not finish their batches as packed ones.
            finish = functools.partial(keep_documents_apart, self.dataset)
            return (Step(finish(batch), real) for steps in results for batch, real in steps)
        pairs = zip(results, self._keys.steps(), strict=True)
        return (Step(batch, keys.real) for batch, keys in pairs)


def _check_options(options: dict[str, Any]) -> None:
    """Raise ``ValueError`` for an option that would change which samples come, or their order."""
    orders = ("shuffle", "sampler", "batch_sampler")
    for name in (*orders, "drop_last", "batch_map", "padded_sample", "max_wait"):
        if options.get(name):
            raise ValueError(f"eval_loader reads each sample once, in order: omit {name}.")
    if options.get("on_error", "raise") != "raise" or not options.get("in_order", True):
        raise ValueError("eval_loader can neither skip samples nor deliver them out of order.")
