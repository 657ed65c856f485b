"""``to_device`` with torch's devices and stand-ins for a GPU. ``tests/gpu`` uses a real one."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch

import aioloader as al


def sample(row):
    return {"x": np.full(3, row[0], np.float32), "name": str(row[0])}


DATA = al.ArrayDataset(np.arange(64)).map(sample)


def test_the_cpu_gives_tensors_with_no_copy():
    kept = []

    def keep(batch, rng):
        kept.append(batch["x"])
        return batch | {"reversed": batch["x"][::-1]}

    with al.DataLoader(DATA, 2, num_workers=0, batch_map=keep, to_device="cpu") as loader:
        batch = next(iter(loader))
    assert batch["x"].data_ptr() == kept[0].ctypes.data
    assert batch["name"] == ["0", "1"]
    assert batch["reversed"][:, 0].tolist() == [1, 0]


def test_another_device_gets_the_batch():
    with al.DataLoader(DATA, 2, num_workers=0, to_device=torch.device("meta")) as loader:
        assert next(iter(loader))["x"].is_meta


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="to_device cannot be 'gpu'"):
        al.DataLoader(DATA, to_device="gpu")


def test_a_gpu_copy_is_pinned_and_ends_before_its_batch_is_delivered(monkeypatch):
    """The calls that a GPU would get, with the device "meta" standing in for it."""
    calls, meta, empty_like = [], torch.device("meta"), torch.empty_like
    main = types.SimpleNamespace(device=meta)
    side = types.SimpleNamespace(device=meta, synchronize=lambda: calls.append("wait"))

    @contextlib.contextmanager
    def use(stream):
        calls.append("side" if stream is side else "main")
        yield

    def pinned_like(tensor, pin_memory):
        calls.append("pin" if pin_memory else "pageable")
        return empty_like(tensor)

    def record(tensor, stream):
        calls.append("keep for the step" if stream is main and tensor.is_meta else "wrong")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: main)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: calls.append("new stream") or side)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch, "empty_like", pinned_like)
    monkeypatch.setattr(torch.Tensor, "record_stream", record)

    def expand(batch, rng):
        return batch | {"expanded": torch.ones(1).expand(4)}

    with al.DataLoader(DATA, 64, num_workers=0, batch_map=expand, to_device="cuda") as loader:
        batch = next(iter(loader))
        one_pass = ["side", *["pin", "keep for the step"] * 2, "wait"]
        assert calls == ["new stream", *one_pass]
        list(loader)
        assert calls == ["new stream", *one_pass * 2]
    assert batch["x"].is_meta
    assert batch["expanded"].is_meta


def test_a_function_and_a_batchers_model_run_with_the_consumers_gpu(monkeypatch):
    """A stand-in for CUDA's rule that each thread starts on the first GPU."""
    local = threading.local()

    def current(*_):
        return getattr(local, "index", 0)

    @contextlib.contextmanager
    def use(index):
        local.index = index
        yield
        del local.index

    async def ask():
        async with al.Batcher(lambda requests: [current()], 1) as batcher:
            return await batcher.submit(None)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", current)
    monkeypatch.setattr(torch.cuda, "device", use)
    with use(3), al.DataLoader(DATA, 32, num_workers=0, to_device=current) as loader:
        assert list(loader) == [3, 3]
        assert asyncio.run(ask()) == 3


def test_a_function_runs_with_the_consumers_jax_device():
    script = """
import jax, numpy as np, aioloader as al
jax.config.update("jax_num_cpu_devices", 2)
data = al.ArrayDataset(np.arange(4))
with jax.default_device(jax.devices()[1]):
    with al.DataLoader(data, 4, num_workers=0, to_device=jax.device_put) as loader:
        [(batch,)] = loader
assert batch.device == jax.devices()[1], batch.device
"""
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_a_batchers_callers_keep_their_rows_of_a_reused_tensor():
    output = torch.zeros(2, 3)

    def model(requests):
        return output.copy_(torch.tensor(requests)[:, None])

    async with al.Batcher(model, 2) as batcher:
        answers = await asyncio.gather(*map(batcher.submit, range(6)))
    assert torch.stack(answers)[:, 0].tolist() == list(range(6))
