"""``FileWriter``, as in ``mindspore.mindrecord``."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from aioloader._formats.mindrecord import Field, SetWriter
from aioloader._formats.mindrecord.header import MAX_HEADER_SIZE, MAX_PAGE_SIZE, parse_schema
from aioloader._formats.mindrecord.writer import shard_names
from aioloader.mindspore import _checks
from aioloader.mindspore._files import check_file, current_key


class AlreadyExists(FileExistsError, RuntimeError):
    """A ``FileExistsError`` that is also the ``RuntimeError`` which MindSpore's users catch."""


class FileWriter:
    """Writes a MindRecord set. Nothing on disk changes before ``commit``."""

    def __init__(self, file_name: str, shard_num: int = 1, overwrite: bool = False) -> None:
        shard_names(_checks.file_name(file_name), shard_num)
        _checks.typed("overwrite", overwrite, bool)
        key = current_key()
        if key and shard_num > 1:
            raise RuntimeError(f"An encrypted set has one shard, not {shard_num}.")
        self._path = os.path.join(os.getcwd(), file_name)
        self._settings: dict[str, Any] = {"shards": shard_num, "overwrite": overwrite, "key": key}
        self._set: SetWriter | None = None
        self._rows = 0
        self._committed = False
        self._ignored: set[object] = set()

    @classmethod
    def open_for_append(cls, file_name: str) -> Self:
        """Go on with the set that this file belongs to, under its own schema and index."""
        writer, key = cls(file_name), current_key()
        path = check_file(file_name, key)
        with _checks.as_runtime_error():
            writer._set = SetWriter.append(path, key=key)
        return writer

    def add_schema(self, content: Mapping[str, Any], desc: str | None = None) -> None:
        """Declare the fields, such as ``{"x": {"type": "float32", "shape": [-1]}}``."""
        parse_schema(content)
        _checks.optional("desc", desc, str)
        if "schema" in self._settings:
            raise RuntimeError("A MindRecord set has one schema, and this one already has it.")
        self._configure("add_schema", schema=copy.deepcopy(content), desc=desc or "")

    def add_index(self, index_fields: list[str]) -> None:
        """Index these scalar or string fields. By default integers and short strings are."""
        _checks.typed("index_fields", index_fields, list)
        schema = self._settings.get("schema", {})
        scalars = (
            [field.name for field in parse_schema(schema) if not field.in_blob] if schema else []
        )
        for name in _checks.columns("index_fields", index_fields):
            if self._set is None and name not in scalars:
                raise ValueError(f"Field {name!r} is not among the schema's scalars, {scalars}.")
        names = [*self._settings.get("index_fields", ()), *index_fields]
        self._configure("add_index", index_fields=list(dict.fromkeys(names)))

    def set_header_size(self, header_size: int) -> None:
        """Set the bytes kept for each file's header: 16 KiB to 128 MiB, by default 16 MiB."""
        size = _size("header_size", header_size, 16 << 10, MAX_HEADER_SIZE)
        self._configure("set_header_size", header_size=size)

    def set_page_size(self, page_size: int) -> None:
        """Set the page size, which bounds a row: 32 KiB to 256 MiB, by default 32 MiB."""
        size = _size("page_size", page_size, 32 << 10, MAX_PAGE_SIZE)
        self._configure("set_page_size", page_size=size)

    def write_raw_data(self, raw_data: list[dict[str, Any]], parallel_writer: bool = False) -> None:
        """Add rows, one run of them to each shard. ``parallel_writer`` changes nothing.

        If a row does not fit, ``ValueError`` names it and the field, and none of them is added.
        A field that the schema lacks is left out, with one warning.
        """
        _checks.typed("raw_data", raw_data, list)
        _checks.typed("parallel_writer", parallel_writer, bool)
        writer, rows = self._started(), []
        for number, sample in enumerate(raw_data):
            _checks.typed("Each row of raw_data", sample, dict)
            try:
                rows.append(writer.encode(_reshaped(writer.fields, self._declared(writer, sample))))
            except ValueError as error:
                raise ValueError(f"Row {number} of raw_data: {error}") from None
        # Spare rows go to each shard in turn, so that small calls fill all shards evenly.
        shards = sorted((self._rows + number) % len(writer.paths) for number in range(len(rows)))
        self._rows += len(rows)
        for row, shard in zip(rows, shards, strict=True):
            if writer.full:
                writer.flush()
            writer.add(row, shard)

    def commit(self) -> None:
        """Index the files and publish them together. Later calls do nothing."""
        if not self._committed:
            with _refusing_to_overwrite():
                self._started().commit()
            self._committed = True

    def _declared(self, writer: SetWriter, sample: dict[str, Any]) -> dict[str, Any]:
        """Return a row without the fields that the schema lacks."""
        kept = {field.name: sample[field.name] for field in writer.fields if field.name in sample}
        if len(kept) < len(writer.fields):
            return sample  # It may be a misspelling, so the error should name both.
        if extra := [name for name in sample if name not in kept and name not in self._ignored]:
            self._ignored.update(extra)
            message = f"{self._path} will not hold the fields {extra}, which its schema lacks."
            warnings.warn(message, stacklevel=3)
        return kept

    def _discard(self) -> None:
        if self._set is not None:
            self._set.abort()

    def _configure(self, method: str, **settings: Any) -> None:
        if self._set is not None:
            raise RuntimeError(f"{method} is for a new set, before its first write_raw_data.")
        self._settings |= settings

    def _started(self) -> SetWriter:
        if self._committed:
            raise RuntimeError("This writer has committed. Use FileWriter.open_for_append.")
        if self._set is None:
            if "schema" not in self._settings:
                raise RuntimeError("Call add_schema before writing.")
            with _refusing_to_overwrite():
                self._set = SetWriter.create(self._path, **self._settings)
        return self._set


@contextlib.contextmanager
def _refusing_to_overwrite() -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise AlreadyExists(*error.args) from None


def _size(name: str, size: int, least: int, most: int) -> int:
    if _checks.integer(name, size, least, most) % 4:
        raise ValueError(f"{name} must be a multiple of 4, not {size}.")
    return size


def _reshaped(fields: tuple[Field, ...], sample: dict[str, Any]) -> dict[str, Any]:
    """Accept, as MindSpore does, an array of another rank whose elements fill the shape."""
    for name, _, shape in fields:
        if shape and isinstance(value := sample.get(name), np.ndarray) and value.ndim != len(shape):
            with contextlib.suppress(ValueError):  # Encoding names the misfit.
                sample = {**sample, name: value.reshape(shape)}
    return sample
