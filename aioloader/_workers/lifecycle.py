"""Starting and ending a worker process as ``multiprocessing`` would, which users' code expects."""

import os
import sys
from typing import Any, NoReturn

SAMPLE_SECONDS = 1.0
"""At a close, how long a worker that has finalizers may take to finish its sample."""
FINALIZER_SECONDS = 5.0
"""How long they may then take."""


def begin(worker: int, parent: int) -> None:
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse_breakpoint
    if "multiprocessing.process" in sys.modules:
        _leave_parent(worker, parent)


def has_finalizers() -> bool:
    return bool(getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", None))


def run_finalizers() -> None:
    """Run those of ``multiprocessing``. Among other things, they flush its queues."""
    if has_finalizers():
        sys.modules["multiprocessing.util"]._run_finalizers()


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "breakpoint() was called in a worker process, which has no terminal. "
        "Pass num_workers=0 to debug here."
    )


def _leave_parent(worker: int, parent: int) -> None:
    """Do what ``multiprocessing`` does in a child, which its queues, locks and proxies rely on."""
    process: Any = sys.modules["multiprocessing.process"]
    process._children = set()
    # A worker dies with its parent, so a sentinel that is never ready tells the truth.
    sentinel, _ = os.pipe()
    process._parent_process = process._ParentProcess(
        process.current_process().name, parent, sentinel
    )
    process.current_process().name = f"DataLoaderWorker-{worker}"
    process.BaseProcess._after_fork()
