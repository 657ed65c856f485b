"""Decoding: common JPEGs with simplejpeg, at a reduced scale if asked, and the rest with Pillow."""

import io
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader._base.errors import DataError, log_fallback
from aioloader.vision._geometry import Shape
from aioloader.vision._libraries import Image, simplejpeg
from aioloader.vision._orientation import Turn, turn_in_exif, turn_in_jpeg

Data: TypeAlias = bytes | bytearray | memoryview | Bytes | Mapping[str, Any]

_JPEG_START = b"\xff\xd8\xff"
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.I)
"""The complaints of libjpeg after which it fills in pixels. Pillow lets most of them pass."""


class Decoded:
    """An image that was decoded whole when it was opened."""

    def __init__(self, pixels: Bytes, turn: Turn | None) -> None:
        self._pixels = pixels
        self.turn = turn
        self.shape = Shape(*pixels.shape[:2])

    def pixels(self, reduction: int) -> tuple[Bytes, int]:
        return self._pixels, 1


class Jpeg:
    """A JPEG of which only the header has been read."""

    def __init__(self, data: memoryview, shape: Shape, turn: Turn | None) -> None:
        self._data = data
        self.turn = turn
        self.shape = shape

    def pixels(self, reduction: int) -> tuple[Bytes, int]:
        """Return the pixels, shrunk by this factor if possible, and the factor that was used."""
        height, width = (-(-side // reduction) for side in self.shape)
        # Below 8 pixels, several of the decoder's scales give the same shape.
        if reduction == 1 or max(self.shape) < 8:
            reduction, height, width = 1, 0, 0
        try:
            return simplejpeg.decode_jpeg(self._data, min_height=height, min_width=width), reduction
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise _damaged(self._data, error) from None
            log_fallback("Pillow decodes a JPEG that simplejpeg refused.")
        return _decode_with_pillow(self._data, upright=False).pixels(1)


def open_image(data: Data, upright: bool) -> Jpeg | Decoded:
    """Return an image whose size is known and allowed.

    Its ``shape`` and ``pixels`` are as stored. Its ``turn``, if any, makes them upright.
    """
    view = _as_view(data)
    if view[: len(_JPEG_START)] == _JPEG_START:
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(view)
        except (ValueError, KeyError):
            log_fallback("Pillow decodes a JPEG whose header simplejpeg refused.")
        else:
            # The two libraries turn CMYK into RGB differently, and users expect Pillow's colours.
            if colours not in ("CMYK", "YCCK"):
                limit = Image.MAX_IMAGE_PIXELS
                if limit is not None and height * width > 2 * limit:
                    raise _too_large(f"It claims {width} x {height} pixels.")
                return Jpeg(view, Shape(height, width), turn_in_jpeg(view) if upright else None)
    return _decode_with_pillow(view, upright)


def _as_view(data: object) -> memoryview:
    if isinstance(data, bytes | bytearray | memoryview):
        return memoryview(data).cast("B")
    if isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype == np.uint8:
        return np.ascontiguousarray(data).data
    if isinstance(data, Mapping) and "bytes" in data:  # Hugging Face's {"bytes": ..., "path": ...}.
        if data["bytes"] is None:
            # A downloaded table must not decide which of this machine's files are read.
            raise DataError(
                f"This image has no bytes, only the path {data.get('path')!r}. If you trust the "
                'path, pass Path(image["path"]).read_bytes().'
            )
        return _as_view(data["bytes"])
    raise TypeError(
        f"data must be the bytes of an image file, not {type(data).__name__}. "
        'Pass a column such as sample["image"], or Path(name).read_bytes().'
    )


def _decode_with_pillow(data: memoryview, upright: bool) -> Decoded:
    try:
        with Image.open(io.BytesIO(data)) as image:
            if image.format == "EPS":  # Pillow would hand it to Ghostscript, to be run.
                raise Image.UnidentifiedImageError
            pixels = _rgb(image)  # It comes first, since a PNG's EXIF data may follow its pixels.
            return Decoded(pixels, turn_in_exif(image.info.get("exif") or b"") if upright else None)
    except Image.DecompressionBombError as error:
        raise _too_large(str(error)) from None
    except Image.UnidentifiedImageError:
        raise DataError(
            f"Cannot decode these {len(data):,} bytes, which start with {bytes(data[:16])!r}. "
            "They are cut short, or in no image format that Pillow reads."
        ) from None
    except (DataError, MemoryError, Warning):
        raise
    except Exception as error:  # Pillow's decoders answer damage with many types.
        raise _damaged(data, error) from error


def _rgb(image: Any) -> Bytes:
    # Pillow's own conversion would clip all that is above 255 to white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        deep = np.asarray(image)
        grey: Bytes = (deep >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        return grey[..., None].repeat(3, axis=2)
    if image.mode in ("I", "F"):
        raise DataError(
            "This image holds 32-bit or signed numbers, whose range is unknown. "
            "Open it with Pillow, and scale them yourself."
        )
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and often the drawing's own black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _damaged(data: memoryview, error: Exception) -> DataError:
    return DataError(f"This image of {len(data):,} bytes is cut short or damaged: {error}")


def _too_large(detail: str) -> DataError:
    return DataError(
        f"This image is too large to decode safely. {detail} If it is sound, raise "
        "PIL.Image.MAX_IMAGE_PIXELS."
    )
