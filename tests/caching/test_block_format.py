"""The stored form of a block of cached samples."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aioloader._blocks import Skipped
from aioloader._blocks.entry import BlockWriter, SampleBlock, encoded
from aioloader._blocks.rows import samples_in

GOLDEN = Path(__file__).parent.parent / "golden" / "cached-samples-v1.bin"
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.decimals()
    | st.text(st.characters(), max_size=4)
    | st.just("\ud83d")
    | st.binary(max_size=4)
    | st.lists(st.integers() | st.floats(), max_size=4)
    | st.lists(st.integers(-300, 70_000), max_size=4)
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    | arrays.from_dtype(np.dtype("f4"))
)
SAMPLES = st.recursive(
    LEAVES,
    lambda one: (
        st.lists(one)
        | st.tuples(one, one)
        | st.dictionaries(st.sampled_from(["a", "b", 1, "\udc80"]), one)
    ),
    max_leaves=4,
)


def loaded(content):
    block = SampleBlock.in_memory(np.frombuffer(content, np.uint8))
    return block.samples(range(block.header.rows))


@settings(max_examples=60)
@given(st.lists(SAMPLES, max_size=5))
@pytest.mark.slow
def test_a_block_gives_back_the_same_values_and_types(samples):
    assert repr(loaded(encoded(samples))) == repr(samples)


TOKENS = arrays.arrays(st.sampled_from(["i8", "i4", "f4"]), st.integers(0, 3))
ALIKE = st.fixed_dictionaries({"a": TOKENS, "b": st.integers() | TOKENS, "c": SAMPLES})
BLOCK = st.lists(ALIKE, min_size=1, max_size=4) | st.lists(
    SAMPLES | st.just(Skipped("It failed.", repeatable=True)), min_size=1, max_size=4
)


@settings(max_examples=40)
@given(st.lists(BLOCK, min_size=1, max_size=3), st.randoms())
def test_rows_of_many_blocks_are_read_together_as_they_were_stored(blocks, random):
    places = [(owner, row) for owner, block in enumerate(blocks) for row in range(len(block))]
    places = random.sample(places * 2, 2 * len(places))
    stored = [SampleBlock.in_memory(encoded(block)) for block in blocks]
    found = samples_in(stored, *np.array(places).T)
    assert repr(found) == repr([blocks[owner][row] for owner, row in places])


def test_a_block_written_by_field_is_the_one_written_by_row():
    samples = [
        {"ids": np.arange(300 * n + 1), "n": n, "mask": [True] * n, "x": np.ones((n + 1, 2))}
        for n in range(1, 5)
    ]
    by_row = BlockWriter()
    for sample in samples:
        by_row.add(sample)
    assert encoded(samples) == by_row.content()


GOLDEN_SAMPLES = [
    {"input_ids": [1, 50_000], "mask": np.ones((1, 2), bool), "text": "é", 3: (None, b"\0", 2**70)},
    Skipped("ValueError: bad", repeatable=True),
    {"input_ids": [], "nested": {"x": np.float32(0.5), "y": [1, 0.5], "z": np.array(["a"])}},
    np.arange(3, dtype="i4"),
]


def test_a_stored_block_of_version_1_opens():
    assert repr(loaded(GOLDEN.read_bytes())) == repr(GOLDEN_SAMPLES)
