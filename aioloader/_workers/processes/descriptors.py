"""Parting a fork from the files, sockets and pipes of the script.

A descriptor is replaced and never closed, since the script's objects still hold its number.
"""

import collections
import contextlib
import fcntl
import functools
import io
import os
import select
import socket
import stat
import sys
from typing import Any

from aioloader._base.errors import logged_fallback
from aioloader._workers.holdings import held_by
from aioloader._workers.processes import output

_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECT | os.O_SYNC


class Descriptors:
    """The descriptors that a fork server has inherited, but for those in ``own``.

    Make it while the script waits, since it notes where each file stands. Then call ``detach`` in
    the server, and ``renew`` in each worker.
    """

    def __init__(self, *own: int) -> None:
        self._status: dict[int, os.stat_result] = {}
        self._offsets: dict[int, int] = {}
        self._datagrams: list[int] = []
        outputs = _identities(1, 2)
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # It was the listing's own, or has no offset.
                status = os.fstat(fd)
                if fd > 2 and fd not in own and (status.st_dev, status.st_ino) not in outputs:
                    self._status[fd] = status
                    if _is_positioned(fd, status):
                        self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)

    def detach(self, program: object) -> None:
        """Let go of the script's connections, but for those that are meant to cross processes."""
        connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", None)
        kinds = (*_FILES, int, connection) if connection else (*_FILES, int)
        held = held_by([program, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__], kinds)
        for file in held:
            if isinstance(file, _FILES) and (fd := _fileno(file)) is not None:
                output.adopt(file)
                if isinstance(file, io.TextIOWrapper) and file.writable():
                    self._share_writes(fd, file)
        kept = self._shared_on_purpose(held)
        # Reading or writing fails at once, and a pool of connections takes it for a dropped one.
        with socket.socket() as dead:
            for fd in self._status.keys() - kept:
                with logged_fallback("A descriptor cannot be replaced, so it is shared.", OSError):
                    self._detach_one(fd, self._status[fd], dead.fileno())
        if sys.__stdin__ is not None:
            _replace(0, os.open(os.devnull, os.O_RDONLY))
        self.renew()

    def renew(self) -> None:
        """Give this process its own offset in each file, and its own datagram sockets."""
        for fd, offset in self._offsets.items():
            with logged_fallback(
                "A file cannot be opened again, so its offset is shared.", OSError
            ):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
                _replace(fd, os.open(f"/proc/self/fd/{fd}", flags))
                os.lseek(fd, offset, os.SEEK_SET)
        for fd in self._datagrams:
            with _borrowed(fd) as old, socket.socket(old.family, old.type) as new:
                with contextlib.suppress(OSError):  # It has no peer.
                    new.connect(old.getpeername())
                _replace(fd, new.detach())

    def _detach_one(self, fd: int, status: os.stat_result, dead: int) -> None:
        if stat.S_ISSOCK(status.st_mode):
            with _borrowed(fd) as old:
                usual = old.family in (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)
                if usual and old.type == socket.SOCK_DGRAM:  # As of a client that sends metrics.
                    self._datagrams.append(fd)
                    return
            os.dup2(dead, fd, inheritable=False)
        elif stat.S_ISFIFO(status.st_mode):
            # While a copy is open, a subprocess of the script never sees the end of its input.
            # An inheritable pipe came from whoever started the script.
            if not os.get_inheritable(fd):
                os.dup2(dead, fd, inheritable=False)
        elif os.readlink(f"/proc/self/fd/{fd}") == "anon_inode:[eventpoll]":
            with select.epoll() as own:  # Or a worker could change what the script's loop awaits.
                os.dup2(own.fileno(), fd, inheritable=False)

    def _shared_on_purpose(self, held: list[Any]) -> set[int | None]:
        """Return the held descriptors on which no worker could get an answer meant for another."""
        pipes = {fd: one.st_ino for fd, one in self._status.items() if stat.S_ISFIFO(one.st_mode)}
        ends = collections.Counter(pipes.values())
        kept = {_resource_tracker()}
        for owner in held:
            fd = owner if isinstance(owner, int) else _fileno(owner)
            is_own_pipe = fd in pipes and ends[pipes[fd]] > 1
            if isinstance(owner, int):
                keeps = is_own_pipe
            elif isinstance(owner, _FILES):  # A pipe that is written to may lead to a logger.
                keeps = is_own_pipe or (fd in pipes and owner.writable())
            else:  # It may be an end of a ``multiprocessing.Pipe``, or a client of some server.
                keeps = fd in pipes or (fd is not None and _is_socketpair(fd))
            if keeps:
                kept.add(fd)
        return kept

    def _share_writes(self, fd: int, file: io.TextIOWrapper) -> None:
        """Keep the lines that workers write to a file in mode "w+" from overwriting each other."""
        raw: Any = getattr(file.buffer, "raw", None)
        if fd in self._offsets and isinstance(raw, io.FileIO) and "a" not in raw.mode:
            vars(raw)["write"] = len
            file.flush()
            vars(raw)["write"] = functools.partial(os.write, os.dup(fd))


def _is_positioned(fd: int, status: os.stat_result) -> bool:
    """Tell whether a file needs an offset of its own. Writers share one, to follow each other."""
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        return False
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    return flags & os.O_ACCMODE != os.O_WRONLY


def _identities(*fds: int) -> set[tuple[int, int]]:
    found = set()
    for fd in fds:
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            found.add((status.st_dev, status.st_ino))
    return found


def _fileno(owner: Any) -> int | None:
    try:
        return int(owner.fileno())
    except (OSError, ValueError, AttributeError):  # It is closed, or in memory.
        return None


def _is_socketpair(fd: int) -> bool:
    with contextlib.suppress(OSError), _borrowed(fd) as end:
        return not end.getsockname() and not end.getpeername()
    return False


def _resource_tracker() -> int | None:
    """Return the pipe through which ``multiprocessing`` registers shared memory, if it has one."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    return None if module is None else module._resource_tracker._fd


def _replace(fd: int, new: int) -> None:
    os.dup2(new, fd, inheritable=fd == 0)
    os.close(new)


def _borrowed(fd: int) -> socket.socket:
    """Return a second handle on a socket. A default timeout would make both non-blocking."""
    default = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        return socket.socket(fileno=os.dup(fd))
    finally:
        socket.setdefaulttimeout(default)
