"""A state from when ``pack`` still counted padding resumes at the right token, or is refused."""

import json
from pathlib import Path

import pytest

import aioloader as al
from tests.packing.kit import indexed, job, tokens_in, tokens_of

GOLDEN = Path(__file__).parents[1] / "golden" / "padded-samples-v2.json"
PAD, LENGTH = 0, 8


def packed(split):
    """Pack samples of six tokens, of which the first two and the last two are mostly padding."""
    samples = []
    for ids in tokens_of([2, 3, *[6] * 8, 1, 2]):
        padding = [0] * (6 - len(ids))
        samples.append({"input_ids": ids + padding, "attention_mask": [1] * len(ids) + padding})
    return indexed(samples).pack(LENGTH, split=split)


@pytest.mark.parametrize(
    "name", ["split after 1", "split after 3", "split after 8", "whole after 2"]
)
def test_a_state_whose_place_depends_on_padding_is_refused(name):
    state = json.loads(GOLDEN.read_text())[name]["state"]
    with pytest.raises(al.StateError, match="when the state was saved"):
        job(packed(name.startswith("split")), 1, state=state)


@pytest.mark.parametrize("name", ["split after 4", "split after 5", "split after 6"])
def test_a_state_among_unpadded_samples_goes_on_at_the_next_token(name):
    saved = json.loads(GOLDEN.read_text())[name]
    before = [token for token in saved["tokens"] if token != PAD]
    after = tokens_in(job(packed(True), 1, state=saved["state"])[0])
    assert before + after == tokens_in(job(packed(True), 1)[0])
