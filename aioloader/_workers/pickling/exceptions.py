"""Carrying an exception out of a worker with its type, its text and its traceback."""

import errno
import itertools
import os
import pickle
import re
import traceback
from collections.abc import Callable
from typing import Any

from aioloader._base.errors import logged_fallback
from aioloader._workers.backend import Failure
from aioloader._workers.pickling.inherited import is_fork

_ADDRESS = re.compile("0x[0-9a-f]+")
_FORK_ADVICE = {
    rf"\[Errno ({errno.EPIPE}|{errno.ENOTCONN})\]|closed the connection unexpectedly": (
        "A forked worker cannot use the script's connections. Connect in worker_init_fn, or pass "
        'start_method="thread" or "spawn".'
    ),
    r"CUDA in forked|CUDA (driver )?(error: )?initialization": (
        'A forked worker cannot use CUDA once the script has. Pass start_method="spawn".'
    ),
}
"""What to add to an error in a fork, by a pattern in its traceback."""


class RemoteException:
    """An exception, pickled part by part. It unpickles as a ``Failure`` with the parts that can."""

    def __init__(self, error: BaseException, dumps: Callable[[Any], bytes]) -> None:
        def attempt(value: Any) -> bytes | None:
            with logged_fallback("Part of a worker's error cannot be pickled, and is left out."):
                return dumps(value)
            return None

        trace = "".join(traceback.format_exception(error)).rstrip()
        notes = list(getattr(error, "__notes__", ()))
        if is_fork():
            notes += [advice for text, advice in _FORK_ADVICE.items() if re.search(text, trace)]
        notes.append(f"In worker process {os.getpid()}:\n{trace}")
        fields = {name: attempt(value) for name, value in vars(error).items()}
        self._parts = (
            attempt(error),
            [attempt(kind) for kind in type(error).__mro__[:-1]],
            attempt(error.args),
            fields,
            str(error),
            notes,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(
    whole: bytes | None,
    kinds: list[bytes | None],
    args: bytes | None,
    fields: dict[str, bytes | None],
    text: str,
    notes: list[str],
) -> Failure:
    def attempt(data: bytes | None) -> Any:
        with logged_fallback("Part of a worker's error cannot be unpickled, and is left out."):
            return None if data is None else pickle.loads(data)

    def has_same_text(error: Any) -> bool:
        # Addresses in a repr differ from one process to the next.
        with logged_fallback("A rebuilt error cannot be printed, so a simpler one is tried."):
            return error is not None and _ADDRESS.sub("", str(error)) == _ADDRESS.sub("", text)
        return False

    def without_constructor(kind: Any, arguments: tuple[Any, ...]) -> Any:
        with logged_fallback("An error cannot be rebuilt as its class, so its base is tried."):
            error = kind.__new__(kind)
            error.args = arguments
            vars(error).update({name: attempt(value) for name, value in fields.items()})
            return error

    rebuilt = (
        without_constructor(kind, arguments)
        for kind in map(attempt, kinds)
        if kind is not None
        for arguments in (attempt(args) or (), (text,))
    )
    error = next(
        filter(has_same_text, itertools.chain([attempt(whole)], rebuilt)), RuntimeError(text)
    )
    error.__notes__ = notes
    return Failure(error)
