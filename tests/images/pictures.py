import io

import numpy as np
from PIL import Image


def picture(width=160, height=120):
    """Return blotches of colour with some grain, so that a shift by a pixel shows."""
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    field = np.asarray(Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((field + rng.normal(0, 3, field.shape)).clip(0, 255).astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def by_pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")
