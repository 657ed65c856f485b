"""What a packed row holds, where its tokens come from, and what is refused."""

import asyncio
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from tests.packing.kit import documents, indexed, job, quietly, rows_of, tokens_in, tokens_of
from tests.promises.kit import local, saved, told
from tests.support.fixtures import server  # noqa: F401

LENGTHS = [5, 0, 12, 3, 40, 1, 7] * 6


def whole(data, size=100, **options):
    with local(data, size, **options) as loader:
        return {name: column.tolist() for name, column in next(iter(loader)).items()}


def tokenize(row):
    return {"input_ids": [int(word) for word in row["text"].split()], "text": row["text"]}


def write_corpus(folder):
    texts = [" ".join(map(str, one)) for one in tokens_of(LENGTHS)]
    for shard in range(2):
        table = pa.table({"text": texts[21 * shard : 21 * shard + 21]})
        pq.write_table(table, folder / f"{shard}.parquet", row_group_size=8)
    return al.read_parquet(folder / "*.parquet")


def test_a_row_has_its_columns_positions_segments_and_fill():
    samples = [
        {"input_ids": ids, "labels": np.array(ids, "i2"), "weight": [0.5] * len(ids)}
        | {"attention_mask": [1] * len(ids), "title": object()}
        for ids in ([1, 2, 3], [], [4, 5, 6])
    ]
    data = indexed(samples).pack(4, pad={"input_ids": 9})
    assert whole(data) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 9, 9]],
        "labels": [[-100, 2, 3, -100], [-100, 6, -100, -100]],
        "weight": [[0.5] * 4, [0.5, 0.5, 0, 0]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 0, 0]],
        "segment_ids": [[1, 1, 1, 2], [1, 1, 0, 0]],
        "use_cache": False,
    }
    assert whole(data.map(dict)) == whole(data)
    named = whole(indexed(samples).pack(8, columns=["attention_mask"]))
    assert named["attention_mask"] == [[1] * 6 + [0, 0]]
    assert "input_ids" not in named
    with local(data, 2) as loader:
        assert next(iter(loader))["labels"].dtype == np.int64


@pytest.mark.slow
def test_every_kind_of_worker_and_source_gives_the_same_rows(tmp_path, server):  # noqa: F811
    expected = job(documents(LENGTHS).pack(16), 4)[0]
    corpus = write_corpus(server.root)
    data = corpus.map(tokenize).pack(16)
    assert job(data, 4, num_workers=2)[0] == expected
    remote = al.read_parquet(server.url("{0..1}.parquet"))
    assert job(remote.map_many(lambda rows: map(tokenize, rows)).pack(16), 4)[0] == expected
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            fresh = corpus.map(tokenize).pack(16)
            assert job(fresh, 4, executor=executor, num_workers=None)[0] == expected


def test_token_files_are_packed_with_no_cache(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 31, dtype="u2"))
    data = al.read_tokens(tmp_path / "a.npy", length=6)
    packed = (al.Subset(data, [4, 0]) + data[1:2]).pack(9)
    assert whole(packed)["input_ids"] == [[*range(25, 31), 1, 2, 3], [4, 5, 6, *range(7, 13)]]


async def test_coroutines_run_before_and_after_pack():
    loop, samples = asyncio.get_running_loop(), tokens_of(LENGTHS)

    class Fetched(al.Dataset):
        def __len__(self):
            return len(samples)

        async def __getitem__(self, index):
            assert asyncio.get_running_loop() is loop
            return samples[index]

    async def unchanged(row):
        return row

    packed = Fetched().map(np.array).pack(16)
    for data in (packed, Fetched().cache().pack(16).map(unchanged)):
        async with local(data, 4) as loader:
            steps = [rows_of(batch) async for batch in loader]
        assert tokens_in(steps) == tokens_in([samples])


def test_random_draws_before_and_after_pack_are_new_each_epoch_and_resume():
    def cut(ids, rng):
        return ids[: rng.integers(40)]

    def mark(row, rng):
        return row | {"input_ids": row["input_ids"] + 100 * rng.integers(50)}

    before = documents(LENGTHS).random_map(cut)
    with local(before, None) as loader:
        assert tokens_in(job(before.pack(16), 2)[0]) == tokens_in([loader])
    with local(data := before.pack(16).random_map(mark), 2) as loader:
        assert list(map(rows_of, loader)) != list(map(rows_of, loader))
    first, state = job(data, 2, steps=2)
    with quietly("Every rank runs"):
        assert first + job(data, 2, 2, state=state, length=16)[0] == job(data, 2)[0]


def test_a_worker_killed_while_it_tokenises_changes_nothing(tmp_path):
    def fragile(ids):
        if len(ids) == 40 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ids

    with local(documents(LENGTHS).map(fragile).pack(16), 4, num_workers=2) as loader:
        assert list(map(rows_of, loader)) == job(documents(LENGTHS).pack(16), 4)[0]
        assert loader.stats().restarts == 1


def test_len_is_refused_and_count_steps_measures_the_coming_epoch():
    data = documents(LENGTHS).random_map(lambda ids, rng: ids[: rng.integers(40)]).pack(4)
    with local(data, 2) as loader:
        with pytest.raises(TypeError, match="count_steps"):
            len(loader)
        counts = [(loader.count_steps(), len(list(loader))) for _ in range(3)]
    assert all(counted == taken for counted, taken in counts)
    assert len(set(counts)) > 1
    assert local(range(5), 2).count_steps() == 3


def test_after_a_finished_state_count_steps_measures_the_next_epoch():
    data = documents(LENGTHS).random_map(lambda ids, rng: ids[: rng.integers(40)]).pack(2)
    first, state = job(data, 2)
    with local(data, 2) as loader:
        loader.load_state_dict(state)
        assert loader.count_steps() == len(list(loader)) != len(first)


def test_an_empty_sample_needs_no_column_and_integers_of_any_type_are_int64():
    samples = [{}, [], {"ids": np.array([1], "u8")}, np.array([]), {"ids": [2]}]
    with local(indexed(samples).pack(3, columns=["ids"])) as loader:
        (batch,) = loader
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[1, 2, 0]], np.int64)


def test_a_list_of_text_is_left_out_even_where_it_is_empty():
    samples = [{"input_ids": [1], "tags": ["a"]}, {"input_ids": [2], "tags": []}]
    assert job(indexed(samples).pack(2), 1)[0] == [[(1, 2)]]
    with pytest.raises(ValueError, match="lengths are unequal"):
        whole(indexed([{"input_ids": [1], "labels": []}]).pack(2))


def test_a_column_is_widened_to_hold_its_fill_value():
    assert whole(indexed([{"labels": [np.True_] * 2}]).pack(3))["labels"] == [[-100, 1, -100]]


@pytest.mark.parametrize("split", [True, False])
def test_skips_are_on_record_when_they_leave_no_row(split):
    with local(indexed(["not", "tokens"]).pack(4, split=split), on_error="skip") as loader:
        with pytest.raises(al.DataError, match="no array or list of numbers"):
            list(loader)
        assert loader.stats().skipped == [0, 1]


def test_a_dataset_that_grows_after_it_was_packed_is_refused():
    class Growing(list, al.Dataset):
        pass

    samples = Growing([[1]])
    data = samples.pack(4)
    assert job(data, 1)[0] == [[(1,)]]
    samples.append([2])
    with pytest.raises(al.DataError, match="has 2 samples, but had 1"):
        job(data, 1)


def test_a_short_rank_repeats_a_row_and_counts_it():
    with local(documents([12]).pack(4), 1, rank=1, world_size=2) as loader:
        assert list(map(rows_of, loader)) == [[(5, 6, 7, 8)], [(9, 10, 11, 12)]]
        assert loader.stats().padded == 1


@pytest.mark.parametrize("split", [True, False])
def test_another_tokenizer_is_a_state_error(split):
    _, state = job(documents(LENGTHS).pack(64, split=split), 1, steps=2)
    other = documents(LENGTHS).map(lambda ids: [*ids, 0]).pack(64, split=split)
    with pytest.raises(al.StateError, match="tokenizer"):
        job(other, 1, state=state)


def test_whole_samples_do_not_resume_under_another_length():
    _, state = job(documents(LENGTHS).pack(64, split=False), 1, steps=2)
    with pytest.raises(al.StateError, match=r"pack\(64"):
        job(documents(LENGTHS).pack(32, split=False), 1, state=state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda row: {"input_ids": [1] * 99}, "99 tokens does not fit a row of 64"),
        (lambda row: {"input_ids": [1], "labels": [1, 2]}, "lengths are unequal"),
        (lambda row: row, "no array or list of numbers"),
        (lambda row: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_sample_is_named_or_skipped_on_record(tmp_path, spoil, message):
    bad = " ".join(map(str, tokens_of(LENGTHS)[23]))
    corpus = write_corpus(tmp_path).map(
        lambda row: (spoil if row["text"] == bad else tokenize)(row)
    )
    data = al.mix({"web": corpus.pack(64, split=False)}, {"web": 1})
    with local(data, 2, on_error="skip") as loader:
        assert 230001 not in tokens_in([rows_of(next(iter(loader))) for _ in range(3)])
        assert loader.stats().skipped == [("web", 23)]
        assert message in loader.stats().skip_reasons[0]
    with pytest.raises((ValueError, ZeroDivisionError)) as raised:
        job(data, 2, steps=3)
    assert all(part in told(raised.value) for part in (message, "'web'", "row 2 of", "1.parquet"))


@pytest.mark.filterwarnings("ignore:Every rank runs the maps")
def test_a_failure_that_another_rank_may_not_meet_is_never_skipped():
    data = documents(LENGTHS).map(lambda ids: os.stat("/absent") if len(ids) == 3 else ids)
    with pytest.raises(FileNotFoundError) as raised:
        list(local(data.pack(8), 1, on_error="skip", rank=0, world_size=2))
    assert "sample 3" in told(raised.value)


@pytest.mark.falls_back("found the column")
def test_samples_with_other_columns_are_refused():
    data = indexed([{"input_ids": [1]}, {"input_ids": [2], "labels": [2]}]).pack(4)
    with pytest.raises(ValueError, match=r"'labels'.* in sample 1 .* not in sample 0"):
        whole(data)


def test_ranks_are_warned_once_if_any_source_has_no_shared_cache(tmp_path):
    alone = documents([1]).map(list)
    shared = alone.cache(tmp_path, key="v1").map(list).pack(4)
    local(shared, world_size=2)
    sources = {"a": shared, "b": alone.pack(4), "c": alone.cache().pack(4)}
    with pytest.warns(UserWarning, match="Every rank runs the maps") as caught:
        al.DataLoader(al.mix(sources, dict.fromkeys(sources, 1)), world_size=2)
    assert [one.filename for one in caught] == [__file__]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: data.pack(0), "length"),
        (lambda data: data.pack(4, columns="input_ids"), "list of names"),
        (lambda data: data.pack(4, pad=0), "pad maps"),
        (lambda data: data.pack(4, pad={"input_ids": "<pad>"}), "must be a number"),
        (lambda data: data.pack(4)[0], "no index"),
        (lambda data: data.pack(4).pack(4), "packed already"),
        (lambda data: local(data.pack(4).take(1), shard_by="block"), "take"),
        (lambda data: local(data.pack(4), sampler=[0]), "no sampler"),
        (lambda data: data.pack(4, weigh="samples"), "no weights"),
        (lambda data: whole(data.pack(4, columns=["ids"])), "named 'ids'"),
    ],
)
def test_a_misuse_names_the_way_out(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use(documents([3]))


def test_a_state_at_an_epochs_end_goes_on_with_the_next():
    with local(data := documents(LENGTHS).pack(16), 4, True) as loader:
        list(loader)
        state, second = saved(loader), [sorted(rows_of(batch)) for batch in loader]
    assert job(data, 4, state=state, shuffle=True)[0] == second
