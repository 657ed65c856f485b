"""Telling labels that a model will shift from those that are targets where they stand.

A causal model of transformers takes a copy of the tokens as ``labels``, and predicts each from
the token before. In a packed row, that token may belong to another document. Labels that are
shifted already, or are tags, have no such target.
"""

from collections.abc import Mapping

import numpy as np

from aioloader._base.arrays import Array, Indices

CLEAR_MARGIN = 4
"""A piece with less evidence than this, either way, is judged by its whole document."""


def copy_margins(columns: Mapping[str, Array], sizes: Indices) -> Indices:
    """Return each piece's evidence that ``labels`` is a copy of its tokens, which is so above 0.

    The columns hold the pieces end to end. A label that equals its token counts for a copy, and one
    that differs counts against. Ignored labels, which are negative, count for nothing.
    """
    labels = columns["labels"]
    others = [column for name, column in columns.items() if name != "labels"]
    if not others:  # The labels are themselves the tokens.
        return np.full(len(sizes), CLEAR_MARGIN)
    candidates = [columns["input_ids"]] if "input_ids" in columns else others
    margins = [_margins(labels, one, sizes) for one in candidates if one.shape == labels.shape]
    best: Indices = np.max(margins, axis=0) if margins else np.full(len(sizes), -CLEAR_MARGIN)
    return best


def _margins(labels: Array, tokens: Array, sizes: Indices) -> Indices:
    labels, tokens = labels.reshape(len(labels), -1), tokens.reshape(len(tokens), -1)
    ends = np.cumsum(sizes)
    # Where a token repeats, a shifted label equals it too, and so proves nothing.
    equals_next = np.zeros(labels.shape, bool)
    equals_next[:-1] = labels[:-1] == tokens[1:]
    equals_next[ends - 1] = False
    equal = labels == tokens
    votes = (equal & ~equals_next).view(np.int8) - (~equal & (labels >= 0)).view(np.int8)
    margins: Indices = np.add.reduceat(votes, ends - sizes, dtype=np.int64).sum(axis=1)
    return margins
