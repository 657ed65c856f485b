"""Every set that MindSpore wrote reads as MindSpore reads it."""

import pickle

import numpy as np
import pytest

from aioloader._base.errors import DataError
from tests.support.mindrecord import (
    assert_cell,
    expected,
    expected_sets,
    open_source,
    plain,
    read_all,
    set_path,
)

READABLE = [name for name, about in expected_sets().items() if "error" not in about]


def open_set(name, tmp_path, columns=None):
    about = expected(name)
    key = about["key"].encode() if "key" in about else None
    return open_source(set_path(name, tmp_path if about["gzip"] else None), columns, key=key)


@pytest.mark.usefixtures("either_process")
@pytest.mark.parametrize("name", READABLE)
def test_every_cell_is_the_one_that_mindspore_reads(name, tmp_path):
    about, source = expected(name), open_set(name, tmp_path)
    rows = np.arange(len(source))
    samples = source.read_rows(rows)

    assert len(samples) == about["num_rows"]
    assert source.layout().file_rows.tolist() == about.get("rows_per_file", [len(samples)])
    for sample, cells in zip(samples, about["rows"], strict=True):
        assert list(sample) == about["columns"]
        for column, cell in cells.items():
            assert_cell(sample[column], cell)
            assert not isinstance(sample[column], np.ndarray) or sample[column].flags.writeable
    assert plain([source.read_rows(row)[0] for row in rows[:, None]]) == plain(samples)


@pytest.mark.usefixtures("either_process")
@pytest.mark.parametrize("name", [name for name in READABLE if not expected(name)["gzip"]])
def test_a_gathered_column_is_its_rows_stacked(name, tmp_path):
    whole = open_set(name, tmp_path)
    count = len(whole)
    shuffled = np.random.default_rng(0).permutation(np.arange(2 * count) // 2)
    for column in whole.fields if count else ():
        source = open_set(name, tmp_path, [column])
        for rows in (shuffled, *(np.array([row, row]) for row in range(min(count, 5)))):
            values = [sample[column] for sample in whole.read_rows(rows)]
            batch = source.gather(rows, np.empty)
            if column not in source.dtypes():
                assert batch == {column: values}
            elif len({np.shape(value) for value in values}) > 1:
                assert batch is None
            else:
                assert plain(batch) == plain({column: np.array(values, source.dtypes()[column])})


def test_a_schema_that_mindspore_refuses_is_refused():
    with pytest.raises(DataError, match=r"aclImdb.*schema"):
        open_source(set_path("public/legacy_schema"))


def test_columns_come_in_the_order_asked_for():
    source = open_source(set_path("all_types"), ["text", "_blob", "id"])
    assert list(source.read_rows(np.array([0]))[0]) == ["text", "_blob", "id"]
    assert list(source.gather(np.array([0, 1]), np.empty)) == ["text", "_blob", "id"]
    assert source.schema == {"text": "string", "_blob": "bytes", "id": "int32"}


def test_an_unknown_column_is_named_beside_the_known_ones():
    with pytest.raises(ValueError, match=r"no column 'txet'.*text"):
        open_source(set_path("all_types"), ["txet"])


@pytest.mark.parametrize("opened", [["id"], ["_blob"]])
def test_a_twin_reads_columns_that_were_not_indexed_at_open(opened):
    source = open_source(set_path("all_types"), opened)
    twin = pickle.loads(pickle.dumps(source.select(list(source.fields))))
    assert plain(twin.read_rows(np.arange(9))) == plain(read_all(set_path("all_types")))
    assert list(source.read_rows(np.array([0]))[0]) == opened


def test_the_index_fields_are_those_of_the_header():
    assert (
        list(open_source(set_path("indexed")).index_fields) == expected("indexed")["index_fields"]
    )


def test_the_db_is_not_needed(tmp_path):
    path = set_path("shards_many_calls", tmp_path)
    for index in tmp_path.glob("*.db"):
        index.unlink()
    assert plain(read_all(path)) == plain(read_all(set_path("shards_many_calls")))


def test_one_path_means_its_set_and_a_list_or_pattern_means_those_files():
    about, first = expected("shards_many_calls"), set_path("shards_many_calls")
    stem, counts = first[:-1], about["rows_per_file"]

    def rows_of(files):
        return open_source(files).layout().file_rows.tolist()

    assert rows_of(stem + "2") == counts
    assert rows_of([stem + "2", stem + "0", stem + "2"]) == [counts[2], counts[0], counts[2]]
    assert rows_of(stem + "{0..1}") == counts[:2]
    assert rows_of(stem + "*") == counts  # The pattern also matches the .db files.


def test_a_row_is_located_in_its_own_file():
    source = open_source(set_path("shards_many_calls"))
    first = int(source.layout().file_rows[0])
    assert source.locate(first - 1) == f"row {first - 1} of {source.names[0]}"
    assert source.locate(first) == f"row 0 of {source.names[1]}"
