"""The objects of Hugging Face's ``datasets``, given to a loader as they are."""

import datasets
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
