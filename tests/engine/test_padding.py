import numpy as np
import pytest

import aioloader as al

BIG = 2**53 + 1


def test_lists_and_arrays_are_padded_and_other_fields_collate_as_usual():
    samples = [
        {"input_ids": [1, 2, 3], "labels": np.array([1, 2, 3], "u2"), "id": 0, "text": "a"},
        {"input_ids": np.array([4]), "labels": np.array([4], "u2"), "id": 1, "text": "b"},
        {"input_ids": [], "labels": np.array([]), "id": 2, "text": "c"},
    ]
    batch = al.PadCollate({"input_ids": 9}, multiple_of=2)(samples)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 9], [4, 9, 9, 9], [9] * 4]
    assert batch["labels"].tolist() == [[1, 2, 3, -100], [4, -100, -100, -100], [-100] * 4]
    assert batch["input_ids"].dtype == batch["labels"].dtype == np.int64
    assert (batch["id"].tolist(), batch["text"]) == ([0, 1, 2], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("dtype", "fill", "result"),
    [("u2", 0, "u2"), ("u1", 256, "i8"), ("?", 0, "?"), ("i4", 0.5, "f8"), ("f2", -1, "f2")],
)
def test_a_dtype_is_kept_if_it_holds_the_fill_value(dtype, fill, result):
    batch = al.PadCollate({"input_ids": fill})([np.ones(2, dtype), np.ones(1, dtype)])
    assert (batch.tolist(), batch.dtype) == ([[1, 1], [1, fill]], result)


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_pair_is_two_fields_and_a_list_of_boxes_is_one(kind):
    boxes, labels = al.PadCollate({0: -1})([kind([[[1, 2], [3, 4]], 7]), kind([[], 8])])
    assert boxes.tolist() == [[[1, 2], [3, 4]], [[-1, -1], [-1, -1]]]
    assert labels.tolist() == [7, 8]


def test_a_batch_of_empty_lists_is_integers():
    batch = al.PadCollate()([{"a": []}, {"a": []}])["a"]
    assert (batch.shape, batch.dtype) == ((2, 0), np.int64)


def test_it_runs_in_the_workers():
    with al.DataLoader([[1], [2, 3]], 2, collate_fn=al.PadCollate(), num_workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[[1, 0], [2, 3]]]


@pytest.mark.parametrize(
    ("other", "message"),
    [(np.ones((2, 1)), r"'a': sample 1 has shape \(2, 1\)"), ([[1], [2, 3]], "'a': in sample 1")],
)
def test_what_cannot_be_padded_is_named(other, message):
    with pytest.raises(ValueError, match=message):
        al.PadCollate()([{"a": np.ones((2, 3))}, {"a": other}])


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="input_ids"):
        al.PadCollate(0)
    with pytest.raises(TypeError, match="not None"):  # A tokenizer that has no pad token.
        al.PadCollate({"input_ids": None})
    with pytest.raises(ValueError, match="multiple_of"):
        al.PadCollate(multiple_of=0)


@pytest.mark.parametrize("collate", [al.default_collate, al.PadCollate()])
@pytest.mark.parametrize(
    "values",
    [
        [float("nan"), BIG],
        [1j, -BIG],
        [np.float32(1), np.int64(BIG)],
        [np.int64(-1), np.uint64(BIG)],
        [[0.5, 0.5], [0.5, BIG]],
        [np.zeros(2), np.array([0, BIG])],
        [np.zeros(5000), np.full(5000, BIG)],
    ],
)
def test_an_integer_is_never_rounded_in_silence(collate, values):
    with pytest.raises(ValueError, match=f"'id'.*round -?{BIG} in sample 1"):
        collate([{"id": value} for value in values])


def test_integers_that_a_float_holds_may_stand_beside_floats():
    assert al.default_collate([2**60, 0.5, 3, 1e300]).tolist() == [2**60, 0.5, 3, 1e300]
