"""Argument checks and errors, with the exception types that MindSpore raises."""

import contextlib
import enum
import os
from collections.abc import Callable, Iterator
from types import CoroutineType
from typing import Any

from aioloader._base.errors import DataError, without_logins
from aioloader._order import Shuffle
from aioloader.mindspore._errors import UnreadableData

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def typed(name: str, value: object, *types: type) -> None:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        wanted = " or ".join(kind.__name__ for kind in types)
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")


def flag(name: str, value: object) -> bool:
    typed(name, value, bool)
    return bool(value)


def optional(name: str, value: object, *types: type) -> None:
    if value is not None:
        typed(name, value, *types)


def integer(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    typed(name, value, int)
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}.")
    return int(value)


def optional_integer(name: str, value: Any, least: int, most: int = INT32_MAX) -> int | None:
    return None if value is None else integer(name, value, least, most)


def count_or_all(name: str, value: Any) -> int | None:
    """Check a positive count. -1, which means no limit, becomes ``None``."""
    if integer(name, value, -1) == 0:
        raise ValueError(f"{name} must be positive, or -1 for no limit, not 0.")
    return None if value == -1 else int(value)


def workers(value: Any) -> int | None:
    return optional_integer("num_parallel_workers", value, 1, os.cpu_count() or 1)


def function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")


def columns(name: str, value: Any) -> tuple[str, ...]:
    """Check one column name or a list of different ones."""
    typed(name, value, str, list)
    names = (value,) if isinstance(value, str) else tuple(value)
    if not names or not all(names):
        raise ValueError(f"{name} must name at least one column, and no name may be empty.")
    for each in names:
        typed(f"Each of {name}", each, str)
    if len(set(names)) < len(names):
        raise ValueError(f"{name} names a column twice: {value}.")
    return names


def optional_columns(name: str, value: Any) -> tuple[str, ...]:
    return () if value is None else columns(name, value)


def shuffle_mode(value: object, *, true: Shuffle) -> Shuffle:
    """Resolve a ``shuffle`` argument. Members of MindSpore's own enum will do."""
    if isinstance(value, bool):
        return true if value else Shuffle.FALSE
    if isinstance(value, enum.Enum) and type(value).__name__ == "Shuffle":
        return Shuffle[value.name]
    raise TypeError(f"shuffle must be a bool or a member of Shuffle, not {value!r}.")


def file_name(path: Any) -> str:
    typed("A MindRecord path", path, str)
    if (shown := without_logins(path)) != path:
        raise ValueError(f"{shown} is a URL, and not a path. aioloader.read_mindrecord reads URLs.")
    name = os.path.basename(path)
    if not name or name != name.strip(" ") or set(name) & set("\\:*?\"<>|`&';"):
        raise ValueError(
            f"{path!r} is not a MindRecord file name: it may not be empty, start or end with a "
            "space, or hold any of \\ : * ? \" < > | ` & ' ;"
        )
    return str(path)


def failure(what: str, error: Exception) -> RuntimeError:
    return RuntimeError(f"{what} raised {type(error).__name__}: {error}")


def call(what: str, user_function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function. What it raises, ``StopIteration`` too, becomes ``RuntimeError``."""
    try:
        result = user_function(*args)
    except Exception as error:
        raise failure(what, error) from error
    if isinstance(result, CoroutineType):  # A filter would take it for true.
        result.close()
        raise RuntimeError(
            f"{what} is async, and nothing here awaits it. Use a plain function, or "
            "aioloader.read_mindrecord, whose map may be async."
        )
    return result


@contextlib.contextmanager
def as_runtime_error() -> Iterator[None]:
    """Raise any failure of a running pipeline as a ``RuntimeError``."""
    try:
        yield
    except RuntimeError:
        raise
    except DataError as error:
        raise UnreadableData(str(error)) from error
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
