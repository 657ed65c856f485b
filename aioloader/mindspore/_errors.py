"""The exception classes of ``mindspore.mindrecord`` that readers raise."""

import functools
import sys
from typing import Any, TypeVar

from aioloader._base.errors import DataError

E = TypeVar("E", bound=Exception)


class UnreadableData(DataError, RuntimeError):
    """A ``DataError`` that is also the ``RuntimeError`` which MindSpore's users catch."""


class MissingFile(ValueError, RuntimeError):
    """For this, MindSpore's datasets raise ``ValueError``, and its readers ``RuntimeError``."""


class ParamValueError(ValueError, TypeError):
    """A reader's argument has a wrong value, or a wrong type, which MindSpore counts as one."""


class ParamTypeError(TypeError):
    """A reader's argument has a wrong type."""


class MRMDefineCategoryError(ValueError):
    """The field that a ``MindPage`` was given is not an index field."""


def mindrecord_error(kind: type[E], message: str) -> E:
    """Return an error that is also of MindSpore's class of that name, if the program has it."""
    theirs = getattr(sys.modules.get("mindspore.mindrecord"), kind.__name__, None)
    ours: Any = kind
    error: E = (_both(ours, theirs) if theirs else kind)(message)
    return error


@functools.cache
def _both(ours: type, theirs: type) -> type:
    members = {
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (mindrecord_error, (ours, str(error))),
        "error_msg": property(str),
    }
    return type(ours.__name__, (ours, theirs), members)
