"""``aioloader inspect``."""

import argparse
import json
import math
from typing import Any, cast

import numpy as np

from aioloader._base.errors import counted
from aioloader._cli.inputs import Inputs
from aioloader._cli.terminal import say, say_table
from aioloader._data.files import FileNode
from aioloader._formats.images.node import ImageFolderNode

_SHARDS_SHOWN = 10
_ITEMS_SHOWN = 8
_BYTES_SHOWN = 16
_WIDTH = 100
_DEPTH = 16


def inspect(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments)
    source = inputs.open()
    if arguments.json:
        say(json.dumps(_report(inputs.format, source, arguments.samples)))
        return 0
    _say_summary(inputs.format, source)
    for index in range(min(arguments.samples, len(source))):
        sample = _sample(source, index)
        say()
        say(f"Sample {index}")
        say_table([(name, _preview(value)) for name, value in sample.items()])
    return 0


def _sample(source: FileNode, index: int) -> dict[str, Any]:
    [sample] = source.read_rows(np.array([index]))
    return sample if isinstance(sample, dict) else {"row": sample}


def _shards(kind: str, source: FileNode) -> list[tuple[str, int]]:
    """Return each file's name and rows, or for a folder of images each class's."""
    if kind == "images":
        return list(cast(ImageFolderNode, source).class_sizes().items())
    return list(zip(source.names, source.layout().file_rows.tolist(), strict=True))


def _say_summary(kind: str, source: FileNode) -> None:
    shards = _shards(kind, source)
    parts = counted(len(shards), "file" if kind == "files" else "shard")
    if kind == "images":
        parts = "1 class" if len(shards) == 1 else f"{len(shards):,} classes"
    say(f"{kind}: {counted(len(source), 'row')} in {parts}")
    say_table([(name, counted(rows, "row")) for name, rows in shards[:_SHARDS_SHOWN]])
    if len(shards) > _SHARDS_SHOWN:
        say(f"  and {len(shards) - _SHARDS_SHOWN:,} more, which --json lists")
    say()
    say("Schema")
    say_table(list(source.schema.items()))


def _preview(value: object) -> str:
    if isinstance(value, bytes):
        more = "..." * (len(value) > _BYTES_SHOWN)
        return f"{counted(len(value), 'byte')}: {value[:_BYTES_SHOWN]!r}{more}"
    if isinstance(value, np.ndarray):
        items = ", ".join(map(str, value.flat[:_ITEMS_SHOWN]))
        text = f"{value.dtype}{list(value.shape)}: {items}{', ...' * (value.size > _ITEMS_SHOWN)}"
    else:
        text = repr(value[:_WIDTH]) if isinstance(value, str | list) else str(value)
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."


def _report(kind: str, source: FileNode, samples: int) -> dict[str, Any]:
    rows = len(source)
    shards = [{"name": name, "rows": count} for name, count in _shards(kind, source)]
    return {
        "format": kind,
        "rows": rows,
        "schema": dict(source.schema),
        "classes" if kind == "images" else "shards": shards,
        "samples": [_plain(_sample(source, index)) for index in range(min(samples, rows))],
    }


def _plain(value: object, depth: int = _DEPTH) -> object:
    """Return a value as strict JSON, with bytes and arrays cut to their first items."""
    if isinstance(value, bytes):
        return {"bytes": len(value), "first": value[:_BYTES_SHOWN].hex()}
    if isinstance(value, np.ndarray):
        first = _plain(list(value.flat[:_ITEMS_SHOWN]))
        return {"dtype": str(value.dtype), "shape": list(value.shape), "first": first}
    if isinstance(value, dict | list | tuple) and not depth:
        return "..."
    if isinstance(value, dict):
        return {name: _plain(item, depth - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = float(value) if isinstance(value, np.floating) else value.item()
    exact = value is None or isinstance(value, int | str)
    return value if exact or (isinstance(value, float) and math.isfinite(value)) else str(value)
