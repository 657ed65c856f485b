"""The stored form of a block of cached samples."""

from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aioloader._blocks import Skipped
from aioloader._blocks.entry import SampleBlock, encoded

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
def test_a_block_gives_back_the_same_values_and_types(samples):
    assert repr(loaded(encoded(samples))) == repr(samples)


GOLDEN_SAMPLES = [
    {"input_ids": [1, 50_000], "mask": np.ones((1, 2), bool), "text": "é", 3: (None, b"\0", 2**70)},
    Skipped("ValueError: bad", repeatable=True),
    {"input_ids": [], "nested": {"x": np.float32(0.5), "y": [1, 0.5], "z": np.array(["a"])}},
    np.arange(3, dtype="i4"),
]


def test_a_stored_block_of_version_1_opens():
    assert repr(loaded(GOLDEN.read_bytes())) == repr(GOLDEN_SAMPLES)
