"""Torch's objects on their way to the workers of ``aioloader.DataLoader``."""

import io
import pickle

import numpy as np
import pytest
import torch

import aioloader as al
from aioloader._workers.pickling import programs


def test_a_shared_tensor_is_warned_about():
    programs.dumps([torch.ones(2), torch.default_generator])
    with pytest.warns(UserWarning, match="shared memory.*start_method"):
        programs.dumps(torch.ones(2).share_memory_())


def test_a_tensor_over_a_mapped_file_travels_by_its_path(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(100, 100))
    file = io.BytesIO()
    programs._ProgramPickler(file, None).dump(torch.from_numpy(rows)[3:, 1])
    rows[3, 1] = 5
    assert pickle.loads(file.getvalue())[:2].tolist() == [5, 0]


def test_bfloat16_names_the_way_out():
    with pytest.raises(TypeError, match=r"field 'x'.*collate_fn"):
        al.default_collate([{"x": torch.ones(2, dtype=torch.bfloat16)}] * 2)
