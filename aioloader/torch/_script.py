"""Running the script's top level again in a worker, as ``multiprocessing`` does under "spawn"."""

import ast
import linecache
import multiprocessing.spawn
import os
import sys
import threading
import traceback

_rerunning = False


def script_to_rerun() -> dict[str, str]:
    """Return what names the script to ``rerun``. Without a ``__main__`` guard, that is nothing."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if path is None or not _is_under_guard(path):
        return {}
    if name := getattr(main.__spec__, "name", None):
        return {"init_main_from_name": name}
    return {"init_main_from_path": os.path.abspath(path)}


def rerun(script: dict[str, str]) -> None:
    global _rerunning
    _rerunning = True
    try:
        multiprocessing.spawn.prepare(script)
    finally:
        _rerunning = False


def refuse_if_rerunning() -> None:
    if _rerunning:
        raise RuntimeError(
            'Under "spawn", each worker runs the top level of the script again, and that starts '
            'a DataLoader of its own. Move that under `if __name__ == "__main__":`.'
        )


def _is_under_guard(path: str) -> bool:
    """Tell whether the script's top level is now inside an ``if`` that tests ``__name__``."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [line for frame, line in stack if frame.f_code.co_filename == path]
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # It has been edited since it started.
        return False
    return any(
        isinstance(node, ast.If)
        and "__name__" in ast.unparse(node.test)
        and any(node.lineno <= line <= (node.end_lineno or 0) for line in lines[-1:])
        for node in ast.walk(tree)
    )
