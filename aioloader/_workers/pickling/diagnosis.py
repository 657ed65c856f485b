"""Recognising a worker's error that may come from a setting which did not reach it."""

import re
import traceback
import types

from aioloader._workers.pickling import settings
from aioloader._workers.pickling.modules import names_in

_NOT_SET_UP = re.compile(
    r"(not|n't)( yet| been)* (initiali[sz]ed|registered|configured|set up)|flags were parsed",
    re.IGNORECASE,
)
_OF_MISSING_STATE = (
    AttributeError,
    TypeError,
    LookupError,
    NameError,
    AssertionError,
    RuntimeError,
)


def note_for(error: BaseException) -> str | None:
    """Return a note that names ``start_method``, or ``None`` if nothing points to a setting."""
    paths = settings.left_behind()
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if paths is None or not frames or _module_of(frames[-1]).startswith("aioloader."):
        return None
    theirs = (one for one in frames if not _module_of(one).startswith("aioloader."))
    used = set[str]().union(*(names_in(one.f_code) for one in theirs))
    suspects = {one for one in paths if one.partition("[")[0].rpartition(".")[2] in used}
    if not isinstance(error, _OF_MISSING_STATE):
        suspects = set()
    if not suspects and not _lacks_setup(error, frames[-1]):
        return None
    subject = ", ".join(sorted(suspects)[:5]) or "something that the script set up"
    return (
        f"This may be because {subject} did not reach the worker, which is a new interpreter and "
        f"does not run the script's top level. {settings.WAYS_OUT}"
    )


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _lacks_setup(error: BaseException, frame: types.FrameType) -> bool:
    """Tell whether an error reads as if a global or a library's registry was never filled."""
    if type(error) is NameError or _NOT_SET_UP.search(str(error)):
        return True
    if isinstance(error, AttributeError) and isinstance(error.obj, types.ModuleType):
        return True
    scope = frame.f_globals
    values = [scope[name] for name in frame.f_code.co_names if name in scope]
    if isinstance(error, AttributeError | TypeError) and "NoneType" in str(error):
        return any(one is None for one in values)
    # The dicts of the user's own modules arrive, so a key that they lack is the data's.
    installed = "-packages" in frame.f_code.co_filename
    return isinstance(error, KeyError) and installed and any(type(one) is dict for one in values)
