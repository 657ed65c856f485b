"""The ``photos`` workload: real photographs, each given a random resized crop to 224."""

import io
import math
import random

import numpy as np

SIDE = 224
_WIDTH, _HEIGHT = 500, 375


def jpegs(rng, count):
    """Yield different views of the four photographs that come with scikit-image."""
    from PIL import Image
    from skimage import data

    scenes = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    for index in range(count):
        scene = Image.fromarray(scenes[index % len(scenes)])
        zoom = min(scene.width / _WIDTH, scene.height / _HEIGHT) * rng.uniform(0.8, 1)
        width, height = _WIDTH * zoom, _HEIGHT * zoom
        left, top = rng.uniform(0, scene.width - width), rng.uniform(0, scene.height - height)
        box = left, top, left + width, top + height
        file = io.BytesIO()
        scene.resize((_WIDTH, _HEIGHT), box=box).save(file, "JPEG", quality=90)
        yield file.getvalue()


def crop_with_pillow(sample):
    """Make the calls to Pillow that torchvision's ``RandomResizedCrop`` makes."""
    from PIL import Image

    image = Image.open(io.BytesIO(sample["data"]))
    while True:
        area = image.width * image.height * random.uniform(0.08, 1)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= image.width and height <= image.height:
            break
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    part = image.crop((left, top, left + width, top + height))
    pixels = np.array(part.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    return {"data": pixels, "label": sample["label"]}


def crop_with_vision(sample, rng):
    from aioloader import vision

    return {"data": vision.random_resized_crop(sample["data"], SIDE, rng), "label": sample["label"]}


def is_crop_of(jpeg, pixels):
    """Return whether these pixels have the right shape, some detail, and this image's colours."""
    from PIL import Image

    def colours(image):
        return (np.asarray(image) >> 4) @ np.array([256, 16, 1])

    if (pixels.shape, pixels.dtype) != ((SIDE, SIDE, 3), np.uint8):
        return False
    known = np.isin(colours(pixels), colours(Image.open(io.BytesIO(jpeg))))
    return pixels.std(axis=(0, 1)).max() > 1 and known.mean() > 0.98
