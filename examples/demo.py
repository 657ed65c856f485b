"""Decode a MindRecord set in worker processes, and take shuffled batches with `async for`."""

import asyncio
import zlib
from pathlib import Path

import numpy as np
from tqdm import tqdm

import aioloader as al

SHAPES = Path(__file__).parent / "data" / "shapes.mindrecord0"
EPOCHS = 100


def decode(sample):
    pixels = np.frombuffer(zlib.decompress(sample["image"]), np.uint8).reshape(32, 32)
    return {"image": pixels / np.float32(255), "label": sample["label"]}


async def main():
    data = al.read_mindrecord(SHAPES).map(decode)
    await data.open()

    async with al.DataLoader(data, batch_size=64, shuffle=True) as loader:
        with tqdm(total=EPOCHS * len(data), unit=" images", unit_scale=True, disable=None) as bar:
            for _ in range(EPOCHS):  # Each pass is the next epoch, in a new order.
                async for batch in loader:
                    images, labels = batch["image"], batch["label"]
                    bar.update(len(images))  # A training step goes here.

    stats = loader.stats()
    print(f"Last batch: {images.dtype}{list(images.shape)} images, labels {labels[:8]}...")
    print(f"{EPOCHS} epochs of {len(data):,} images at {stats.samples_per_second:,.0f} images/s\n")
    print(stats)


if __name__ == "__main__":
    asyncio.run(main())
