"""Refusing to let ``pack`` drop, unasked, a column that a model is meant to train on.

A packed row has only per-token columns. A document's text and metadata may go, but its class
label or its image may not.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aioloader._data.caching.values import as_numbers
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.node import Identity, Node, Transform
from aioloader._data.reading import mark_final

_NAMES = re.compile(
    r"(?:.*_)?(?:"
    r"(?P<label>labels?|class|classes|cls)(?:_ids?|_idx|_index)?"
    r"|(?P<target>targets?|y|category|sentiment|rewards?)(?:_ids?)?"
    r"|(?P<media>images?|imgs?|pixel_values|audios?|videos?)(?:_paths?)?"
    r"|(?P<text>text|txt|json)"
    r")",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"(?<![a-z])(?:i|n|no|(?:"
    r"(?:uu|u|doc)?id|idx|index|key|num|number|count|len|length|size|byte|char|word|token"
    r"|doc|document|sample|example|row|line|page|part|chunk|shard|file|turn|offset|start|end|pos"
    r"|position|source|src|domain|dataset|split|lang|language|score|weight|version|hash|seed|epoch"
    r"|rank|worker|pid|date|time|year|month|day|width|height"
    r")s?)(?![a-z])"
)
"""Words in the name of an integer that describes a document, as in ``token_count``."""
_MOST_CLASSES = 1000


class DropCheckNode(Transform):
    """Passes samples on to the cache of a ``pack``, which stores per-token columns alone."""

    def __init__(self, inner: Node) -> None:
        super().__init__(inner, gathers=False)

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        for sample in self.inner.read(keys, context):
            check_nothing_is_lost(sample)
            yield sample


def check_nothing_is_lost(sample: Any) -> None:
    """Raise if a sample has a class label or an image, which a packed row has no place for."""
    if isinstance(sample, Mapping):
        for name, value in sample.items():
            check_droppable(name, value, has_targets="labels" in sample)


def check_droppable(name: Any, value: Any, *, has_targets: bool) -> None:
    """Raise if a sample's field is a class label or an image. The error is never skipped.

    Unless the sample ``has_targets`` in ``labels``, a small integer of any name may be its class.
    """
    if _is_trained_on(_role_of(name), value, has_targets) and as_numbers(value) is None:
        error = ValueError(
            f"pack() would drop the column {name!r}, since it has no value for each token. To "
            'drop it, name the columns to keep, as in columns=["input_ids"]. To train on it, '
            "repeat it for each token in a map, or batch whole samples with BucketSampler."
        )
        raise mark_final(error)


@functools.lru_cache(256)
def _role_of(name: Any) -> str | None:
    if not isinstance(name, str):
        return None
    if match := _NAMES.fullmatch(name):
        return match.lastgroup
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return "bookkeeping" if _BOOKKEEPING.search(words) else None


def _is_trained_on(role: str | None, value: Any, has_targets: bool) -> bool:
    if value is None or role == "text":
        return False
    if role == "label":
        return True
    if role == "target":  # As text, it is what the tokens were made from, or a document's topic.
        return not isinstance(value, str)
    if role == "media":  # A number, such as has_image, only describes one.
        return not isinstance(value, int | float)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return role is None and not has_targets and 0 <= int(value) < _MOST_CLASSES
    return _holds_media(value)


def _holds_media(value: Any) -> bool:
    """Tell whether a value is an encoded file or a Pillow image, or a record or a list of them."""
    if isinstance(value, list | tuple):
        return bool(value) and _holds_media(value[0])
    if isinstance(value, dict):
        return any(map(_holds_media, value.values()))
    return isinstance(value, bytes | bytearray | memoryview) or hasattr(value, "getbands")
