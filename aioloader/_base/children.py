"""Starting one of our modules in a new interpreter."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import Popen


def child_command(module: str, *arguments: str, bare: bool = False) -> list[str]:
    """Return the command that runs a module's ``main`` with this process's import path.

    The collector starts off, since among imports and a dataset it would find nothing, slowly.
    A ``bare`` child skips the package's ``__init__``, and so NumPy, which is most of a start-up.
    """
    path = [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)]
    code = f"import gc, sys; gc.disable(); sys.path[:] = {path!a}; del sys.argv[0]; "
    if bare:
        folders = list(sys.modules["aioloader"].__path__)
        code += "sys.modules['aioloader'] = package = type(sys)('aioloader'); "
        code += f"package.__path__ = {folders!a}; "
    code += f"from {module} import main; main(*{arguments!a})"
    # A user's module may read these on import. Inside the code, they could make it too long.
    argv = [] if bare else [str(word).replace("\0", "") for word in sys.argv]
    return [sys.executable, "-X", "aioloader_worker", "-c", code, *argv]


def start_child(command: list[str], fd: int, environment: Mapping[str, str]) -> "Popen[bytes]":
    """Start a process that inherits ``fd`` and leads its own group, out of Ctrl-C's reach.

    It stays in the caller's session, since Linux may share the CPUs out between sessions first.
    A child that runs users' code must call ``leave_terminal``.
    """
    import subprocess  # The children import this module too, and start nothing.

    # Until it has left the terminal, printing could stop it, as a job in the background.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[fd], env=environment, process_group=0
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def publish_thread_name() -> None:
    """Let other processes see this thread's name, as Python does by itself from 3.14."""
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
        name.write(threading.current_thread().name)


def leave_terminal() -> None:
    """Do without a controlling terminal, as a new session would, so that it stops nothing here."""
    import fcntl
    import termios

    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])
