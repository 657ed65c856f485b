"""Antialiased bilinear resizing, with vector instructions and the GIL released.

The compiled core does it where the processor has AVX2, and cykooz.resizer elsewhere. They give the
same pixels.
"""

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Bytes
from aioloader.vision._geometry import Part, Shape
from aioloader.vision._libraries import resizer

_RGB = resizer.PixelType.U8x3
_BILINEAR = resizer.ResizeAlg.convolution(resizer.FilterType.bilinear)
_ROUNDING = 1e-9
"""Taken off a box that reaches the image's edge, which neither resizer may pass."""


def resized(part: Part, shape: Shape) -> Bytes:
    """Return the part's box in a new shape. Pixels around the box blend into its edge."""
    rgb, (height, width), box = part
    if box.left + box.width > width:
        box = box._replace(width=width - box.left - _ROUNDING)
    if box.top + box.height > height:
        box = box._replace(height=height - box.top - _ROUNDING)
    if native.compiled is not None and native.compiled.VECTOR:
        pixels = np.empty((*shape, 3), np.uint8)
        native.compiled.resize(rgb, part.shape, box, pixels, shape)
        return pixels
    crop = resizer.CropBox(box.left, box.top, box.width, box.height)
    source = resizer.ImageData(width, height, _RGB, rgb)
    result = resizer.ImageData(shape.width, shape.height, _RGB)
    resizer.Resizer().resize(source, result, resizer.ResizeOptions(_BILINEAR, crop_box=crop))
    return as_array(result.get_buffer(), shape)


def as_array(rgb: bytes, shape: Shape) -> Bytes:
    """Return a copy of the pixels that may be written to."""
    return np.frombuffer(bytearray(rgb), np.uint8).reshape(*shape, 3)
