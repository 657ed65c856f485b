"""A packed batch with labels tells a transformers model to keep its documents apart."""

import itertools

import numpy as np
import pytest

import aioloader as al
from tests.packing.kit import documents, indexed, tokens_of
from tests.promises.kit import local

LABELLED = indexed([{"input_ids": ids, "labels": ids} for ids in tokens_of([5, 3, 9] * 30)])
ROWS = LABELLED.pack(4)
EMPTY_ROW = dict.fromkeys(["input_ids", "labels", "position_ids", "segment_ids"], np.zeros(4, int))


async def unchanged(row):
    return row


def with_labels(row):
    return row | {"labels": row["input_ids"]}


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (ROWS, {}),
        (ROWS, {"num_workers": 1}),
        (ROWS.map(dict), {}),
        (ROWS.map(unchanged), {}),
        (documents([5, 3, 9]).pack(4).map(with_labels), {}),
        (al.mix({"a": ROWS, "b": LABELLED.pack(4, split=True)}, {"a": 1, "b": 2}), {}),
        (LABELLED[:2].pack(4), {"padded_sample": EMPTY_ROW, "pad_last": True}),
        (ROWS, {"collate_fn": al.PadCollate()}),
        (ROWS, {"collate_fn": lambda rows: al.default_collate(rows)}),
    ],
)
async def test_it_is_a_false_array_with_no_axes(data, options):
    seen = 0
    async with local(data, 3, **options) as loader:
        async for batch in loader:
            np.testing.assert_array_equal(batch["use_cache"], np.array(False), strict=True)
            if (seen := seen + 1) == 40:
                break
    assert seen


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (documents([5, 3]).pack(4), 2),
        (ROWS.map(lambda row: {name: row[name] for name in ("input_ids", "labels")}), 2),
        (ROWS, None),
        (indexed([{"labels": [1], "position_ids": [0]}]), 1),
    ],
)
def test_no_other_batch_has_it(data, size):
    with local(data, size) as loader:
        [batch] = itertools.islice(loader, 1)
    assert "use_cache" not in batch
