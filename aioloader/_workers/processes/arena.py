"""Shared memory for batches: one memfd, cut into slots that are used again and again.

A reused slot costs no page faults, which makes it ten times faster than a new one. A memfd is
not bound by the size of ``/dev/shm``, and leaves no file behind. Slots are sparse, so a large
capacity costs only addresses. It does count against ``ulimit -f``, so under that limit slots
start small, and once the file is full, batches travel through the workers' sockets instead.
"""

import logging
import mmap
from collections import deque
from dataclasses import dataclass

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader._base.mapping import Mapping, Window, file_size_limit, memfd_create

logger = logging.getLogger("aioloader")

_LEAST_CAPACITY = 64 << 20
_MOST_LENT = 256
"""Past this many slots in the consumer's hands, batches are copied out."""
_PAST_THE_END = 1 << 50
"""The offset of the slots that hold nothing. The file never grows this far."""
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23


@dataclass(eq=False)
class Slot:
    """A range of the arena that holds the results of one job."""

    offset: int
    memory: Mapping
    worker_id: int | None = None
    """The worker that wrote it last, whose page tables already cover it."""
    mapped: int = 0
    """The bytes that this process's page tables cover."""

    def map_pages(self, end: int) -> None:
        """Spare the consumer's loop the page faults of a first look."""
        if end > self.mapped:
            self.memory.advise(_MADV_POPULATE_READ, self.mapped, end - self.mapped)
            self.mapped = end

    def discard_pages(self) -> None:
        self.mapped = 0
        self.memory.advise(mmap.MADV_REMOVE, 0, self.memory.size)


class _SlotLease(Window):
    """Gives a slot back when the last view of it dies, on whichever thread that happens."""

    __slots__ = ("_arena",)
    owner: Slot

    def __init__(self, arena: "Arena", slot: Slot, size: int) -> None:
        super().__init__(slot.memory.address, size, slot)
        self._arena = arena

    def __del__(self) -> None:
        self._arena._returned.append(self.owner)


class Arena:
    """The parent's allocator of slots. It may outlive a pool, so that the next reuses its pages."""

    def __init__(self) -> None:
        self._file = open(memfd_create("aioloader-batches"), "rb+", buffering=0)  # noqa: SIM115
        self._end = 0
        self._capacity = _first_capacity()
        self._warned = False
        self._free: list[Slot] = []
        self._blank: list[Slot] = []
        self._returned: deque[Slot] = deque()
        self._lent = 0

    def fileno(self) -> int:
        return self._file.fileno()

    def expect(self, size: int) -> None:
        """Make later slots hold a job of this many bytes, with room to spare."""
        while self._capacity < 2 * size:
            self._capacity *= 2

    def take(self, worker_id: int, spare: int) -> Slot:
        """Return a free slot, and give up the pages of all but ``spare`` others."""
        self._collect()
        for small in [slot for slot in self._free if slot.memory.size < self._capacity]:
            self._free.remove(small)
            small.discard_pages()
        slot = next((one for one in reversed(self._free) if one.worker_id == worker_id), None)
        if slot is not None:
            self._free.remove(slot)
        else:
            slot = self._free.pop() if self._free else self._new_slot()
        while len(self._free) > spare:
            self._blank.append(self._free.pop(0))
            self._blank[-1].discard_pages()
        slot.worker_id = worker_id
        return slot

    def give_back(self, slot: Slot) -> None:
        self._free.append(slot)

    def lend(self, slot: Slot, size: int) -> Bytes:
        """Return a slot's first bytes. It is free again once no view of them is left."""
        self._lent += 1
        slot.map_pages(size)
        view: Bytes = np.asarray(_SlotLease(self, slot, size))
        return view if self._lent <= _MOST_LENT else view.copy()

    def close(self) -> None:
        """Free all but the slots that the consumer still holds."""
        self._collect()
        while self._free:
            self._free.pop().discard_pages()
        self._blank.clear()
        self._returned = deque(maxlen=0)
        self._file.close()

    def _collect(self) -> None:
        while self._returned:
            self._free.append(self._returned.popleft())
            self._lent -= 1

    def _new_slot(self) -> Slot:
        while self._blank:
            if (slot := self._blank.pop()).memory.size >= self._capacity:
                return slot
        limit = file_size_limit()
        if limit is not None and self._end + self._capacity > limit:
            return self._empty_slot(limit)
        offset, self._end = self._end, self._end + self._capacity
        self._file.truncate(self._end)
        return Slot(offset, Mapping(self.fileno(), self._capacity, offset))

    def _empty_slot(self, limit: int) -> Slot:
        """Return a slot too small for any result, so that its job replies through the socket."""
        if not self._warned:
            self._warned = True
            logger.warning(
                "`ulimit -f` limits shared memory to %s bytes, so batches that do not fit are "
                "copied through a socket, which is slower. Run `ulimit -f unlimited` before the "
                "script.",
                f"{limit:,}",
            )
        return Slot(_PAST_THE_END, Mapping(self.fileno(), 1, _PAST_THE_END))


def _first_capacity() -> int:
    """Return a size of slot at which ``ulimit -f`` has room for all that can be in use."""
    capacity, limit = _LEAST_CAPACITY, file_size_limit()
    while limit is not None and capacity > max(mmap.PAGESIZE, limit // (2 * _MOST_LENT)):
        capacity //= 2
    return capacity


class SlotView:
    """A worker's side of one slot."""

    def __init__(self, fd: int, offset: int, capacity: int) -> None:
        self._mapping = Mapping(fd, capacity, offset)
        self.memory = self._mapping.view()
        self._touched = 0

    def touch(self, end: int) -> None:
        """Map pages that are about to be written for the first time, all in one call."""
        if end > self._touched:
            self._mapping.advise(_MADV_POPULATE_WRITE, self._touched, end - self._touched)
            self._touched = end
