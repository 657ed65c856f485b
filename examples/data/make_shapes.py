"""Draw the demo's images, and have MindSpore write them beside this file."""

import zlib
from pathlib import Path

import numpy as np
from mindspore.mindrecord import FileWriter

y, x = np.mgrid[:32, :32]
rng = np.random.default_rng(0)


def draw(label: int) -> np.ndarray:
    radius = rng.integers(5, 11)
    across, down = abs(x - rng.integers(11, 21)), abs(y - rng.integers(11, 21))
    square = np.maximum(across, down) <= radius
    disc = np.hypot(across, down) <= radius
    diamond = across + down <= radius
    cross = square & (np.minimum(across, down) <= 1)
    return ([square, disc, diamond, cross][label] * rng.integers(128, 256)).astype(np.uint8)


writer = FileWriter(str(Path(__file__).with_name("shapes.mindrecord")), 2, overwrite=True)
writer.set_header_size(16 << 10)
writer.set_page_size(32 << 10)
writer.add_schema({"image": {"type": "bytes"}, "label": {"type": "int32"}}, "shapes")
writer.write_raw_data(
    [{"image": zlib.compress(draw(n % 4).tobytes(), 9), "label": n % 4} for n in range(1024)]
)
writer.commit()
