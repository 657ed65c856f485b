"""Showing text that comes from files or their names."""

import functools
import re


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or hide, line breaks included."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def without_logins(text: str) -> str:
    """Drop the user and the password from each URL in a message."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as ``1 row`` or ``1,024 rows``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def function_name(function: object) -> str:
    """Return the name of a function, of the one inside a ``partial``, or of a callable's class."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return printable(name if isinstance(name, str) else type(function).__name__)
