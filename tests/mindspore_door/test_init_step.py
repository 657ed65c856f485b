import itertools

import pytest

import aioloader.mindspore as ds
from tests.mindspore_door.sets import epochs, ids


def numbered(numbers, info):
    return ([n + 100 * info.get_batch_num() + 1000 * info.get_epoch_num() for n in numbers],)


PIPELINES = {
    "rows": lambda data: data,
    "batches": lambda data: data.map(lambda n: n + 1).batch(3),
    "repeats": lambda data: data.batch(4, True).map(lambda n: n + 1).repeat(2),
    "a batch across repeats": lambda data: data.repeat(2).batch(3),
    "per_batch_map": lambda data: data.batch(3, per_batch_map=numbered),
    "buffer and filter": lambda data: data.shuffle(4).filter(lambda n: n != 2).batch(2),
    "concat": lambda data: data + data.repeat(2),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_iterator_goes_on_as_if_it_had_given_the_first_steps(ten, name):
    ds.config.set_seed(5)
    data = PIPELINES[name](ds.MindDataset(ten, ["id"]))
    whole, size = epochs(data, 3), len(data)
    for step in (1, size - 1, size, 2 * size + 2):
        data.set_init_step(step)
        skipped, start = divmod(step, size)
        rows = data.create_dict_iterator(num_epochs=3, output_numpy=True)
        seen = [[row["id"].tolist() for row in rows] for _ in range(skipped, 3)]
        assert seen == [whole[skipped][start:], *whole[skipped + 1 :]]
        with pytest.raises(RuntimeError, match="has given its 3 epochs"):
            next(rows)
    assert len(data) == size


def test_the_rows_that_are_skipped_are_not_mapped(plain):
    mapped = []
    data = plain.project("id").map(lambda n: mapped.append(int(n)) or n, None, None, 1)
    data = data.batch(2).map(lambda batch: batch).repeat(2)
    data.set_init_step(8)
    assert ids(data) == [[6, 7], [8, 9]]
    assert mapped == [6, 7, 8, 9]


def test_an_endless_dataset_starts_anywhere(plain):
    data = plain.project("id").repeat()
    data.set_init_step(1_008)
    rows = data.create_tuple_iterator(output_numpy=True)
    assert [int(n) for (n,) in itertools.islice(rows, 3)] == [8, 9, 0]
    rows.stop()


def test_the_step_is_inherited_from_a_single_input(plain):
    batches = plain.project("id").batch(2)
    plain.set_init_step(4)
    assert (batches.get_init_step(), (plain + plain).get_init_step()) == (4, 0)
    assert ids(batches) == [[8, 9]]


def test_a_step_out_of_range_is_refused(plain):
    with pytest.raises(ValueError, match="init_step"):
        plain.set_init_step(-1)
    plain.set_init_step(10)
    with pytest.raises(RuntimeError, match="Raise num_epochs"):
        ids(plain)
