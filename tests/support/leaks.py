"""What this process holds, to compare before and after."""

import contextlib
import gc
import os
import threading
import time

import psutil


def wait_for(condition, seconds=10.0):
    """Poll for something that happens in another process, and return it or fail."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.005)
    return result


def descriptors():
    """Return what each open descriptor refers to."""
    targets = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}"))
    return targets


_UNRELATED = set()
"""Running processes that are not ours. Looking at each twice a test would slow the suite."""


def children():
    """Return the descendants of this process, but for the helpers that multiprocessing keeps."""
    running, found = set(psutil.pids()), set()
    _UNRELATED.intersection_update(running)
    for pid in running - _UNRELATED:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_ours = any(parent.pid == os.getpid() for parent in process.parents())
            if is_ours and "resource_tracker" not in " ".join(process.cmdline()):
                found.add(pid)
            else:
                _UNRELATED.add(pid)
    return found


def holdings():
    return {
        *(f"process {pid}" for pid in children()),
        *(repr(thread) for thread in threading.enumerate() if thread.name.startswith("aioloader")),
        *(target for target in descriptors() if "memfd:aioloader" in target),
    }


def assert_released(before, seconds=10.0):
    """Wait until nothing is held beyond ``before``. A dropped loader ends in the background."""
    deadline = time.monotonic() + seconds
    while leaked := holdings() - before:
        assert time.monotonic() < deadline, f"Left behind: {sorted(leaked)}"
        time.sleep(0.01)
        if holdings() - before:
            gc.collect()
