"""DataFrames are read by row and by position."""

import numpy as np
import pandas as pd
import polars as pl

import aioloader as al


def only_batch(frame):
    with al.DataLoader(frame, len(frame), num_workers=1) as loader:
        [batch] = loader
    return batch


def test_pandas_columns_that_are_numbered_are_not_taken_for_samples():
    values = np.arange(9, dtype="f4").reshape(3, 3)
    batch = only_batch(pd.DataFrame(values, index=[2, 0, 1]))
    np.testing.assert_array_equal(np.stack([batch[n] for n in range(3)], 1), values, strict=True)


def test_each_pandas_column_keeps_its_own_type():
    columns = {"id": [2**60 + 1, 2], "x": [0.5, 1.5], "name": ["a", "b"], "box": [[1, 2], [3, 4]]}
    batch = only_batch(pd.DataFrame(columns | {"age": pd.array([7, None], "Int64")}))
    np.testing.assert_equal(batch, columns | {"age": [7, None]})
    assert batch["id"].dtype == np.int64


def test_a_polars_frame_gives_rows():
    columns = {"id": [1, 2], "name": ["a", "b"], "box": [[1, 2], [3, 4]]}
    np.testing.assert_equal(only_batch(pl.DataFrame(columns)), columns)


def test_a_subclass_that_defines_its_samples_is_asked_for_them():
    class Doubled(pd.DataFrame):
        def __getitem__(self, index):
            return 2 * index

    assert al.Subset(Doubled({"a": [5, 6]}), [1])[0] == 2
