"""``to_device``, ``pin_memory`` and forked workers on a real GPU.

These use unittest, so that a machine with a GPU needs nothing but torch beside this package.
"""

import asyncio
import gc
import importlib.util
import os
import unittest
import warnings

import numpy as np

import aioloader as al

if HAS_TORCH := importlib.util.find_spec("torch") is not None:
    import torch

    import aioloader.torch

ROWS, WIDTH, BATCH = 512, 1 << 16, 8
"""A batch is 2 MiB, so that its copy takes long enough for a race to show."""

MILLISECOND = 2_000_000
"""In cycles, on a GPU of about 2 GHz."""


class Rows:
    """Each row is filled with its own number."""

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return {"x": np.full(WIDTH, index, np.float32), "pid": os.getpid(), "name": str(index)}


class Tensors(Rows):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": torch.from_numpy(row["x"]) * torch.ones(WIDTH)}


class UsesTheGpu(Rows):
    def __getitem__(self, index):
        return torch.full((2,), index, device="cuda").cpu()


def ours(**options):
    return al.DataLoader(Rows(), BATCH, **{"num_workers": 2, "to_device": "cuda"} | options)


def pinning(**options):
    return aioloader.torch.DataLoader(Tensors(), BATCH, pin_memory=True, **options)


def on_gpu(loader):
    return (batch["x"].to("cuda", non_blocking=True) for batch in loader)


def memory():
    """Return the bytes that torch holds on the GPU and pinned, and those that are resident."""
    torch.cuda.synchronize()
    gc.collect()
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    # Older releases of torch do not count pinned memory, which is then in the resident figure.
    pinned = getattr(torch.cuda, "host_memory_stats", dict)().get("allocated_bytes.current", 0)
    return np.array([torch.cuda.memory_reserved(), pinned, resident])


@unittest.skipUnless(HAS_TORCH and torch.cuda.is_available(), "needs torch and a GPU")
class GpuTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(warnings.catch_warnings(action="error"))
        torch.zeros(1, device="cuda")  # Every test runs after CUDA has started.

    def assert_every_row_is_whole(self, batches):
        """Read each batch late, behind a slow kernel, when its memory could have been reused."""
        extremes = []
        for batch in batches:
            self.assertTrue(batch.is_cuda)
            torch.cuda._sleep(3 * MILLISECOND)
            extremes.append(torch.stack(batch.aminmax(dim=1)))
        self.assertEqual(torch.cat(extremes, dim=1).tolist(), [list(range(ROWS))] * 2)

    def assert_loading_goes_on_during_a_step(self, loader, move):
        def read(batches):
            with torch.cuda.stream(reading):
                return [row for batch in batches for row in move(batch)[:, -1].cpu().tolist()]

        reading = torch.cuda.Stream()
        read(loader)  # The first use of a kernel, or of new memory, waits for the whole GPU.
        batches = iter(loader)
        next(batches)
        step_ended = torch.cuda.Event()
        torch.cuda._sleep(3000 * MILLISECOND)
        step_ended.record()
        rows = read(batches)
        self.assertFalse(step_ended.query(), "The epoch's copies waited for the step.")
        self.assertEqual(rows, list(range(BATCH, ROWS)))
        step_ended.synchronize()

    def assert_memory_is_flat(self, run_epoch):
        for _ in range(5):
            run_epoch()
        before = memory()
        for _ in range(20):
            run_epoch()
        # An epoch is 128 MiB. A pass that ran further ahead than the first five may add a little.
        grown = (memory() - before) >> 20
        self.assertLess(grown.max(), 128, f"MiB more on the GPU, pinned and resident: {grown}")

    def test_to_device_delivers_every_value(self):
        for options in ({}, {"num_workers": 0}, {"start_method": "spawn"}):
            with self.subTest(**options), ours(**options) as loader:
                self.assert_every_row_is_whole(batch["x"] for batch in loader)

    def test_to_device_delivers_every_value_to_a_consumer_on_another_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()), ours() as loader:
            self.assert_every_row_is_whole(batch["x"] for batch in loader)

    def test_to_device_delivers_every_value_under_async_for(self):
        async def epoch():
            async with ours() as loader:
                return [batch["x"] async for batch in loader]

        self.assert_every_row_is_whole(asyncio.run(epoch()))

    def test_a_function_uses_the_consumers_gpu(self):
        last = torch.cuda.device_count() - 1
        with (
            torch.cuda.device(last),
            ours(to_device=lambda batch: torch.from_numpy(batch["x"]).cuda()) as loader,
        ):
            batches = list(loader)
            self.assertEqual({batch.device.index for batch in batches}, {last})
            self.assert_every_row_is_whole(batches)

    def test_pin_memory_delivers_every_value(self):
        for workers in (0, 2):
            with self.subTest(workers=workers):
                loader = pinning(num_workers=workers)
                self.assertTrue(all(batch["x"].is_pinned() for batch in loader))
                self.assert_every_row_is_whole(on_gpu(loader))

    def test_to_device_overlaps_the_step(self):
        with ours() as loader:
            self.assert_loading_goes_on_during_a_step(loader, lambda batch: batch["x"])

    def test_pin_memory_overlaps_the_step(self):
        self.assert_loading_goes_on_during_a_step(
            pinning(num_workers=2), lambda batch: batch["x"].to("cuda", non_blocking=True)
        )

    def test_to_device_keeps_memory_flat_over_passes_and_loaders(self):
        def two_passes_of_a_new_loader():
            with ours() as loader:
                for _ in range(2):
                    for batch in loader:
                        batch["x"].sum().item()

        self.assert_memory_is_flat(two_passes_of_a_new_loader)

    def test_pin_memory_keeps_memory_flat_over_passes(self):
        loader = pinning(num_workers=2)
        self.assert_memory_is_flat(lambda: [batch.sum().item() for batch in on_gpu(loader)])

    def test_workers_are_forked_after_cuda_has_started(self):
        held = torch.arange(4, device="cuda")
        with al.DataLoader(Tensors(), BATCH, num_workers=2, to_device="cuda") as loader:
            for _ in range(2):
                batches = list(loader)
                pids = {pid for batch in batches for pid in batch["pid"].tolist()}
                self.assertNotIn(os.getpid(), pids)
                self.assert_every_row_is_whole(batch["x"] for batch in batches)
        self.assertEqual(held.tolist(), [0, 1, 2, 3])

    def test_a_dataset_that_uses_the_gpu_is_told_to_spawn(self):
        with (
            al.DataLoader(UsesTheGpu(), BATCH, num_workers=1) as loader,
            self.assertRaisesRegex(RuntimeError, "spawn"),
        ):
            next(iter(loader))
        for method in ("spawn", "thread"):
            with al.DataLoader(UsesTheGpu(), BATCH, num_workers=1, start_method=method) as loader:
                self.assertEqual(next(iter(loader))[:, 0].tolist(), list(range(BATCH)))

    def test_a_batchers_callers_keep_their_rows_of_a_cuda_graphs_output(self):
        given, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = given * 10

        def model(requests):
            given.copy_(torch.tensor(requests))
            graph.replay()
            return output

        async def ask():
            async with al.Batcher(model, 2) as batcher:
                return await asyncio.gather(*map(batcher.submit, range(6)))

        self.assertEqual(torch.stack(asyncio.run(ask())).tolist(), list(range(0, 60, 10)))
