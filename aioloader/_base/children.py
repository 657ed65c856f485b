"""Starting one of our modules in a new interpreter."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping

from aioloader._base.context import ON_A_LOOP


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


def start_child(
    command: list[str], fd: int, environment: Mapping[str, str], *, niceness: int
) -> subprocess.Popen[bytes]:
    """Start a process that inherits ``fd`` and leads its own group, out of Ctrl-C's reach.

    Under ``async for`` its priority is lower by ``niceness``, or with every core busy, the thread
    that holds the caller's GIL would wait behind it. It stays in the caller's session, since Linux
    may share the CPUs out between sessions first, whatever their priorities.
    """
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=[fd], env=environment, process_group=0
    )
    if ON_A_LOOP.get():
        with contextlib.suppress(OSError):
            own = os.getpriority(os.PRIO_PROCESS, 0)
            os.setpriority(os.PRIO_PROCESS, process.pid, own + niceness)
    return process
