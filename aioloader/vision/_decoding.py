"""Decoding: common JPEGs with simplejpeg, and the rest with Pillow.

For a crop, a JPEG is decoded at a reduced scale, and the compiled core decodes only the part that
is needed. It gives the same pixels as simplejpeg, to which it leaves every file that it doubts.
"""

import io
import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader._base.errors import DataError, log_fallback
from aioloader._base.native import load_jpeg_decoder
from aioloader.vision._geometry import Box, Part, Shape
from aioloader.vision._libraries import Image, simplejpeg
from aioloader.vision._orientation import Turn, turn_in_exif, turn_in_jpeg

Data: TypeAlias = bytes | bytearray | memoryview | Bytes | Mapping[str, Any]

_JPEG_START = b"\xff\xd8\xff"
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.I)
"""The complaints of libjpeg after which it fills in pixels. Pillow lets most of them pass."""

_compiled = load_jpeg_decoder()


class Decoded:
    """An image that was decoded whole when it was opened."""

    def __init__(self, pixels: Bytes, turn: Turn | None) -> None:
        self._pixels = pixels
        self.turn = turn
        self.shape = Shape(*pixels.shape[:2])

    def whole(self) -> Bytes:
        return self._pixels

    def part(self, box: Box, reduction: int, margin: int = 0) -> Part:
        """Return the pixels that a box touches, and a margin. Only a JPEG can be reduced."""
        return _cut(self._pixels, box, margin)


class Jpeg:
    """A JPEG of which only the header has been read."""

    def __init__(self, data: memoryview, shape: Shape, turn: Turn | None) -> None:
        self._data = data
        self.turn = turn
        self.shape = shape

    def whole(self) -> Bytes:
        return self._decode(1)[0]

    def part(self, box: Box, reduction: int, margin: int = 0) -> Part:
        """Return the pixels that a box touches, and a margin, shrunk by a factor if possible."""
        if max(self.shape) < 8:  # Several of the decoder's scales would give the same shape.
            reduction = 1
        part = self._decode_part(box.divided(reduction), reduction, margin)
        if part is not None:
            return part
        pixels, reduction = self._decode(reduction)
        return _cut(pixels, box.divided(reduction), margin)

    def _decode_part(self, box: Box, reduction: int, margin: int) -> Part | None:
        if _compiled is None:
            return None
        rows, columns = box.touched(self._reduced(reduction), margin)
        top, left = rows.start, columns.start
        try:
            rgb = _compiled.decode_part(
                self._data, reduction, top, left, rows.stop - top, columns.stop - left
            )
        except ValueError:
            log_fallback("simplejpeg decodes all of a JPEG that the core refused.")
            return None
        return None if rgb is None else Part.of(rgb, rows, columns, box)

    def _decode(self, reduction: int) -> tuple[Bytes, int]:
        """Return all the pixels, shrunk by this factor if possible, and the factor used."""
        height, width = self._reduced(reduction) if reduction > 1 else (0, 0)
        try:
            return simplejpeg.decode_jpeg(self._data, min_height=height, min_width=width), reduction
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise _damaged(self._data, error) from None
            log_fallback("Pillow decodes a JPEG that simplejpeg refused.")
        return _decode_with_pillow(self._data, upright=False).whole(), 1

    def _reduced(self, reduction: int) -> Shape:
        height, width = self.shape
        return Shape(math.ceil(height / reduction), math.ceil(width / reduction))


def _cut(pixels: Bytes, box: Box, margin: int) -> Part:
    rows, columns = box.touched(Shape(*pixels.shape[:2]), margin)
    return Part.of(pixels[rows, columns].tobytes(), rows, columns, box)


def open_image(data: Data, upright: bool) -> Jpeg | Decoded:
    """Return an image whose size is known and allowed.

    Its shape and pixels are as stored. Its ``turn``, if any, makes them upright.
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
