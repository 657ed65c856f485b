"""Telling a forked worker that is deadlocked from one that is slow.

A fork has none of the script's other threads, so their locks stay held and their queues are never
read. A worker that waits for one sleeps on a futex that is private to its process, with no
timeout. If all of its threads do, nothing can wake it. Slow work never looks like that: it runs,
sleeps for a set time, or waits for a file, a socket or another process.
"""

import faulthandler
import os
import signal
import time
from pathlib import Path

from aioloader._base.mapping import memfd_create

PATIENCE_SECONDS = 3.0
MOST_STACK_BYTES = 16 << 10

_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
_PRIVATE, _REALTIME, _COMMAND, _WAITS = 128, 256, 127, (0, 9)
_BYSTANDERS = ("aioloader-heart", "jemalloc_bg_thd")
"""Threads that wake by the clock and never for another's sake, as Linux shortens their names."""
_RUST_RUNTIME = "tokio-"
"""Names the threads that obstore leaves behind a download, which go on minding its connections."""
_SHOW_STACK = signal.SIGRTMAX - 1


class DeadlockWatch:
    """The fork server's watch on its workers. Make it before they are forked."""

    def __init__(self) -> None:
        self._stacks = memfd_create("aioloader-stacks")
        self._asleep: dict[int, tuple[list[str], float]] = {}
        """For each worker that sleeps for good, how its threads stand, and since when."""
        faulthandler.register(_SHOW_STACK, self._stacks, all_threads=False)

    def deadlocked(self, pids: list[int]) -> list[int]:
        """Return those that have been asleep for good, without stirring, for long enough."""
        now, before, self._asleep = time.monotonic(), self._asleep, {}
        for pid in pids:
            if threads := _sleeping_threads(pid):
                same = pid in before and before[pid][0] == threads
                self._asleep[pid] = before[pid] if same else (threads, now)
        return [pid for pid, (_, since) in self._asleep.items() if now - since >= PATIENCE_SECONDS]

    def stack_of(self, pid: int) -> bytes:
        """Return the Python stack of a worker's main thread, with the latest call first."""
        os.ftruncate(self._stacks, 0)
        os.lseek(self._stacks, 0, os.SEEK_SET)
        os.kill(pid, _SHOW_STACK)
        # It is written piece by piece, and has ended once the worker is asleep again.
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            time.sleep(0.01)
            if os.fstat(self._stacks).st_size and _sleeping_threads(pid):
                break
        stack = os.pread(self._stacks, MOST_STACK_BYTES, 0)
        # Below the worker's own frames are those that the script had when it forked.
        return stack.partition(b'  File "%s' % os.fsencode(Path(__file__).parent))[0].rstrip()


def _sleeping_threads(pid: int) -> list[str] | None:
    """Return how often each thread has been switched, if all wait for each other with no limit."""
    switches = []
    try:
        tasks = Path(f"/proc/{pid}/task").iterdir()
        names = {one: (one / "comm").read_text(errors="replace").strip() for one in tasks}
        runtime = [one for one, name in names.items() if name.startswith(_RUST_RUNTIME)]
        # A thread that awaits the runtime does so in Rust, whose waits lack a flag that glibc's,
        # and so Python's, have.
        flags = _PRIVATE | _REALTIME if runtime else _PRIVATE
        for thread, name in names.items():
            if name in _BYSTANDERS:
                continue
            if thread not in runtime and not _waits_for_ever(thread, flags):
                return None
            status = (thread / "status").read_text(errors="replace").splitlines()
            if "State:\tS (sleeping)" not in status:
                return None
            switches += [line for line in status if "ctxt_switches" in line]
    except OSError:  # A thread has ended, or a sandbox hides these files.
        return None
    return switches


def _waits_for_ever(thread: Path, flags: int) -> bool:
    call = (thread / "syscall").read_text().split()
    if call[:1] != [str(_FUTEX.get(os.uname().machine))]:
        return False
    operation, timeout = int(call[2], 16), int(call[4], 16)
    return operation & flags == flags and operation & _COMMAND in _WAITS and not timeout
