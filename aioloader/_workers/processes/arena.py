"""The transport of the Linux pool: a socket to each worker, and shared memory for its batches.

The memory is one memfd, cut into slots that are used again and again. A reused slot costs no page
faults, which makes it ten times faster than a new one. A memfd is not bound by the size of
``/dev/shm``, and leaves no file behind. Slots are sparse, so a large capacity costs only addresses.
"""

import contextlib
import io
import mmap
import socket
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader._base.mapping import Mapping, Window, memfd_create
from aioloader._base.processes import Channel
from aioloader._base.work import CELL_BYTES, Progress

_LEAST_CAPACITY = 64 << 20
_MOST_LENT = 256
"""Past this many slots in the consumer's hands, batches are copied out."""
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23


def progress_in(fd: int) -> Progress:
    return Progress(Mapping(fd, CELL_BYTES).view().data)


class SocketConnection(Channel):
    """A ``Connection`` over a pair of sockets. The worker's progress is in a memfd of its own."""

    def __init__(
        self, arena: int, receive: Callable[[int, bytes], None], hung_up: Callable[[], None]
    ) -> None:
        with contextlib.ExitStack() as stack:
            cells = stack.enter_context(open(memfd_create("aioloader-progress"), "wb"))
            cells.truncate(CELL_BYTES)
            self.progress = progress_in(cells.fileno())
            ours, theirs = socket.socketpair()
            stack.enter_context(theirs)
            super().__init__(ours, receive, hung_up)
            self._fds = (theirs.fileno(), arena, cells.fileno())
            self._workers_ends = stack.pop_all()

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[tuple[int, int, int]]:
        """Yield the worker's socket, arena and progress. Afterwards they are the worker's alone."""
        with self._workers_ends:
            yield self._fds


@dataclass(eq=False)
class Slot:
    """A range of the arena that holds the results of one job."""

    arena: "Arena"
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

    __slots__ = ()
    owner: Slot

    def __del__(self) -> None:
        self.owner.arena._returned.append(self.owner)


class Arena:
    """A ``Transport`` that lends slots of shared memory, on the engine's thread.

    A slot is free, then taken for a job, then lent to the consumer as the memory behind a batch's
    arrays, and free again when the last of those dies. A free slot whose pages were given back to
    the kernel is blank. An arena may outlive a pool, so that the next one reuses its pages.
    """

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._end = 0
        self._capacity = _LEAST_CAPACITY
        self._free: list[Slot] = []
        self._blank: list[Slot] = []
        self._returned: deque[Slot] = deque()
        """Slots that the consumer has let go of. Any thread may append to it."""
        self._lent = 0

    def connect(
        self, receive: Callable[[int, bytes], None], hung_up: Callable[[], None]
    ) -> SocketConnection:
        return SocketConnection(self._opened().fileno(), receive, hung_up)

    def take(self, worker_id: int, spare: int) -> Slot:
        """Return a free slot, and give up the pages of all but ``spare`` others."""
        self._collect()
        for small in [slot for slot in self._free if slot.memory.size < self._capacity]:
            self._free.remove(small)
            small.discard_pages()
        slot = self._pick_slot(worker_id)
        slot.worker_id = worker_id
        while len(self._free) > spare:
            oldest = self._free.pop(0)
            oldest.discard_pages()
            self._blank.append(oldest)
        return slot

    def give_back(self, slot: Slot) -> None:
        self._free.append(slot)

    def expect(self, size: int) -> None:
        """Make later slots hold a job of this many bytes, with room to spare."""
        # To grow is to give up every slot's pages, so it waits until little room is left.
        if self._capacity > 1.25 * size:
            return
        while self._capacity < 2 * size:
            self._capacity *= 2

    def lend(self, slot: Slot, size: int) -> Bytes:
        """Return a slot's first bytes. It is free again once no view of them is left."""
        self._lent += 1
        slot.map_pages(size)
        view: Bytes = np.asarray(_SlotLease(slot.memory.address, size, slot))
        return view if self._lent <= _MOST_LENT else view.copy()

    def close(self) -> None:
        """Free all but the slots that the consumer still holds."""
        self._collect()
        while self._free:
            self._free.pop().discard_pages()
        self._blank.clear()
        self._returned = deque(maxlen=0)  # Slots that come back later are dropped, and so unmapped.
        if self._file is not None:
            self._file.close()

    def _opened(self) -> io.FileIO:
        # It is made on first use, since a pool that never starts is never closed.
        if self._file is None:
            self._file = io.FileIO(memfd_create("aioloader-batches"), "r+")
        return self._file

    def _collect(self) -> None:
        while self._returned:
            self._free.append(self._returned.popleft())
            self._lent -= 1

    def _pick_slot(self, worker_id: int) -> Slot:
        """Return the slot that will cost this worker the fewest page faults."""
        for slot in reversed(self._free):
            if slot.worker_id == worker_id:
                self._free.remove(slot)
                return slot
        if self._free:
            return self._free.pop()
        while self._blank:
            slot = self._blank.pop()
            if slot.memory.size >= self._capacity:
                return slot
        return self._new_slot()

    def _new_slot(self) -> Slot:
        file, offset = self._opened(), self._end
        try:
            file.truncate(offset + self._capacity)
        except OSError as error:
            error.add_note(
                "The workers' shared memory cannot grow. It counts as a file, so run "
                "`ulimit -f unlimited` before the script, or pass num_workers=0."
            )
            raise
        self._end += self._capacity
        return Slot(self, offset, Mapping(file.fileno(), self._capacity, offset))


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
