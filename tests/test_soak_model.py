"""The model of the soak's packed part would notice a single wrong token."""

import itertools

import numpy as np
import pytest

from benchmarks.soak_corpus import ROW_TOKENS, SOURCE_STRIDE, SOURCES, Model, WrongTokens, edges_of

TURNS = ["web", "code", "web", "chat", "web", "code", "web", "answers"]


def rows_of(name):
    """Yield rows of one document each, for ever."""
    first = list(SOURCES).index(name) * SOURCE_STRIDE + 1
    edges = edges_of(name)
    while True:
        for start, stop in itertools.pairwise(edges):
            for low in range(start, stop, ROW_TOKENS):
                yield np.arange(low, min(low + ROW_TOKENS, stop)) + first


HARMS = {
    "none": lambda tokens: tokens,
    "lost": lambda tokens: tokens[:-1],
    "repeated": lambda tokens: tokens - 1,
    "changed": lambda tokens: np.where(tokens == tokens[1], tokens + 4, tokens),
}


@pytest.mark.parametrize("harm", HARMS)
def test_the_model_notices_one_wrong_token(harm):
    model, rows = Model(), {name: rows_of(name) for name in SOURCES}

    def take_steps():
        for step in range(300):
            ids = np.zeros((len(TURNS), ROW_TOKENS), np.int64)
            for row, name in zip(ids, TURNS, strict=True):
                tokens = next(rows[name])
                tokens = HARMS[harm](tokens) if (step, name) == (5, "answers") else tokens
                row[: len(tokens)] = tokens
            model.take_step([{"input_ids": ids, "segment_ids": (ids > 0).astype(int)}])

    if harm == "none":
        take_steps()
        assert model.epochs()["answers"] == 1
    else:
        with pytest.raises(WrongTokens, match="answers"):
            take_steps()
