"""From the bytes of an image file to an RGB array, with the usual crops. It needs ``vision``.

Every function takes the bytes, or Hugging Face's ``{"bytes": ..., "path": ...}``. It returns a new
``uint8`` array of shape (height, width, 3), and raises ``DataError`` for bytes that are no whole
image. Transparency is laid over white, and EXIF orientation is applied unless ``upright=False``.
"""

import operator
from typing import TypeAlias

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader.vision._decoding import Data, Decoded, Jpeg, open_image
from aioloader.vision._geometry import (
    Box,
    Shape,
    margin_for,
    random_box,
    reduction_for,
    with_shorter_side,
)
from aioloader.vision._resizing import as_array, resized

__all__ = ["center_crop", "decode", "random_resized_crop"]

_Size: TypeAlias = int | tuple[int, int]


def decode(data: Data, *, upright: bool = True) -> Bytes:
    """Return the whole image."""
    image = open_image(data, upright)
    return _turned(image, image.whole())


def random_resized_crop(
    data: Data,
    size: _Size,
    rng: np.random.Generator,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    upright: bool = True,
) -> Bytes:
    """Return a random part of the image, resized, as torchvision's ``RandomResizedCrop`` does.

    Args:
        data: The bytes of an image file.
        size: The result's side, or its (height, width).
        rng: Decides the part. Pass the generator that ``random_map`` gives.
        scale: The least and the most of the image's area that the part covers.
        ratio: The least and the most of the part's width over its height.
        upright: Whether the part is taken from the image as its EXIF orientation turns it.
    """
    shape = _shape_of(size)
    for name, (least, most) in (("scale", scale), ("ratio", ratio)):
        if not 0 < least <= most:
            raise ValueError(f"{name} must be (least, most), both above 0, not {least, most}.")
    if not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a NumPy Generator, as random_map gives one, not {rng!r}.")
    image = open_image(data, upright)
    box, shape = _as_stored(image, random_box(_upright_shape(image), rng, scale, ratio), shape)
    return _turned(image, resized(image.part(box, reduction_for(box, shape)), shape))


def center_crop(
    data: Data, size: _Size, *, resize: int | None = None, upright: bool = True
) -> Bytes:
    """Return the middle of the image, as torchvision's ``Resize`` and ``CenterCrop`` do.

    Args:
        data: The bytes of an image file.
        size: The result's side, or its (height, width). A smaller image is padded with black.
        resize: The length to which the image's shorter side is scaled first, if any.
        upright: Whether the middle is taken from the image as its EXIF orientation turns it.
    """
    shape = _shape_of(size)
    image = open_image(data, upright)
    whole = original = _upright_shape(image)
    if resize is not None:
        whole = with_shorter_side(whole, _side("resize", resize))
    height, width = min(shape.height, whole.height), min(shape.width, whole.width)
    top, left = round((whole.height - height) / 2), round((whole.width - width) / 2)
    down, across = original.height / whole.height, original.width / whole.width
    box = Box(top * down, left * across, height * down, width * across)
    box, stored = _as_stored(image, box, Shape(height, width))
    if whole == original:
        middle = as_array(image.part(box, 1).rgb, stored)
    else:
        part = image.part(box, reduction_for(box, stored), margin_for(box, stored))
        middle = resized(part, stored)
    middle = _turned(image, middle)
    if (height, width) == shape:
        return middle
    rows, columns = shape.height - height, shape.width - width
    return np.pad(middle, [*((n // 2, n - n // 2) for n in (rows, columns)), (0, 0)])


def _upright_shape(image: Jpeg | Decoded) -> Shape:
    return image.shape if image.turn is None else image.turn.shape(image.shape)


def _as_stored(image: Jpeg | Decoded, box: Box, result: Shape) -> tuple[Box, Shape]:
    """Translate an upright crop to the stored pixels, so that only its small result is turned."""
    if image.turn is None:
        return box, result
    return image.turn.stored_box(box, _upright_shape(image)), image.turn.shape(result)


def _turned(image: Jpeg | Decoded, pixels: Bytes) -> Bytes:
    return pixels if image.turn is None else image.turn.apply(pixels)


def _shape_of(size: _Size) -> Shape:
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return Shape(_side("size", sides[0]), _side("size", sides[1]))


def _side(name: str, value: object) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be in whole pixels, not {value!r}.")
    if (side := operator.index(value)) < 1:
        raise ValueError(f"{name} must be at least 1 pixel, not {side}.")
    return side
