"""The formats that aioloader reads, as input to ``convert``.

Each column gets the one MindRecord field that holds every one of its values.
"""

from __future__ import annotations

import base64
import json
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader._base.errors import DataError, counted
from aioloader._cli.converting.table import EXACT_IN_FLOAT, INT64, Survey
from aioloader._cli.rows import SourceReader
from aioloader._cli.terminal import progress
from aioloader._data.files import FileNode
from aioloader._formats.mindrecord import Field

_MAX_COLUMNS = 10_000


class SourceTable:
    """The ``InputTable`` of any format that a loader can read."""

    def __init__(self, source: FileNode) -> None:
        self.source = source
        self._columns: dict[str, _Column] | None = None

    @property
    def files(self) -> Sequence[str]:
        return self.source.names

    def survey(self) -> Survey:
        source, rows = self.source, len(self.source)
        declared = getattr(source, "fields", None)  # MindRecord's own types need no survey.
        if declared is not None:
            return Survey(rows, {name: declared[name] for name in source.schema}, [])
        columns: dict[str, _Column] = {}
        self._columns = columns
        with progress("Reading", rows) as bar:
            for first, run in self._runs():
                if _is_plain(columns, run):
                    for name, value in run[0].items():
                        columns[name].see(value, first, times=len(run))
                else:
                    for index, sample in enumerate(run, first):
                        self._see(columns, sample, index)
                bar.update(len(run))
        fields, notes = {}, []
        for name, column in columns.items():
            try:
                fields[name] = column.settle(rows)
            except _Unconvertible as misfit:
                raise self._refusal(name, misfit) from None
            notes += [f"Column {name!r} {remark}." for remark in column.remarks]
        return Survey(rows, fields, notes)

    def samples(self) -> Iterator[Mapping[str, Any]]:
        columns = self._columns
        for _, run in self._runs():
            if columns is None or _is_plain(columns, run):
                yield from run
                continue
            for row in run:
                yield {name: column.stored(row.get(name)) for name, column in columns.items()}

    def locate(self, index: int) -> str:
        return self.source.locate(index)

    def _runs(self) -> Iterator[tuple[int, list[Mapping[str, Any]]]]:
        """Yield the rows some at a time, with the index of the first."""
        reader = SourceReader(self.source)
        for block in reader.blocks():
            for run in reader.runs(block):
                yield run.start, list(map(_as_row, reader.read(run)))

    def _see(self, columns: dict[str, _Column], sample: Mapping[str, Any], index: int) -> None:
        for name, value in sample.items():
            if name not in columns:
                columns[name] = self._new_column(name, index)
            try:
                columns[name].see(value, index)
            except _Unconvertible as misfit:
                raise self._refusal(name, misfit) from None

    def _new_column(self, name: str, index: int) -> _Column:
        if len(self._columns or ()) == _MAX_COLUMNS:
            raise DataError(
                f"By {self.locate(index)} there are over {_MAX_COLUMNS:,} different columns. "
                "Choose some with --columns."
            )
        return _Column(name, self.source.dtypes().get(name))

    def _refusal(self, name: str, misfit: _Unconvertible) -> DataError:
        return DataError(
            f"Column {name!r} {misfit.reason} in {self.locate(misfit.index)}{misfit.because}. "
            "Change that, or leave the column out with --columns."
        )


def _as_row(sample: Any) -> Mapping[str, Any]:
    if isinstance(sample, dict):
        return sample
    names = np.asarray(sample).dtype.names  # A .npy row may be structured.
    if names:
        return {name: sample[name] for name in names}
    return {"row": sample}


def _is_plain(columns: Mapping[str, _Column], run: list[Mapping[str, Any]]) -> bool:
    """Return whether each row of a run has just these columns, and all its values are plain."""
    if set(map(len, run)) != {len(columns)}:
        return False
    return all(one.are_plain([row.get(name) for row in run]) for name, one in columns.items())


_NUMBER, _ARRAY, _TEXT, _BYTES, _NESTED = "a number", "an array", "text", "bytes", "nested data"
_PLAIN_KINDS = {int: _NUMBER, float: _NUMBER, str: _TEXT, bytes: _BYTES}


@dataclass
class _Unconvertible(Exception):
    """Says why the row at ``index`` has a value that its column's field cannot hold."""

    index: int
    reason: str
    because: str = ""


class _Column:
    """Works out one column's field from its values, and then converts them to that field.

    Call ``see`` with each value, then ``settle``, and then ``stored`` with each value again.
    """

    def __init__(self, name: str, dtype: np.dtype[Any] | None) -> None:
        self.remarks: list[str] = []
        self._name, self._declared = name, dtype
        self._kind: str | None = None
        self._present = 0
        self._dtypes: set[np.dtype[Any]] = set()
        self._shape: tuple[int, ...] | None = None
        self._empty = self._spelled = False
        self._inexact: _Unconvertible | None = None
        """The first whole number that a float would change."""
        self._ragged: _Unconvertible | None = None
        self._gap: object = None

    def are_plain(self, values: list[Any]) -> bool:
        """Return whether these values are stored as they are, and any one stands for them all."""
        kind, *others = set(map(type, values))
        if others or kind not in _PLAIN_KINDS or _PLAIN_KINDS[kind] != self._kind:
            return False
        return kind is not int or max(max(values), -min(values)) <= EXACT_IN_FLOAT

    def see(self, value: object, index: int, *, times: int = 1) -> None:
        if value is None:
            return
        self._present += times
        kind = self._observe(value, index)
        if {kind, self._kind} == {_ARRAY, _NESTED}:
            kind = _NESTED
        elif self._kind not in (None, kind):
            reason = f"holds {reprlib.repr(value)}"
            raise _Unconvertible(index, reason, f", but {self._kind} in the rows before")
        self._kind = kind

    def settle(self, rows: int) -> Field:
        gaps = rows - self._present
        if self._kind == _NUMBER:
            field, self._gap, fill = Field(self._name, self._type(gaps)), math.nan, "NaN"
        elif self._kind == _ARRAY:
            field, fill = self._array_field(gaps), "an empty array"
        elif self._kind == _BYTES:
            field, self._gap, fill = Field(self._name, "bytes"), b"", "empty bytes"
        elif self._kind == _NESTED:
            field, self._gap, fill = Field(self._name, "string"), "null", "null"
            self.remarks.append("is nested, so it is written as JSON text")
        else:
            field, self._gap, fill = Field(self._name, "string"), "", "empty text"
            if self._spelled:
                self.remarks.append("is of a type that MindRecord lacks, so it is written as text")
        if np.dtype(bool) in self._dtypes and field.numeric:
            self.remarks.append("holds true and false, which are written as 1 and 0")
        if gaps:
            self.remarks.append(f"has no value in {counted(gaps, 'row')}, where {fill} is written")
        return field

    def stored(self, value: Any) -> object:
        if value is None:
            return self._gap
        if self._kind == _NUMBER:
            return int(value) if isinstance(value, bool | np.bool_) else value
        if self._kind == _ARRAY:
            array = np.asarray(value)
            if not array.size:
                return self._gap
            return array.astype(np.int32) if array.dtype == bool else array
        if self._kind == _NESTED:
            return json.dumps(value, ensure_ascii=False, default=_as_json)
        return value if self._kind == _BYTES else str(value)

    def _observe(self, value: Any, index: int) -> str:
        if isinstance(value, str):
            return _TEXT
        if isinstance(value, bytes):
            return _BYTES
        if isinstance(value, dict):
            return _NESTED
        if isinstance(value, list | tuple | np.ndarray):
            return self._observe_array(value, index)
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            self._dtypes.add(value.dtype)
            value = value.item()
        elif isinstance(value, int | float):
            self._dtypes.add(self._declared or np.dtype(type(value)))
        else:
            self._spelled = True
            return _TEXT
        if isinstance(value, int):
            self._observe_whole(value, index)
        return _NUMBER

    def _observe_whole(self, value: int, index: int) -> None:
        if abs(value) > EXACT_IN_FLOAT:
            reason = f"holds {reprlib.repr(value)}"
            if value not in INT64:
                raise _Unconvertible(index, reason, ", which is beyond 64-bit integers")
            because = ", which would be rounded, since other rows need floats"
            self._inexact = self._inexact or _Unconvertible(index, reason, because)

    def _observe_array(self, value: Any, index: int) -> str:
        try:
            array = np.asarray(value)
        except ValueError:
            return _NESTED
        if array.dtype.kind not in "biuf":
            return _NESTED
        if not array.size:
            self._empty = True
            return _ARRAY
        self._dtypes.add(array.dtype)
        if array.dtype.itemsize >= 8 and (np.abs(array, dtype=float) >= EXACT_IN_FLOAT).any():
            for item in np.asarray(value, dtype=object).flat:
                if isinstance(item, int):
                    self._observe_whole(item, index)
        known = self._shape or array.shape
        self._shape = tuple(a if a == b else -1 for a, b in zip(known, array.shape, strict=False))
        if len(known) != array.ndim or self._shape.count(-1) > 1:
            because = f", after {list(known)}, and a field may vary along one axis only"
            reason = f"has the shape {list(array.shape)}"
            self._ragged = self._ragged or _Unconvertible(index, reason, because)
        return _ARRAY

    def _type(self, gaps: int = 0) -> str:
        dtype = np.result_type(*self._dtypes) if self._dtypes else np.dtype(np.int64)
        floats = any(one.kind == "f" for one in self._dtypes)
        if not floats and not gaps:
            return "int32" if np.can_cast(dtype, np.int32) else "int64"
        if self._inexact:
            raise self._inexact
        return "float32" if floats and dtype.itemsize <= 4 else "float64"

    def _array_field(self, gaps: int) -> Field:
        if self._ragged:
            raise self._ragged
        shape = self._shape or (-1,)
        if (gaps or self._empty) and -1 not in shape:
            shape = (-1, *shape[1:])
        field = Field(self._name, self._type(), shape)
        self._gap = np.empty([max(size, 0) for size in shape], field.dtype)
        return field


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "biuf" else list(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
