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

    def in_whole_pixels(self) -> tuple[tuple[slice, slice], "Box"]:
        """Return the rows and columns that this box touches, and the box within those."""
        top, left, height, width = self
        rows = slice(int(top), math.ceil(top + height))
        columns = slice(int(left), math.ceil(left + width))
        return (rows, columns), Box(top % 1, left % 1, height, width)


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
