"""The table of a dataset's first samples that a notebook shows."""

import html
import itertools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from aioloader._base.errors import counted, log_fallback, printable
from aioloader._collate.tree import fields_of
from aioloader._data.display.text import array_type, dataset_repr
from aioloader._data.display.thumbnails import thumbnail
from aioloader._data.node import Node
from aioloader._data.reading import read_one

_ROWS, _COLUMNS, _CHARACTERS, _NUMBERS = 5, 16, 160, 6
_LEFT = 'style="text-align:left;max-width:30em;overflow-wrap:break-word"'
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'
"""Without these classes, a notebook typesets whatever lies between two dollar signs."""


def table_of(node: Node) -> str | None:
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
    lines = [f"<tr><th></th>{''.join(f'<th {_LEFT}>{_text(str(name))}</th>' for name in shown)}"]
    for index, row in enumerate(rows):
        if isinstance(row, Exception):
            cells = f'<td {_LEFT} colspan="{len(shown) or 1}"><i>{_text(repr(row))}</i></td>'
        else:
            values = (_cell(row[name]) if name in row else "" for name in shown)
            cells = "".join(f"<td {_LEFT}>{value}</td>" for value in values)
        lines.append(f"<tr><th>{index}</th>{cells}")
    head, *body = (f"{line}</tr>" for line in lines)
    more = f"<p>{counted(len(names) - _COLUMNS, 'more column')}</p>" if names != shown else ""
    return (
        f"<div {_NO_MATH}><p><code>{html.escape(dataset_repr(node))}</code></p>"
        f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>{more}</div>"
    )


def _read(node: Node, index: int) -> Mapping[Any, Any] | Exception:
    """Return a sample's values by column, or its error, which is shown in its place."""
    try:
        sample = read_one(node, index)
    except Exception as error:
        return error
    if isinstance(sample, tuple):
        return dict(zip(getattr(sample, "_fields", itertools.count()), sample, strict=False))
    return sample if isinstance(sample, Mapping) else fields_of(sample) or {"sample": sample}


def _cell(value: Any) -> str:
    if (picture := thumbnail(value)) is not None:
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
