"""EXIF orientation, which says how a photograph's stored pixels are turned to stand upright.

The tag is read here because Pillow takes longer over it than a small JPEG takes to decode, and
warns or raises about damage elsewhere in the EXIF data, which does the pixels no harm.
"""

import struct
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader.vision._geometry import Box, Shape

_EXIF_START = b"Exif\0\0"
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES = 12
_LONG = 4
"""The type of a 32-bit value. The standard asks for 16 bits, but some cameras write this."""
_APP1, _START_OF_SCAN, _MARKER = 0xE1, 0xDA, 0xFF


class Turn(NamedTuple):
    """The steps, in this order, that make stored pixels upright."""

    transposes: bool
    flips_rows: bool
    flips_columns: bool

    def shape(self, shape: Shape) -> Shape:
        """Return the upright shape for a stored one, or the reverse."""
        return Shape(shape.width, shape.height) if self.transposes else shape

    def stored_box(self, box: Box, upright: Shape) -> Box:
        """Return where a part of the upright image lies among the stored pixels."""
        top, left, height, width = box
        if self.flips_rows:
            top = max(upright.height - top - height, 0)
        if self.flips_columns:
            left = max(upright.width - left - width, 0)
        return Box(left, top, width, height) if self.transposes else Box(top, left, height, width)

    def apply(self, pixels: Bytes) -> Bytes:
        if self.transposes:
            pixels = pixels.swapaxes(0, 1)
        if self.flips_rows:
            pixels = pixels[::-1]
        if self.flips_columns:
            pixels = pixels[:, ::-1]
        return np.array(pixels, order="C")


_TURNS = {
    2: Turn(transposes=False, flips_rows=False, flips_columns=True),
    3: Turn(transposes=False, flips_rows=True, flips_columns=True),
    4: Turn(transposes=False, flips_rows=True, flips_columns=False),
    5: Turn(transposes=True, flips_rows=False, flips_columns=False),
    6: Turn(transposes=True, flips_rows=False, flips_columns=True),
    7: Turn(transposes=True, flips_rows=True, flips_columns=True),
    8: Turn(transposes=True, flips_rows=True, flips_columns=False),
}


def turn_in_jpeg(data: memoryview) -> Turn | None:
    """Return the turn that a JPEG file asks for, from the segments before its pixels."""
    at, end = 2, len(data) - 4
    while at < end and data[at] == _MARKER and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] == _MARKER:  # Any number of these may pad the start of a segment.
            at += 1
            continue
        following = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at + 1] == _APP1 and data[at + 4 : at + 10] == _EXIF_START:
            return turn_in_exif(bytes(data[at + 4 : following]))
        at = following
    return None


def turn_in_exif(exif: bytes) -> Turn | None:
    """Return the turn that EXIF data asks for. If it is damaged, viewers turn nothing either."""
    tiff = exif.removeprefix(_EXIF_START)
    order = _BYTE_ORDERS.get(tiff[:2])
    if order is None:
        return None
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for number in range(entries):
            at = directory + 2 + number * _ENTRY_BYTES
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), tiff, at + 8)
                return _TURNS.get(value)
    except struct.error:
        pass
    return None
