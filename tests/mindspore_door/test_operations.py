import json
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import aioloader.mindspore as ds
from tests.mindspore_door.sets import epochs, first, ids


@pytest.fixture(params=["in the loader", "after it"])
def data(request, plain):
    return plain if request.param == "in the loader" else plain.skip(0)


def listed(row):
    return {name: cell.tolist() for name, cell in row.items()}


def test_map_takes_the_first_column_and_chains_its_functions(data):
    assert ids(data.map([lambda x: (x, 2), lambda x, y: x * y])) == list(range(0, 20, 2))


def test_map_outputs_keep_their_places_unless_their_count_changes(data):
    swapped = data.map(lambda a, b: (a, b), ["label", "id"], ["p", "q"])
    assert list(listed(first(swapped)).items()) == [("q", 0), ("p", 2), ("seq", [1])]
    assert data.map(lambda a: (a, a), "label", ["p", "q"]).get_col_names() == [
        "p",
        "q",
        "id",
        "seq",
    ]


def test_a_map_may_reuse_its_buffer(data):
    buffer = np.zeros(1)

    def fill(number):
        buffer[0] = number
        return buffer

    assert ids(data.project("id").map(fill, num_parallel_workers=1).batch(10)) == [
        [[n] for n in range(10)]
    ]


@pytest.mark.parametrize("error", [KeyError("lost"), StopIteration("lost")])
def test_what_a_map_raises_arrives_as_a_runtime_error(data, error):
    failures = [error]

    def fail_once(number):
        if number == 5 and failures:
            raise failures.pop()
        return number

    with pytest.raises(RuntimeError, match=f"fail_once raised {type(error).__name__}: .?lost"):
        ids(data.map(fail_once))


def test_a_failing_map_names_the_row(plain):
    with pytest.raises(RuntimeError, match=r"row 1 of .*ten1"):
        ids(plain.map(lambda number: 1 // int(number - 5)))


def test_a_slow_map_runs_on_several_threads_in_order(data):
    ds.config.set_num_parallel_workers(2)
    both = threading.Barrier(2, timeout=20)

    def slow(number):
        time.sleep(0.001)
        if number >= 8:
            both.wait()
        return number

    assert ids(data.map(slow)) == list(range(10))


def test_dicts_pass_through_and_are_batched_by_key(data):
    batch = first(data.map(lambda x: {"twice": x * 2, "one": 1}).project("id").batch(2))
    assert listed(batch["id"]) == {"twice": [0, 2], "one": [1, 1]}


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda d: d.filter(lambda n: n % 4 == 0, "id"), [0, 4, 8]),
        (lambda d: d.filter(lambda n, label, seq: label == 10), [1, 4, 7]),
        (lambda d: d.take(2).repeat(2), [0, 1, 0, 1]),
        (lambda d: d.skip(8).repeat().take(5), [8, 9, 8, 9, 8]),
        (lambda d: d.skip(11).repeat(), []),
        (lambda d: d.take(99).skip(7), [7, 8, 9]),
        (lambda d: d.take(1) + d.skip(9) + [d.take(2)], [0, 9, 0, 1]),
        (lambda d: d.take(3).zip(d.project("id").rename("id", "other").repeat()), [0, 1, 2]),
        (lambda d: d.take(3).flat_map(lambda n, *_: d.take(int(n) + 1)), [0, 0, 1, 0, 1, 2]),
        (lambda d: d.apply(lambda inner: inner.take(1)), [0]),
        (lambda d: d.project("id").batch(4, True), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (lambda d: d.project("id").batch(6), [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]),
        (lambda d: d.project("id").batch(2).batch(2, True).take(1), [[[0, 1], [2, 3]]]),
        (
            lambda d: d.project("id").take(4).batch(lambda i: i.get_batch_num() + 1),
            [[0], [1, 2], [3]],
        ),
    ],
)
def test_operations_give_these_rows_in_every_epoch_and_know_their_size(data, build, wanted):
    dataset = build(data)
    assert len(dataset) == len(wanted)
    assert epochs(dataset, 2) == [wanted, wanted]


def test_per_batch_map_gets_lists_and_its_place(plain):
    def place(numbers, info):
        return [info.get_batch_num() + 10 * info.get_epoch_num() for _ in numbers], numbers

    dataset = plain.project("id").take(3)
    dataset = dataset.batch(2, per_batch_map=place, input_columns="id", output_columns=["at", "id"])
    assert epochs(dataset, 2, "at") == [[[0, 0], [1]], [[10, 10], [11]]]


@pytest.mark.parametrize(
    ("pad_info", "wanted"),
    [
        ({}, [[1, 0, 0], [1, 2, 0], [1, 2, 3]]),
        ({"seq": ([2], -1)}, [[1, -1], [1, 2], [1, 2]]),
        ({"seq": ([None], 9.7)}, [[1, 9, 9], [1, 2, 9], [1, 2, 3]]),
    ],
)
def test_padded_batch_pads_and_cuts(plain, pad_info, wanted):
    batch = first(plain.padded_batch(3, pad_info=pad_info))["seq"]
    assert (batch.dtype, batch.tolist()) == ("int32", wanted)


def test_buckets_measure_the_named_column_and_give_remainders_last(plain):
    dataset = plain.bucket_batch_by_length(["seq"], [2, 4], [2, 3, 5])
    assert (ids(dataset), len(dataset)) == ([[0, 4], [1, 2, 5], [8], [6, 9], [3, 7]], 5)
    dataset = plain.bucket_batch_by_length(
        ["seq"], [3, 6], [2, 2, 2], len, {"seq": ([None], 0)}, True, True
    )
    assert [len(batch[0]) for batch in ids(dataset, "seq")] == [2, 5, 2, 5, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: d.batch(2), "'seq' cannot be batched"),
        (lambda d: d.padded_batch(2), "'seq' cannot be batched"),
        (lambda d: d.padded_batch(2, pad_info={"seq": ([2, 2], 0)}), "dimensions"),
        (lambda d: d.padded_batch(2, pad_info={"seq": (None, "x")}), "cannot be padded with"),
        (lambda d: d.project("id").map(lambda n: n if n else 0.5).batch(2), "mixes"),
        (lambda d: d.project("absent"), "no column 'absent'"),
        (lambda d: d.rename("id", "label"), "two columns named 'label'"),
        (lambda d: d.map(lambda n: (n, n)), "returned 2 values"),
        (lambda d: d.map(lambda n: None), "NoneType"),
        (lambda d: d.zip(d), "two columns named"),
        (lambda d: d + d.project(["seq", "id", "label"]), "same columns"),
        (lambda d: d + d.map(lambda n: n / 2), "int32 of rank 0, then float64"),
        (lambda d: d.batch(lambda info: 0), "returned 0"),
        (lambda d: d.split([3, 3])[0], "do not add up"),
    ],
)
def test_a_pipeline_that_cannot_work_says_why(data, build, message):
    with pytest.raises(RuntimeError, match=message):
        ids(build(data))


@pytest.mark.parametrize(
    ("error", "method", "arguments"),
    [
        (ValueError, "repeat", (0,)),
        (ValueError, "take", (0,)),
        (ValueError, "skip", (-1,)),
        (ValueError, "shuffle", (1,)),
        (ValueError, "batch", (0,)),
        (TypeError, "batch", (2.0,)),
        (ValueError, "map", (int,)),
        (ValueError, "project", ([],)),
        (ValueError, "rename", (["id", "seq"], "one")),
        (ValueError, "split", ([0.5, 0.4],)),
        (TypeError, "filter", (None,)),
        (TypeError, "zip", ([],)),
        (TypeError, "apply", (len,)),
        (ValueError, "bucket_batch_by_length", (["seq"], [3, 2], [1, 1, 1])),
        (ValueError, "save", ("out", 1, "tfrecord")),
    ],
)
def test_bad_arguments_fail_at_once(plain, error, method, arguments):
    with pytest.raises(error):
        getattr(plain, method)(*arguments)


def test_a_dataset_describes_itself(plain, tmp_path):
    assert plain.output_shapes() == [[], [], [1]]
    assert plain.output_shapes(estimate=True) == [[], [], [None]]
    assert plain.map(lambda n: "text").output_types() == [np.dtype("U"), "int64", "int32"]
    assert (plain.get_batch_size(), plain.get_repeat_count(), plain.num_classes()) == (1, 1, None)
    dataset = plain.project("id").batch(4).repeat(3)
    assert (dataset.get_batch_size(), dataset.get_repeat_count(), len(dataset)) == (4, 3, 9)
    tree = dataset.to_json(str(tmp_path / "tree.json"))
    assert tree == json.loads((tmp_path / "tree.json").read_text())
    assert (tree["op_type"], tree["children"][0]["batch_size"]) == ("Repeat", 4)


def test_each_batch_is_built_with_the_last_update(plain):
    state = SimpleNamespace(shift=0)
    dataset = plain.project("id").sync_wait("step", callback=lambda n: setattr(state, "shift", n))
    dataset = dataset.map(lambda number: number + state.shift).batch(4)
    assert dataset.output_shapes() == [[4]]
    starts = []
    for (batch,) in dataset.create_tuple_iterator(output_numpy=True):
        starts.append(batch[0])
        dataset.sync_update("step", data=100 * len(starts))
    assert starts == [0, 104, 208]
    with pytest.raises(RuntimeError, match="No sync_wait"):
        dataset.sync_update("other")


def test_a_forgotten_update_ends_in_a_warning_and_not_a_hang(plain, monkeypatch, caplog):
    monkeypatch.setattr(ds.config, "_callback_timeout", 0.01)
    assert ids(plain.sync_wait("step")) == list(range(10))
    assert "No sync_update('step')" in caplog.text


def test_callbacks_surround_each_step_of_their_map(plain):
    log = []
    callback = SimpleNamespace(
        ds_epoch_begin=lambda at: log.append(f"epoch {at.cur_epoch_num}"),
        ds_step_begin=lambda at: log.append(f"step {at.cur_step_num}"),
    )
    epochs(plain.take(1).map(lambda n: log.append("map") or n, callbacks=callback), 2)
    assert log == ["epoch 1", "step 1", "map", "epoch 2", "step 2", "map"]


def test_callbacks_go_on_through_an_endless_repeat(plain):
    steps = []
    callback = SimpleNamespace(ds_step_end=lambda at: steps.append(at.cur_step_num))
    ids(plain.repeat().map(lambda n: n, callbacks=callback).take(25))
    assert steps == list(range(1, 26))


@pytest.mark.parametrize("operation", ["map", "filter"])
def test_an_async_function_is_refused_and_not_taken_for_a_value(plain, operation):
    async def never(*cells):
        return False

    with pytest.raises(RuntimeError, match="never is async"):
        ids(getattr(plain, operation)(never))


def test_a_sync_wait_callback_is_not_dropped_for_being_async(plain):
    async def update(data):
        pass

    with pytest.raises(RuntimeError, match="is async"):
        plain.sync_wait("step", callback=update).sync_update("step")
