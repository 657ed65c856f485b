"""The stage that has workers read whole blocks, and the documents that are made of them."""

import asyncio
import pickle

import numpy as np
import pytest

from aioloader._blocks import Skipped
from aioloader._blocks.documents import Columns, Pieces, documents_of
from aioloader._data.blocks import BlockOwner, Reading, run_block
from aioloader._data.maps import mapped
from aioloader._data.node import Identity, Prefetched


class _Owner(BlockOwner):
    def describe(self):
        return self.inner.describe()

    def identity(self):
        return Identity()


def _inverse(value):
    return 1 / value


async def _awaited_inverse(value):
    return 1 / value


@pytest.mark.parametrize("function", [_inverse, _awaited_inverse])
def test_a_block_is_read_with_no_loader_from_the_values_beside_its_keys(function):
    owner = _Owner(mapped(Prefetched(), function))

    def run(tolerance):
        keys, reading = ["a", "b", "c"], Reading(tolerance=tolerance)
        block = run_block(owner, keys, reading, lambda _, read: read(), values=[2, 0, 4])
        return asyncio.run(block)

    assert run("any").value == [0.5, Skipped("ZeroDivisionError: division by zero", True), 0.25]
    with pytest.raises(ZeroDivisionError, match="Raised by sample 'b'"):
        run("none")


def _name_the_row(error, row):
    error.add_note(f"Row {row}.")
    return error


def test_documents_keep_only_the_tokens_that_their_masks_show():
    samples = [
        {"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1], "text": "a"},
        Skipped("It failed.", True),
        {"text": "b"},
        {"input_ids": np.array([8, 9])},
        {"input_ids": []},
    ]
    lengths, failures, tokens = documents_of(samples, Columns(None), _name_the_row)
    tokens = pickle.loads(pickle.dumps(tokens))
    assert lengths.tolist() == [3, -1, -1, 2, 0]
    assert failures[1] == "It failed."
    assert "Tokenise it" in failures[2]
    cuts = tokens.cut(Pieces(*np.array([[0, 3], [3, 2], [1, 0], [3, 2]])))
    found = [(one.column, one.places.tolist(), one.tokens.tolist()) for one in cuts]
    assert found == [("input_ids", [0, 1], [6, 7, 8, 9])]


def test_a_document_with_a_class_label_is_refused_by_name():
    samples = [{"input_ids": [1]}, {"input_ids": [2], "label": 1}]
    with pytest.raises(ValueError, match=r"(?s)would drop the column 'label'.*Row 1"):
        documents_of(samples, Columns(None), _name_the_row)
    assert documents_of(samples, Columns(("input_ids",)), _name_the_row).lengths.tolist() == [1, 1]
