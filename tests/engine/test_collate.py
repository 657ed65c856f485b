import collections
import dataclasses
import datetime
import types

import numpy as np
import pytest

import aioloader as al
from aioloader import default_collate

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float
    tags: dict

    def __post_init__(self):
        assert isinstance(self.x, float)


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([1, 2], np.int64),
        ([1.5, 2.5], np.float64),
        ([1, 2.5], np.float64),
        ([True, False], np.bool_),
        ([1j, 2j], np.complex128),
        ([np.float32(1), np.float32(2)], np.float32),
        ([np.array(1, np.int8), np.array(2, np.int8)], np.int8),
        ([1, 2**63], np.uint64),
    ],
)
def test_numbers_become_an_array_that_loses_nothing(samples, dtype):
    batch = default_collate(samples)
    assert (batch.dtype, batch.tolist()) == (dtype, samples)


@pytest.mark.parametrize("shape", [(0,), (3,), (2, 3), (100, 100)])
def test_arrays_are_stacked_into_a_new_one(shape):
    samples = [np.full(shape, value, np.float32) for value in range(3)]
    batch = default_collate(samples)
    np.testing.assert_array_equal(batch, np.stack(samples), strict=True)
    assert not any(np.shares_memory(batch, sample) for sample in samples)


@pytest.mark.parametrize("size", [2, 20_000])
def test_arrays_of_two_dtypes_are_promoted_and_not_cut(size):
    batch = default_collate([np.ones(size, np.int32), np.full(size, 0.5)])
    assert batch[:, 0].tolist() == [1, 0.5]


@pytest.mark.parametrize(
    "samples", [["a", "b\0"], [b"a\0", b""], [None, None], [1, None], [datetime.date.min] * 2]
)
def test_what_cannot_be_stacked_stays_a_list(samples):
    assert default_collate(samples) == samples


def test_nested_containers_keep_their_types():
    def sample(at):
        inner = collections.OrderedDict(point=Point(float(at), {"name": str(at)}))
        return {"pair": Pair(at, [np.array(at), (at, b"x")]), "inner": inner}

    batch = default_collate([sample(0), sample(1)])
    left, (first, (second, blobs)) = pair = batch["pair"]
    assert (type(pair), type(pair.right), type(pair.right[1])) == (Pair, list, tuple)
    assert left.tolist() == first.tolist() == second.tolist() == [0, 1]
    assert blobs == [b"x", b"x"]
    assert type(batch["inner"]) is collections.OrderedDict
    point = batch["inner"]["point"]
    assert (type(point), point.x.tolist(), point.tags) == (Point, [0, 1], {"name": ["0", "1"]})


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([[1, 2, 3], [4, 5, 6]], np.int64),
        ([[1, 2.5], [3, 4]], np.float64),
        ([[True], [False]], np.bool_),
        ([[np.float32(1)], [np.float32(2)]], np.float32),
        ([[1], [2**63]], np.uint64),
        ([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], np.int64),
        ([[(1, 2), (3, 4)], [(5, 6), (7, 8)]], np.int64),
    ],
)
def test_a_fields_list_of_numbers_is_stacked_with_the_batch_first(values, dtype):
    expected = np.array(values, dtype)
    in_dicts = default_collate([{"x": value} for value in values])["x"]
    np.testing.assert_array_equal(in_dicts, expected, strict=True)
    in_tuples, _ = default_collate([(value, 0) for value in values])
    np.testing.assert_array_equal(in_tuples, expected, strict=True)


@pytest.mark.parametrize("collate", [default_collate, al.PadCollate()])
@pytest.mark.parametrize(
    "values",
    [
        [["a", "b"], ["c", "d"]],
        [[], ["a"], ["b", "c"]],
        [[{"role": "user", "turn": 1}], [{"role": "user", "turn": 1}, {"role": "bot"}]],
        [[["a", 1]], [["b", 2]]],
        [[1, None], [2, 3]],
    ],
)
def test_a_fields_list_of_text_or_records_stays_a_list_for_each_sample(collate, values):
    assert collate([{"x": value} for value in values]) == {"x": values}


def test_a_batchs_lists_and_records_are_not_the_datasets():
    samples = [{"turns": [{"tags": ["a"], "box": np.zeros(2)}]}]
    [[turn]] = default_collate(samples)["turns"]
    turn["tags"].clear()
    turn["box"] += 1
    turn.clear()
    np.testing.assert_equal(samples, [{"turns": [{"tags": ["a"], "box": np.zeros(2)}]}])


def test_tuples_lists_of_arrays_and_a_list_that_is_the_sample_go_field_by_field():
    views = [[np.full(3, 10 * row + view) for view in range(2)] for row in range(2)]
    batch = default_collate([[row, (row, -row), views[row]] for row in range(2)])
    expected = [[0, 1], ([0, 1], [0, -1]), [[[0] * 3, [10] * 3], [[1] * 3, [11] * 3]]]
    np.testing.assert_equal(batch, expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1], [1, 2]], "sample 1 has length 2.*PadCollate"),
        ([[], [1]], "sample 1 has length 1.*PadCollate"),
        ([[[1]], [[1, 2]]], r"sample 1 has shape \(1, 2\).*PadCollate"),
        ([[[1], [2]], [[1], [2, 3]]], "in sample 1 its inner lists have unequal lengths"),
        ([[0.5], [2**53 + 1]], "would round 9007199254740993 in sample 1"),
        ([[1], [2**64]], "beyond 64 bits"),
    ],
)
def test_lists_of_numbers_that_fit_no_array_are_refused(values, message):
    with pytest.raises(ValueError, match=rf"field 'x': .*{message}"):
        default_collate([{"x": value} for value in values])


def test_keys_may_come_in_any_order_and_from_a_read_only_mapping():
    samples = [types.MappingProxyType({"a": 1, "b": 2}), types.MappingProxyType({"b": 4, "a": 3})]
    assert {key: one.tolist() for key, one in default_collate(samples).items()} == {
        "a": [1, 3],
        "b": [2, 4],
    }


@pytest.mark.parametrize(
    ("usual", "odd", "difference"),
    [
        (np.zeros(3), np.zeros(4), r"sample 0 has shape \(3,\), but sample 2 has shape \(4,\)"),
        (np.zeros((9000, 2)), np.zeros((1, 2)), r"sample 2 has shape \(1, 2\)"),
        (np.zeros(1), 0.0, r"sample 2 has shape \(\)"),
        ({"a": 1}, {"b": 1}, r"sample 0 has keys \{'a'\}, but sample 2 has keys \{'b'\}"),
        ({}, {"b": 1}, r"sample 2 has keys \{'b'\}"),
        ([1], [1, 2], "sample 0 has length 1, but sample 2 has length 2"),
        (1, "1", "sample 2 has type text"),
    ],
)
def test_a_difference_names_the_field_and_both_samples(usual, odd, difference):
    with pytest.raises(ValueError, match=rf"field 'outer'\['x'\]: .*{difference}"):
        default_collate([{"outer": {"x": value}} for value in (usual, usual, odd)])


def test_in_a_loader_the_samples_are_named_by_index():
    data = [{"x": np.zeros(2 + (index == 7))} for index in range(8)]
    with pytest.raises(ValueError, match=r"'x': sample 4 has .* sample 7 has"):
        list(al.DataLoader(data, 4, num_workers=0))


def large(value, dtype=np.float32, size=20_000):
    return np.full(size, value, dtype)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, 1, -x), lambda x: {"a": [x], "b": x}])
@pytest.mark.parametrize("odd", [large(2), large(2.5, np.float64), 2.0])
def test_stacking_large_arrays_early_changes_no_batch(wrap, odd):
    samples = [wrap(one) for one in (large(0), large(1), odd, large(3))]
    kept = repr(samples)
    loader = al.DataLoader(samples, 4, num_workers=0)
    if np.shape(odd) == ():
        with pytest.raises(ValueError, match=r"sample 2 has shape \(\)"):
            list(loader)
    else:
        np.testing.assert_equal(list(loader), [default_collate(samples)])
    assert repr(samples) == kept


def test_a_skipped_large_sample_leaves_no_row():
    data = al.Subset(range(4), range(4)).map(lambda at: {"x": large(at + 0 // (at % 2))})
    (batch,) = al.DataLoader(data, 4, num_workers=0, on_error="skip")
    assert batch["x"][:, -1].tolist() == [1, 3]


def test_a_sample_that_is_nested_too_deeply_is_named():
    sample = []
    sample.append(sample)
    with pytest.raises(ValueError, match="sample 0: it is nested too deeply"):
        default_collate([sample, sample])
