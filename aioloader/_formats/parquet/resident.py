"""Decoded row groups that are in memory, seen as one array so that one call gathers from all."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.mapping import Window
from aioloader._base.native import find_runs
from aioloader._formats.parquet.records import ColumnPlan, Segment

MAX_COPIED_BYTES = 160 << 20


class LoadedGroup(NamedTuple):
    """One row group's entry in the cache, as a memory map or a copy."""

    content: Bytes
    is_mapped: bool
    first_row: int
    segments: list[Segment]


class Segments(NamedTuple):
    """The resident segments, as arrays of one length, in the order of their rows."""

    first_row: Indices
    end_row: Indices
    table: Indices
    """The address of the segment's first record."""
    entry: Indices
    """The address of its row group's entry."""
    entry_bytes: Indices
    is_mapped: Indices
    plan: Indices
    group: Indices


class ResidentGroups:
    """A set of row groups in memory. It never changes, so threads read it with no lock."""

    def __init__(
        self, groups: dict[int, LoadedGroup], segments: Segments, plans: list[ColumnPlan]
    ) -> None:
        self.groups = groups
        """The oldest comes first."""
        self.segments, self.plans = segments, plans
        self.has_maps = bool(segments.is_mapped.any())
        self.address = int(segments.entry.min()) if groups else 0
        size = int((segments.entry + segments.entry_bytes).max(initial=0)) - self.address
        window = Window(self.address, size, groups, writable=False)
        self.memory: Bytes = np.asarray(window) if groups else np.zeros(0, np.uint8)
        """From the lowest entry to the end of the highest. The gaps must never be touched."""
        # The even runs are the rows before, between and after the segments.
        self._ends = np.stack([segments.first_row, segments.end_row], 1).reshape(-1)

    @classmethod
    def empty(cls) -> Self:
        return cls({}, Segments(*np.zeros((len(Segments._fields), 0), np.int64)), [])

    def locate(self, indices: Indices) -> tuple[Indices, Array]:
        """Return the segment that each row is in, and which rows are in none."""
        runs = find_runs(self._ends, indices)
        return runs >> 1, runs & 1 == 0

    def adding(self, new: Mapping[int, LoadedGroup], max_bytes: int) -> Self:
        """Return the set with these row groups added, less the oldest that leave no room."""
        kept, total, copied = dict[int, LoadedGroup](), 0, 0
        older = (pair for pair in reversed(self.groups.items()) if pair[0] not in new)
        for group, loaded in itertools.chain(new.items(), older):
            total += len(loaded.content)
            copied += 0 if loaded.is_mapped else len(loaded.content)
            if group not in new and (total > max_bytes or copied > MAX_COPIED_BYTES):
                break
            kept[group] = loaded
        plans, added = {plan: number for number, plan in enumerate(self.plans)}, []
        for group, (content, is_mapped, row, segments) in new.items():
            at = content.ctypes.data
            for rows, table, plan in segments:
                number = plans.setdefault(plan, len(plans))
                added.append(
                    (row, row + rows, at + table, at, len(content), is_mapped, number, group)
                )
                row += rows
        gone = [*new, *(self.groups.keys() - kept.keys())]
        staying = np.array(self.segments)[:, ~np.isin(self.segments.group, gone)]
        every = np.concatenate([staying, np.array(added, np.int64).T], axis=1)
        ordered = Segments(*every.take(every[0].argsort(kind="stable"), axis=1))
        # Plans that are no longer in use are dropped, and the rest numbered again.
        used = np.bincount(ordered.plan, minlength=len(plans)) > 0
        ordered = ordered._replace(plan=(used.cumsum() - 1)[ordered.plan])
        in_use = list(itertools.compress(plans, used))
        return type(self)(dict(reversed(kept.items())), ordered, in_use)
