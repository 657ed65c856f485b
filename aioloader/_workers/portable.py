"""An executor of plain subprocesses, for platforms where the pool cannot run.

Unlike ``ProcessPoolExecutor``, it never runs the user's script again, so that needs no
``__main__`` guard, and it survives a worker's death.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from aioloader._base.progress import WHOLE_BATCH, Place
from aioloader._workers.crew import Death
from aioloader._workers.executor import MEMBER
from aioloader._workers.platform import child_command, child_environment


class SubprocessExecutor(ThreadPoolExecutor):
    """Each thread passes its calls down a pipe to a process of its own."""

    def __init__(self, size: int) -> None:
        super().__init__(size, "aioloader-pipe")
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._members: dict[int, int] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        return super().submit(self._call, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        super().shutdown(wait, cancel_futures=cancel_futures)
        for process in self._processes.values():
            _reap(process)

    def _call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        request, process = pickle.dumps((fn, args, kwargs)), self._own_process()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(request)
            process.stdin.flush()
            succeeded, value = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            with self._lock:
                del self._processes[threading.get_ident()]
            raise Death(f"ended with code {_reap(process)}", Place(1, 0, WHOLE_BATCH)) from None
        if not succeeded:
            raise value
        return value

    def _own_process(self) -> "subprocess.Popen[bytes]":
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise RuntimeError("The loader is closed.")
            if thread not in self._processes:
                member = self._members.setdefault(thread, len(self._members))
                self._processes[thread] = subprocess.Popen(
                    child_command(__name__, str(member), str(self._max_workers)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=child_environment(),
                )
            return self._processes[thread]


def _reap(process: "subprocess.Popen[bytes]") -> int:
    with contextlib.suppress(OSError), process:
        process.kill()
    return process.wait()


def main(member: str, size: str) -> None:
    """Answer calls until the pipe closes."""
    MEMBER.set((int(member), int(size)))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(os.dup(1), "wb") as replies, contextlib.suppress(EOFError, BrokenPipeError):
        os.dup2(2, 1)  # What users' code prints must stay out of the replies.
        while True:
            fn, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                reply = True, fn(*args, **kwargs)
            except Exception as error:
                reply = False, error
            sys.stdout.flush()
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
