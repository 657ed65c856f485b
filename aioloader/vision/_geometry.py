"""Which part of an image a crop takes, and how small the image may be decoded for it."""

import math
from typing import NamedTuple

import numpy as np

_TRIES = 10
_REDUCTIONS = (8, 4, 2)
"""libjpeg-turbo also scales by other eighths, but more slowly than it decodes at full size."""


class Shape(NamedTuple):
    height: int
    width: int


class Box(NamedTuple):
    """A part of an image, in pixels. Its edges may lie inside pixels."""

    top: float
    left: float
    height: float
    width: float

    def divided(self, reduction: int) -> "Box":
        return Box(*(value / reduction for value in self))

    def touched(self, image: Shape, margin: int) -> tuple[slice, slice]:
        """Return the image's rows and columns that this box touches, and some more around them."""
        top, left, height, width = self
        bottom, right = math.ceil(top + height) + margin, math.ceil(left + width) + margin
        rows = slice(max(int(top) - margin, 0), min(bottom, image.height))
        return rows, slice(max(int(left) - margin, 0), min(right, image.width))


class Part(NamedTuple):
    """Some rows and columns of an image, and where a box lies among them."""

    rgb: bytes
    """cykooz.resizer takes no other kind of buffer."""
    shape: Shape
    box: Box

    @classmethod
    def of(cls, rgb: bytes, rows: slice, columns: slice, box: Box) -> "Part":
        """Make a part from its place, and the box's, in the whole image."""
        shape = Shape(rows.stop - rows.start, columns.stop - columns.start)
        inside = Box(box.top - rows.start, box.left - columns.start, box.height, box.width)
        return cls(rgb, shape, inside)


def random_box(
    image: Shape, rng: np.random.Generator, scale: tuple[float, float], ratio: tuple[float, float]
) -> Box:
    """Draw a box by torchvision's rule: the first of ten tries that fits, or else the middle."""
    # Always as many draws, so that what the caller draws next does not depend on the image.
    down, across, *draws = rng.random(2 + 2 * _TRIES).tolist()
    for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
        area = image.height * image.width * (scale[0] + area_draw * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** ratio_draw
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= image.height and 0 < width <= image.width:
            top = int(down * (image.height - height + 1))
            return Box(top, int(across * (image.width - width + 1)), height, width)
    height = max(1, min(image.height, round(image.width / ratio[0])))
    width = max(1, min(image.width, round(image.height * ratio[1])))
    return Box((image.height - height) // 2, (image.width - width) // 2, height, width)


def with_shorter_side(image: Shape, side: int) -> Shape:
    """Return the shape scaled so that its shorter side has this length."""
    return Shape(*(length * side // min(image) for length in image))


def reduction_for(box: Box, result: Shape) -> int:
    """Return the largest factor by which a decoder may shrink, with no need to enlarge after."""
    most = min(box.height / result.height, box.width / result.width)
    return next((reduction for reduction in _REDUCTIONS if reduction <= most), 1)


def margin_for(box: Box, result: Shape) -> int:
    """Return how many pixels around a box are enough for all that blend into its resized edge."""
    return math.ceil(max(box.height / result.height, box.width / result.width)) + 1
