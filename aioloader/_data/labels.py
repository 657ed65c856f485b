"""Telling labels that a model will shift from those that are targets where they stand.

A causal model of transformers takes a copy of the tokens as ``labels``, and predicts each from
the token before. In a packed row, that token may belong to another document. Labels that are
shifted already, or are tags, have no such target.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices

CLEAR_MARGIN = 4
"""A piece with less evidence than this, either way, is judged by its whole document."""
_WEIGHT_AGAINST = 3
"""Tags equal small tokens by chance, while a copy differs only where its tokens were corrupted."""


def copy_margins(columns: Mapping[str, Array], sizes: Indices, ignored: Any) -> Indices:
    """Return each piece's evidence that ``labels`` is a copy of its tokens, which is so above 0.

    The columns hold the pieces end to end. A label that equals its token counts for a copy, and one
    that differs counts more against, unless it is negative or ``ignored``.
    """
    labels = columns["labels"]
    others = [column for name, column in columns.items() if name != "labels"]
    if not others:  # The labels are themselves the tokens.
        return np.full(len(sizes), CLEAR_MARGIN)
    candidates = [columns["input_ids"]] if "input_ids" in columns else others
    alike = [tokens for tokens in candidates if tokens.shape == labels.shape]
    if not alike:
        return np.full(len(sizes), -CLEAR_MARGIN)
    return functools.reduce(np.maximum, [_margins(labels, one, sizes, ignored) for one in alike])


def _margins(labels: Array, tokens: Array, sizes: Indices, ignored: Any) -> Indices:
    ends = sizes.cumsum()
    equal = labels == tokens
    against = ~equal & (labels >= 0)
    if ignored >= 0:
        against &= labels != ignored
    # Where a token repeats, a shifted label equals it too, and so proves nothing.
    equals_next = np.zeros(labels.shape, bool)
    equals_next[:-1] = labels[:-1] == tokens[1:]
    equals_next[ends - 1] = False
    in_favour = equal & ~equals_next
    # The usual batch has nothing but copies, and then its short pieces need no second look.
    if not against.any() and np.count_nonzero(in_favour) >= CLEAR_MARGIN + len(sizes):
        return np.full(len(sizes), CLEAR_MARGIN)
    votes = (in_favour.view(np.int8) - _WEIGHT_AGAINST * against.view(np.int8)).reshape(-1)
    width = len(votes) // len(labels)
    margins: Indices = np.add.reduceat(votes, (ends - sizes) * width, dtype=np.int64)
    return margins
