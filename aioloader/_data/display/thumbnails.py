"""Small pictures of the values that are images. Without Pillow, there are none."""

import base64
import io
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.errors import log_fallback
from aioloader._data.display.text import array_type

_SIDE = 96
_LEAST_SIDE = 8
_MOST_PIXELS = 64 << 20
_CHANNELS = (1, 3, 4)
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows many more, and runs another program for some."""


class Thumbnail(NamedTuple):
    url: str
    caption: str


def thumbnail(value: Any) -> Thumbnail | None:
    """Return a picture of encoded bytes, a Pillow image, or an array that is shaped like one."""
    if isinstance(value, dict):  # Hugging Face's Parquet files hold {"bytes": ..., "path": ...}.
        value = value.get("bytes")
    if find_spec("PIL") is None:
        return None
    from PIL import Image, UnidentifiedImageError

    try:
        if isinstance(value, bytes):
            image: Image.Image = Image.open(io.BytesIO(value), formats=_FORMATS)
            caption = f"{image.format} {image.width}x{image.height}, {len(value):,} bytes"
        elif isinstance(value, Image.Image):
            image, caption = value.copy(), f"{value.mode} {value.width}x{value.height}"
        elif getattr(value, "ndim", 0) > 1 and (pixels := _pixels(np.asarray(value))) is not None:
            image, caption = Image.fromarray(pixels), array_type(value)
        else:
            return None
        if image.width * image.height > _MOST_PIXELS:
            return None
        if image.mode.startswith(("I", "F")):  # Pillow would clip their 16 or 32 bits to 8.
            image = Image.fromarray(_stretched(np.asarray(image)))
        image.thumbnail((_SIDE, _SIDE))
        page = Image.new("RGBA", image.size, "white")
        page.alpha_composite(image.convert("RGBA"))
        page.convert("RGB").save(encoded := io.BytesIO(), "JPEG", quality=85)
    except UnidentifiedImageError:
        return None
    except Exception:  # Pillow answers damage with many types.
        log_fallback("A value looks like an image but cannot be drawn, so it is shown as text.")
        return None
    return Thumbnail(
        f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}", caption
    )


def _pixels(array: Array) -> Array | None:
    """Return ``uint8`` pixels with the channels last, or ``None`` if the array is no image.

    Floats count only with an axis of channels, and are stretched from their least to their most.
    """
    is_bytes = array.dtype == np.uint8
    if array.ndim == 2 and is_bytes:
        array = array[..., None]
    if array.ndim != 3 or not (is_bytes or array.dtype.kind == "f"):
        return None
    if array.shape[0] in _CHANNELS:
        array = np.moveaxis(array, 0, -1)
    if array.shape[2] not in _CHANNELS or min(array.shape[:2]) < _LEAST_SIDE:
        return None
    if not is_bytes:
        array = _stretched(array)
    return array[..., 0] if array.shape[2] == 1 else array


def _stretched(array: Array) -> Array:
    array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    pixels: Array = (array - array.min()) * 255 / (np.ptp(array) or 1)
    return pixels.astype(np.uint8)
