"""Telling from a name that a file or a folder belongs to a split, such as train or test."""

import re
from typing import NamedTuple

_SPLIT = re.compile(
    r"(?:(?<![a-z])|(?-i:(?=Train|Test|Valid)))"  # A word starts, in camel case too.
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<validation>val(?:id(?:ation)?)?|dev|eval(?:uation)?))(?=(?:set|data)?(?![a-z]))",
    re.IGNORECASE,
)


class Split(NamedTuple):
    """The word that names a split, and the text around it."""

    kind: str
    """``"train"``, ``"validation"`` or ``"test"``."""
    before: str
    word: str
    after: str


def split_in(name: str) -> Split | None:
    """Return the first word in a name or a path that names a split."""
    match = _SPLIT.search(name)
    if match is None:
        return None
    assert match.lastgroup is not None
    return Split(match.lastgroup, name[: match.start()], match[0], name[match.end() :])


def are_sibling_splits(one: str, other: str) -> bool:
    """Return whether two names differ only in their split, as ``train2017`` and ``val2017`` do.

    ``bullet_train`` and ``test_tube`` do not.
    """
    first, second = split_in(one), split_in(other)
    if first is None or second is None or one == other:
        return False
    return (first.before, first.after) == (second.before, second.after)
