"""Tables in memory are read by row."""

import numpy as np
import pyarrow as pa
import pytest

import aioloader as al
from tests.promises.kit import local

COLUMNS = {"id": np.int32([0, 1, 2, 3]), "x": np.float32([0, 0.5, 1, 1.5]), "name": [*"abcd"]}
TABLE = pa.table(COLUMNS)


@pytest.mark.parametrize(
    "table", [TABLE, TABLE.to_batches()[0], pa.concat_tables([TABLE[:1], TABLE[1:]])]
)
def test_a_pyarrow_table_gives_rows_in_its_own_dtypes(table):
    with local(table, 4) as loader:
        [batch] = loader
    np.testing.assert_equal(batch, COLUMNS)
    assert (batch["id"].dtype, batch["x"].dtype) == (np.int32, np.float32)


def test_every_step_takes_a_table_by_row():
    assert al.Subset(TABLE, [2])[0] == {"id": 2, "x": 1, "name": "c"}
    assert al.ConcatDataset([TABLE, TABLE])[5]["name"] == "b"
    with local(al.mix({"a": TABLE}, {"a": 1}), 6, num_workers=1) as loader:
        assert next(iter(loader))["name"] == [*"abcdab"]
    with local(
        pa.table({"ids": [[1], [2, 3]]}), batch_sampler=al.BucketSampler("ids", 2), batch_size=1
    ) as loader:
        assert sorted(batch["ids"].tolist() for batch in loader) == [[[1]], [[2, 3]]]


def test_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="distinct names"):
        al.Subset(pa.table([[1], [2]], names=["a", "a"]), [0])[0]


@pytest.mark.parametrize("batch_size", [1, 3, 20])
def test_a_table_is_gathered_into_the_batches_that_its_rows_collate_to(batch_size):
    rows = range(300)
    table = pa.table(
        {
            "id": pa.array(rows, pa.int16()),
            "half": np.float16(rows),
            "flag": [n % 2 == 0 for n in rows],
            "rare_null": [None if n % 50 == 0 else n for n in rows],
            "nan": [None if n % 7 == 0 else n / 2 for n in rows],
            "name": [None if n % 90 == 0 else str(n) for n in rows],
            "pair": [[n, n] for n in rows],
            "record": [{"a": n} for n in rows],
        }
    )
    table = pa.concat_tables([table[:7], table[7:7], table[7:100], table[100:]])
    data = al.dataset(table)
    with al.DataLoader(data, batch_size, True) as loader:
        for batch in loader:
            expected = al.default_collate([data[int(row)] for row in batch["id"]])
            assert repr(batch) == repr(expected)
            assert batch["id"].flags.writeable
        assert (loader.stats().samples, loader.stats().workers) == (300, 0)


def test_a_tables_lists_are_padded_as_its_rows_are():
    lists = [[n] * (n % 4 + 1) for n in range(100)]
    gaps = [[] if n > 90 else one for n, one in enumerate(lists)]
    table = pa.table({"id": range(100), "a": pa.array(lists, pa.list_(pa.int8())), "b": gaps})
    rows, pad = table.to_pylist(), al.PadCollate()
    with al.DataLoader(table, 5, collate_fn=pad) as loader:
        assert repr(list(loader)) == repr([pad(rows[at : at + 5]) for at in range(0, 100, 5)])
    with local(table, 10, collate_fn=list) as loader:
        assert next(iter(loader)) == rows[:10]
