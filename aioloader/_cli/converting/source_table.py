"""The formats that aioloader reads, as input to ``convert``."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.errors import DataError
from aioloader._cli.converting.table import Survey
from aioloader._cli.converting.values import Column, Unconvertible
from aioloader._cli.rows import SourceReader
from aioloader._cli.terminal import progress
from aioloader._data.files import FileNode
from aioloader._formats.mindrecord import MindRecordNode

_MAX_COLUMNS = 10_000


class SourceTable:
    """The ``InputTable`` of any format that a loader can read."""

    def __init__(self, source: FileNode) -> None:
        self.source = source
        self._columns: dict[str, Column] | None = None

    @property
    def files(self) -> Sequence[str]:
        return self.source.names

    def survey(self) -> Survey:
        source, rows = self.source, len(self.source)
        if isinstance(source, MindRecordNode):
            return Survey(rows, {name: source.fields[name] for name in source.schema}, [])
        columns = self._columns = {}
        with progress("Reading", rows) as bar:
            for index, sample in enumerate(self._rows()):
                for name, value in sample.items():
                    if name not in columns:
                        columns[name] = self._new_column(name, index)
                    try:
                        columns[name].see(value, index)
                    except Unconvertible as misfit:
                        raise self._refusal(name, misfit) from None
                bar.update()
        fields, notes = {}, []
        for name, column in columns.items():
            try:
                fields[name] = column.settle(rows)
            except Unconvertible as misfit:
                raise self._refusal(name, misfit) from None
            notes += [f"Column {name!r} {remark}." for remark in column.remarks]
        return Survey(rows, fields, notes)

    def samples(self) -> Iterator[Mapping[str, Any]]:
        if self._columns is None:
            return self._rows()
        columns = self._columns.items()
        return ({name: c.stored(row.get(name)) for name, c in columns} for row in self._rows())

    def locate(self, index: int) -> str:
        return self.source.locate(index)

    def _rows(self) -> Iterator[Mapping[str, Any]]:
        for sample in SourceReader(self.source):
            if isinstance(sample, dict):
                yield sample
            elif names := np.asarray(sample).dtype.names:
                yield {name: sample[name] for name in names}
            else:
                yield {"row": sample}

    def _new_column(self, name: str, index: int) -> Column:
        if len(self._columns or ()) == _MAX_COLUMNS:
            raise DataError(
                f"By {self.locate(index)} there are over {_MAX_COLUMNS:,} different columns. "
                "Choose some with --columns."
            )
        return Column(name, self.source.dtypes().get(name))

    def _refusal(self, name: str, misfit: Unconvertible) -> DataError:
        return DataError(
            f"Column {name!r} {misfit.reason} in {self.locate(misfit.index)}{misfit.because}. "
            "Change that, or leave the column out with --columns."
        )
