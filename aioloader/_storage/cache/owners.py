"""Naming the process that owns a file, so that another can clean up once it is dead."""

import contextlib
import functools
import os

from aioloader._storage.cache import entries


@functools.cache
def this_machine() -> str:
    """Name the place in which a process id means what it does here."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
    return entries.digest(os.uname().nodename, namespace)[:12]


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
