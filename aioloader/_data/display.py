"""Showing a dataset to a person: the pieces of its text, and its first samples as HTML.

Each node writes its own call in ``Node.describe``, with the helpers here.
"""

import base64
import html
import io
import itertools
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.errors import counted, log_fallback, printable
from aioloader._collate.tree import fields_of
from aioloader._data.node import Node
from aioloader._data.reading import read_one
from aioloader._storage.patterns import safe_name

T = TypeVar("T")

_MOST_LISTED = 4

_ROWS = 5
_COLUMNS = 16
_CHARACTERS = 160
_NUMBERS = 6
"""How many of an array's values a cell shows."""
_LEFT = 'style="text-align:left;max-width:30em;overflow-wrap:break-word"'
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'
"""Without these classes, a notebook typesets whatever lies between two dollar signs."""

_SIDE = 96
_LEAST_SIDE = 8
_MOST_PIXELS = 64 << 20
_CHANNELS = (1, 3, 4)
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows many more, and runs another program for some."""


# The pieces of a description.


def listed(items: Sequence[T], show: Callable[[T], str] = repr) -> str:
    """Return the first few items with commas between them, and how many more there are."""
    texts = [show(item) for item in items[:_MOST_LISTED]]
    if len(items) > _MOST_LISTED:
        texts.append(f"<{len(items) - _MOST_LISTED:,} more>")
    return ", ".join(texts)


def keywords_text(arguments: Mapping[str, Any]) -> str:
    """Return ``, name=value`` for each argument that is not ``None``."""
    text = ""
    for name, value in arguments.items():
        if isinstance(value, list):
            text += f", {name}=[{listed(value)}]"
        elif value is not None:
            text += f", {name}={value!r}"
    return text


def call_text(name: str, files: Any, arguments: Mapping[str, Any]) -> str:
    """Return the call of a reader, such as ``read_npy('train/*.npy')``."""
    shown = f"[{listed(files, location_text)}]" if isinstance(files, list) else location_text(files)
    return f"{name}({shown}{keywords_text(arguments)})"


def location_text(location: Any) -> str:
    """Return a path or URL in quotes, without its password or its query, which may be a key."""
    if not isinstance(location, str | bytes | os.PathLike):
        return object_text(location)
    return repr(safe_name(location))


def object_text(target: Any) -> str:
    """Return an object's type. Its own ``repr`` may be slow, huge or secret."""
    return f"<{printable(type(target).__name__)}>"


def array_type(array: Any) -> str:
    """Return the dtype and shape of an array or a tensor: ``uint8[224, 224, 3]``."""
    return f"{array.dtype}{list(array.shape)}"


# The table that a notebook shows.


def table_of(node: Node, title: str) -> str | None:
    """Return the HTML, or ``None`` if the samples cannot be read without opening or awaiting."""
    if not node.is_open or not node.is_sized or node.traits.is_async:
        return None
    try:
        length = len(node)
    except Exception:  # A user's dataset may know its length only once the loader has entered it.
        log_fallback("The dataset has no length yet, so it is shown without its samples.")
        return None
    rows = [_read(node, index) for index in range(min(_ROWS, length))]
    names = list(dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row))
    shown = names[:_COLUMNS]
    head = "".join(f"<th {_LEFT}>{_text(str(name))}</th>" for name in shown)
    body = "".join(
        f"<tr><th>{index}</th>{_cells(row, shown)}</tr>" for index, row in enumerate(rows)
    )
    more = f"<p>{counted(len(names) - _COLUMNS, 'more column')}</p>" if names != shown else ""
    return (
        f"<div {_NO_MATH}><p><code>{html.escape(title)}</code></p>"
        f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>{more}</div>"
    )


def _read(node: Node, index: int) -> Mapping[Any, Any] | Exception:
    """Return a sample's values by column, or its error, which is shown in its place."""
    try:
        sample = read_one(node, index)
    except Exception as error:
        return error
    if isinstance(sample, tuple):
        return dict(zip(getattr(sample, "_fields", itertools.count()), sample, strict=False))
    if isinstance(sample, Mapping):
        return sample
    return fields_of(sample) or {"sample": sample}


def _cells(row: Mapping[Any, Any] | Exception, names: Sequence[Any]) -> str:
    if isinstance(row, Exception):
        return f'<td {_LEFT} colspan="{len(names) or 1}"><i>{_text(repr(row))}</i></td>'
    values = (_cell(row[name]) if name in row else "" for name in names)
    return "".join(f"<td {_LEFT}>{value}</td>" for value in values)


def _cell(value: Any) -> str:
    picture = thumbnail(value)
    if picture is not None:
        return f'<img src="{picture.url}" alt=""><br><small>{_text(picture.caption)}</small>'
    return _text(value if isinstance(value, str) else _Brief().repr(value))


def _text(text: str) -> str:
    cut = f"… ({len(text):,} characters)" if len(text) > _CHARACTERS else ""
    return html.escape(printable(text[:_CHARACTERS])) + cut


class _Brief(reprlib.Repr):
    """Writes a value in a few words, in a time that does not grow with its size."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxother, self.fillvalue = 2, 60, "…"

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, np.generic):
            return str(x)
        if isinstance(x, bytes | bytearray) and len(x) > 12:
            return f"{bytes(x[:12])!r}… ({len(x):,} bytes)"
        if isinstance(x, list) and len(x) > self.maxlist:
            return f"{super().repr1(x, level)} ({len(x):,} items)"
        if isinstance(x, np.ndarray):
            values = x.flat[: _NUMBERS + 1]
        elif getattr(x, "ndim", 0) and all(hasattr(x, name) for name in ("dtype", "flatten")):
            try:
                values = x.flatten()[: _NUMBERS + 1].tolist()
            except (RuntimeError, TypeError, AttributeError):  # A sparse tensor, say.
                return array_type(x)
        else:
            return super().repr1(x, level)
        first = [
            f"{one:.4g}" if isinstance(one, float | np.floating) else self.repr1(one, level - 1)
            for one in values[:_NUMBERS]
        ]
        return f"{array_type(x)} {', '.join(first)}{', …' if len(values) > _NUMBERS else ''}"


# Small pictures of the values that are images. Without Pillow, there are none.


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
        elif getattr(value, "ndim", 0) > 1:
            pixels = _pixels(np.asarray(value))
            if pixels is None:
                return None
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
        encoded = io.BytesIO()
        page.convert("RGB").save(encoded, "JPEG", quality=85)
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
