"""Libraries with threads or generators of their own work in a fork, after the script used them."""

import pytest
import torch

from aioloader.torch import DataLoader
from tests.promises.kit import output_of
from tests.workers.kit import needs_fork, results

pytestmark = needs_fork


@pytest.mark.parametrize("tokenizers_setting", [{}, {"TOKENIZERS_PARALLELISM": "true"}], ids=str)
def test_thread_pools_that_the_script_has_used_stop_no_worker(tmp_path, tokenizers_setting):
    source = """
        import warnings, jax.numpy, numpy as np, pyarrow as pa, pyarrow.parquet as pq, torch
        from tokenizers import Tokenizer, models
        import aioloader as al, aioloader.torch

        def work(_):
            ones = np.ones((300, 300))
            return [
                int(torch.ones(1 << 20).abs().sum()),
                int((ones @ ones).sum()),
                len(tokenizer.encode_batch(["a"] * 500)),
                pq.read_table("a.parquet").num_rows,
            ]

        torch.set_num_threads(2)
        jax.numpy.ones(1).sum()
        tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
        pq.write_table(pa.table({"a": range(999), "b": range(999)}), "a.parquet", 10)
        expected = work(0)
        warnings.simplefilter("error")
        for kind in (al.DataLoader, aioloader.torch.DataLoader):
            print(list(kind([0], num_workers=1, collate_fn=work)) == [expected])
    """
    assert output_of(tmp_path, source, JAX_PLATFORMS="cpu", **tokenizers_setting) == "True\nTrue\n"


def test_a_held_generator_of_torch_never_repeats():
    held = {"generator": torch.Generator().manual_seed(0)}

    def draw(index):
        return torch.rand(1, **held).item()

    assert len(set(results(draw))) == 4
    assert results(draw) == results(draw, num_workers=1)


def test_the_workers_of_torchs_loader_have_their_own_offsets(tmp_path):
    both = torch.multiprocessing.get_context("fork").Barrier(2, timeout=30)

    def read(index):
        file.seek(index)
        both.wait()
        return file.read(1)

    (tmp_path / "a").write_bytes(b"ab")
    with open(tmp_path / "a", "rb", buffering=0) as file:
        loader = DataLoader([0, 1], None, num_workers=2, collate_fn=read)
        assert list(loader) == [b"a", b"b"]
