"""The objects of Hugging Face's ``datasets``, given to a loader as they are."""

import datasets
import pyarrow as pa
import pytest

import aioloader as al
from tests.promises.kit import epoch, flat, local


def numbers(values):
    return datasets.Dataset.from_dict({"n": list(values)})


def doubled(sample):
    return 2 * sample["n"]


def test_a_dataset_is_read_by_row_and_an_iterable_dataset_as_a_stream():
    for data in (numbers(range(5)), numbers(range(5)).to_iterable_dataset()):
        with local(data, 3) as loader:
            assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2], [3, 4]]


def test_the_fingerprint_keys_a_cache(tmp_path):
    def cached(values):
        data = al.ConcatDataset([numbers(values)]).map(doubled).cache(tmp_path)
        with local(data, 100) as loader:
            delivered = flat(batch.tolist() for batch in loader)
        return delivered, {path: path.stat().st_ino for path in tmp_path.rglob("*-samples-*")}

    values = list(range(500))
    _, entries = cached(values)
    assert entries
    assert cached(values) == ([2 * n for n in values], entries)
    # The length and the first row stay, and a spot check would seldom meet this one.
    values[333] = -1
    assert cached(values)[0] == [2 * n for n in values]


def test_a_dict_of_splits_asks_for_one():
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        epoch(datasets.DatasetDict(train=numbers([1])))


def of_many_types(chunk_rows):
    rows = range(300)
    table = pa.table(
        {
            "id": pa.array(rows, pa.int16()),
            "large": pa.array([n << 55 for n in rows], pa.uint64()),
            "score": pa.array([n / 7 for n in rows], pa.float32()),
            "rare_null": [None if n % 50 == 0 else n / 2 for n in rows],
            "flag": [n % 2 == 0 for n in rows],
            "name": [str(n) for n in rows],
            "pair": pa.array([[n, n / 3] for n in rows], pa.list_(pa.float32(), 2)),
            "labels": pa.array(
                [[n % 99] * (n % 5 + bool(n % 60)) for n in rows], pa.list_(pa.int8())
            ),
        }
    )
    return datasets.Dataset(pa.Table.from_batches(table.to_batches(chunk_rows)))


@pytest.mark.parametrize("chunk_rows", [1, 100, 300])
@pytest.mark.parametrize("batch_size", [2, 16])
@pytest.mark.parametrize("is_selected", [False, True])
def test_samples_and_batches_are_those_of_the_datasets_own_rows(
    chunk_rows, batch_size, is_selected
):
    data = of_many_types(chunk_rows)
    if is_selected:
        data = data.shuffle(seed=0).select(range(3, 200))
    rows = {row["id"]: row for row in data}
    pad = al.PadCollate()
    with al.DataLoader(data, batch_size, True, collate_fn=pad) as loader:
        for batch in loader:
            assert repr(batch) == repr(pad([rows[n] for n in batch["id"]]))
        assert (loader.stats().samples, loader.stats().workers) == (len(data), 0)
    with local(data, batch_size, collate_fn=list) as loader:
        assert repr(flat(loader)) == repr(list(data))


def test_a_transform_that_is_set_later_is_applied():
    data = numbers(range(20))
    with al.DataLoader(data, 20) as loader:
        assert next(iter(loader))["n"].sum() == 190
        data.set_transform(lambda rows: {"n": [1 for _ in rows["n"]]})
        assert next(iter(loader))["n"].sum() == 20
