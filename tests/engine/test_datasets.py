import asyncio
import pickle

import numpy as np
import pytest

import aioloader as al


class Squares(al.Dataset):
    def __init__(self, size=10):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return range(self.size)[index] ** 2


def load(dataset, batch_size=4, **options):
    with al.DataLoader(dataset, batch_size, num_workers=0, **options) as loader:
        return list(loader)


def flat(dataset, batch_size=4, **options):
    return np.concatenate(load(dataset, batch_size, **options)).tolist()


def draw(sample, rng):
    return int(rng.integers(1 << 62))


def write(path, ids, width=2):
    schema = {"id": {"type": "int32"}, "x": {"type": "float32", "shape": [-1]}}
    with al.MindRecordWriter(path, schema | {"name": {"type": "string"}}) as writer:
        for one in ids:
            writer.write({"id": one, "x": np.full(width, one, np.float32), "name": f"n{one}"})
    return al.read_mindrecord(path)


def test_operations_chain_and_index_like_a_list():
    data = Squares().map(lambda x: x + 1).filter(lambda x: x % 2) + Squares(2)
    expected = [1, 5, 17, 37, 65, 0, 1]
    assert (len(data), list(data), data[-3], flat(data)) == (7, expected, 65, expected)
    with pytest.raises(IndexError, match="7 is out of range for a dataset of 7"):
        data[7]


async def test_a_filter_runs_once_however_many_ask():
    seen = []
    data = Squares().filter(lambda x: seen.append(x) or x > 9)
    assert seen == []
    await asyncio.gather(data.open(), data.open())
    assert (len(data), flat(data), len(seen)) == (6, [16, 25, 36, 49, 64, 81], 10)


def test_a_filter_that_fails_names_the_sample():
    with pytest.raises(ZeroDivisionError, match="sample 3"):
        len(Squares().filter(lambda x: 1 / (x - 9)))


def test_a_filter_sees_only_its_columns_and_the_batch_has_all(tmp_path):
    data = write(tmp_path / "a", range(9)).filter(lambda s: s == {"id": 4}, columns=["id"])
    (batch,) = load(data)
    assert (batch["id"].tolist(), batch["id"].dtype, batch["name"]) == ([4], np.int32, ["n4"])


def test_joined_files_are_gathered_in_the_schemas_dtypes(tmp_path):
    data = write(tmp_path / "a", range(5)) + write(tmp_path / "b", range(5, 12))
    batches = load(data, shuffle=True)
    for batch in batches:
        assert (batch["id"].dtype, batch["x"].dtype) == (np.int32, np.float32)
        assert batch["name"] == [f"n{one}" for one in batch["id"]]
        assert batch["x"][:, 1].tolist() == batch["id"].tolist()
    assert sorted(one for batch in batches for one in batch["id"]) == list(range(12))


def test_ragged_rows_are_named_with_their_files(tmp_path):
    data = write(tmp_path / "a", range(3)) + write(tmp_path / "b", range(3), width=5)
    with pytest.raises(ValueError, match=r"'x': sample 0 \(row 0 of .*a\).* 3 \(row 0 of .*b\)"):
        load(data)


def test_a_padded_batch_has_the_dtypes_of_the_others(tmp_path):
    pad = {"id": -1, "x": np.zeros(2), "name": ""}
    data = write(tmp_path / "a", range(3))
    (batch,) = load(data, rank=1, world_size=2, padded_sample=pad)
    assert (batch["id"].tolist(), batch["id"].dtype, batch["x"].dtype) == ([1, -1], "i4", "f4")
    arrays = al.ArrayDataset(np.arange(3, dtype=np.int8))
    ((column,),) = load(arrays, rank=1, world_size=2, padded_sample=(-1,))
    assert (column.tolist(), column.dtype) == ([1, -1], np.int8)


def test_getitems_is_called_once_a_batch():
    calls = []

    class Bulk(Squares):
        def __getitems__(self, keys):
            calls.append(keys)
            return [-key for key in keys]

    assert flat(Bulk(6).map(abs)) == list(range(6))
    assert calls == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.falls_back("__getitems__ returned")
def test_getitems_may_not_lose_a_sample():
    class Short(Squares):
        def __getitems__(self, keys):
            return keys[1:]

    with pytest.raises(ValueError, match=r"Short\.__getitems__ returned"):
        load(Short())


def test_without_a_batch_size_samples_come_as_they_are():
    assert load([{"a": 1}, "b"], None) == [{"a": 1}, "b"]
    assert load([1, 2], None, collate_fn=str) == ["1", "2"]


def test_each_map_and_each_copy_of_a_sample_draws_its_own_numbers():
    noisy = Squares(3).random_map(draw)
    twice = noisy.random_map(lambda first, rng: (first, draw(None, rng)))
    assert len({int(one) for batch in load(twice) for column in batch for one in column}) == 6
    assert len(set(flat(noisy + noisy))) == 6
    assert len(set(flat(al.Subset(noisy, [1, 1, 1])))) == 3
    assert len(set(flat(noisy, sampler=[1, 1, 1]))) == 3


def test_a_draw_follows_its_sample_through_orders_and_wrappers():
    noisy = Squares(6).random_map(draw)

    class Wrapper:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return noisy[index + 3]

    plain = flat(noisy, seed=5)
    assert sorted(flat(noisy, 3, seed=5, shuffle=True)) == sorted(plain)
    assert flat(noisy, seed=5, sampler=[4, 2]) == [plain[4], plain[2]]
    assert flat(Wrapper(), seed=5) == plain[3:] != flat(Wrapper(), seed=6)


def test_an_array_dataset_gives_tuples_and_cannot_be_changed_by_a_map():
    images = np.arange(12.0).reshape(4, 3)
    data = al.ArrayDataset(images[:, ::2], np.arange(4))
    ((x, y),) = load(data)
    assert (x.tolist(), y.tolist()) == (images[:, ::2].tolist(), [0, 1, 2, 3])
    load(data.map(lambda sample: sample[0].fill(-1)))
    assert images.min() == 0
    with pytest.raises(ValueError, match=r"\[4, 3\]"):
        al.ArrayDataset(images, np.arange(3))


def test_an_array_dataset_gives_batches_in_native_byte_order():
    data = al.ArrayDataset(np.arange(3, dtype=np.dtype(np.int32).newbyteorder()))
    for ((column,),) in (load(data), load(data.map(tuple))):
        assert (column.tolist(), column.dtype) == ([0, 1, 2], np.int32)


@pytest.mark.parametrize(("lengths", "sizes"), [([7, 3], [7, 3]), ([0.35, 0.35, 0.3], [4, 3, 3])])
def test_a_random_split_is_disjoint_whole_and_seeded(lengths, sizes):
    def split(seed):
        return [list(part) for part in al.random_split(range(10), lengths, seed=seed)]

    assert [len(part) for part in split(0)] == sizes
    assert sorted(one for part in split(0) for one in part) == list(range(10))
    assert split(0) == split(np.int64(0)) != split(1)


def test_a_split_must_add_up():
    with pytest.raises(ValueError, match="sum to 9"):
        al.random_split(range(10), [4, 5])


def test_a_seed_in_the_place_of_the_generator_is_told_the_way_out():
    with pytest.raises(TypeError, match=r"not 42\. .*seed="):
        al.random_split(range(10), [5, 5], 42)


def test_a_subset_takes_keys_of_any_form():
    data = {("a",): 1, ("a", "b"): 2, 3: 3}
    assert flat(al.Subset(data, list(data)[::-1])) == [3, 2, 1]


def test_a_subclass_of_subset_is_read_through_its_own_getitem():
    class Negated(al.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert flat(Negated(Squares(), [3, 1])) == [-9, -1]


def test_a_shared_list_reads_like_a_list():
    items = ["", "héllo \ud800", b"\0", {"a": [1]}, None]
    shared = pickle.loads(pickle.dumps(al.SharedList(iter(items))))
    assert (list(shared), shared[-2], shared[1:3]) == (items, {"a": [1]}, items[1:3])
    with pytest.raises(IndexError, match="5 items"):
        shared[5]


def test_a_hundred_billion_samples_start_at_once():
    with al.DataLoader(range(10**11), 64, shuffle=al.Shuffle.GLOBAL, num_workers=0) as loader:
        batch = next(iter(loader))
        assert len(loader) == 10**11 // 64
    assert len(set(batch.tolist())) == 64
    assert batch.max() > 10**10


def test_by_default_no_pool_starts_for_samples_that_only_need_collating(tmp_path):
    files = write(tmp_path / "a", range(9))
    assert len(files) == 9

    def workers(dataset):
        with al.DataLoader(dataset, 4) as loader:
            next(iter(loader))
            return loader.stats().workers

    plain = ([1, 2], iter([1, 2]), al.ArrayDataset(np.arange(3)), al.Subset(files, [1, 2]))
    assert [workers(dataset) for dataset in plain] == [0, 0, 0, 0]
    assert workers(files.map(len)) > 0


def test_a_pattern_does_not_mix_in_the_spare_shards_of_a_replaced_set(tmp_path):
    for shards in (3, 2):
        with al.MindRecordWriter(tmp_path / "set", shards=shards, overwrite=True) as writer:
            for row in range(6):
                writer.write({"id": row})
    assert len(al.read_mindrecord(tmp_path / "set0")) == 6
    with pytest.raises(al.DataError, match=r"set2 belong to different sets"):
        len(al.read_mindrecord(tmp_path / "set*"))


def test_a_path_in_place_of_a_dataset_is_told_the_way_out(tmp_path):
    for path in (tmp_path, "train.mindrecord"):
        with pytest.raises(TypeError, match=r"not a path.*read_mindrecord"):
            al.DataLoader(path)


@pytest.mark.slow
def test_a_long_chain_of_additions_loads():
    data = al.ConcatDataset([[0]])
    for number in range(1, 600):
        data += [number]
    (batch,) = al.DataLoader(data.map(abs), 600, num_workers=1)
    assert batch.tolist() == list(range(600))
