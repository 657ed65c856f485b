"""``Dataset.save``, which takes the schema from the first row."""

import itertools
from typing import Any

import numpy as np

from aioloader.mindspore._cells import kind
from aioloader.mindspore._files import current_key
from aioloader.mindspore._indexed import keys_below
from aioloader.mindspore._nodes import PipelineNode
from aioloader.mindspore._writer import AlreadyExists, FileWriter


def save(node: PipelineNode, path: str, shards: int) -> None:
    if node.endless():
        raise RuntimeError("An endless dataset cannot be saved. Give repeat a count.")
    if current_key() is None and keys_below(node):
        # The key may have been cleared only to open a plain set.
        raise RuntimeError(
            "This dataset reads an encrypted set, and no key is set, so save would write its rows "
            "in plain text. Call set_enc_key(key) first. To decrypt it, give its rows to a "
            "FileWriter, or run `aioloader convert --decrypt`."
        )
    writer, names = FileWriter(path, shards), node.columns()
    with node.probe() as rows:
        if (first := next(rows, None)) is None:
            raise RuntimeError("A dataset with no rows has no schema to be saved under.")
        writer.add_schema({n: _declared(n, cell) for n, cell in zip(names, first, strict=True)})
        try:
            for row in itertools.chain([first], rows):
                writer.write_raw_data([dict(zip(names, map(_value, row), strict=True))])
            writer.commit()
        except AlreadyExists:
            raise AlreadyExists(
                f"Files of the set {path} exist, and save replaces none. Remove them, or choose "
                "another name."
            ) from None
        finally:
            writer._discard()


def _declared(name: str, cell: Any) -> dict[str, Any]:
    if (kind(cell), np.shape(cell)) in (("string", ()), ("bytes", ()), ("bytes", (1,))):
        return {"type": kind(cell)}
    if isinstance(cell, dict) or cell.dtype.kind not in "biuf":
        raise RuntimeError(
            f"MindRecord cannot hold column {name!r}, which is {kind(cell)}{list(np.shape(cell))}."
        )
    narrow, wide = ("float32", "float64") if cell.dtype.kind == "f" else ("int32", "int64")
    declared = {"type": narrow if np.can_cast(cell.dtype, narrow) else wide}
    return {**declared, "shape": [-1, *cell.shape[1:]]} if cell.ndim else declared


def _value(cell: Any) -> Any:
    if kind(cell) == "bytes" and cell.size == 1:
        data = cell.tobytes()
        return b"" if data == b"\0" else data  # NumPy widens an empty string to one zero.
    return cell.astype(np.int32) if kind(cell) == "bool" else cell
