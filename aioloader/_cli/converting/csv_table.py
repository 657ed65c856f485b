"""CSV files with the same columns, as input to ``convert``."""

from collections.abc import Iterator, Sequence
from typing import Any

from aioloader._base.errors import DataError
from aioloader._cli.converting.csv_cells import CsvColumn
from aioloader._cli.converting.csv_file import CsvFile
from aioloader._cli.converting.table import Survey
from aioloader._cli.terminal import progress
from aioloader._formats.common import check_columns
from aioloader._formats.mindrecord import Field
from aioloader._storage.protocol import File


class CsvTable:
    """The ``InputTable`` of CSV files that have the same columns."""

    def __init__(
        self,
        files: Sequence[File],
        columns: Sequence[str] | None,
        *,
        delimiter: str | None,
        decimal: str | None,
        encoding: str | None,
    ) -> None:
        self.files = [file.name for file in files]
        self._files = [CsvFile(file, delimiter, encoding) for file in files]
        first = self._files[0]
        for file in self._files:
            if columns is not None:
                check_columns(columns, _names(file), file.name)
            elif odd := (set(file.header) ^ set(first.header)) - {""}:
                raise DataError(
                    f"Only one of {first.name} and {file.name} has the column {min(odd)!r}. "
                    "Choose those that all have with --columns."
                )
        semicolons = any(file.delimiter == ";" for file in self._files)
        names = columns or [name for file in self._files for name in _names(file)]
        self._unnamed = set(names) - set(first.header) - set(columns or ())
        self._columns = {name: CsvColumn(decimal, semicolons=semicolons) for name in names}
        self._place = ""

    def survey(self) -> Survey:
        rows = 0
        with progress("Reading", None) as bar:
            for cells in self._rows():
                for column, cell in zip(self._columns.values(), cells, strict=True):
                    column.see(cell, self._place)
                rows += 1
                bar.update()
        self._drop_unnamed()
        columns = self._columns.items()
        fields = {name: Field(name, column.settle(rows)) for name, column in columns}
        return Survey(
            rows, fields, [f"Column {name!r} {c.remark}." for name, c in columns if c.remark]
        )

    def samples(self) -> Iterator[dict[str, Any]]:
        for cells in self._rows():
            pairs = zip(self._columns.items(), cells, strict=True)
            yield {name: column.stored(cell) for (name, column), cell in pairs}

    def locate(self, index: int) -> str:
        return self._place

    def _drop_unnamed(self) -> None:
        """Drop the empty unnamed columns that spreadsheets save, and refuse any with values."""
        for name in sorted(self._unnamed):
            if not self._columns[name].filled:
                del self._columns[name]
            elif name != next(iter(self._columns)):
                file = next(file for file in self._files if name in _names(file))
                raise DataError(
                    f"Column {_names(file).index(name) + 1} of {file.name} has values, but no name "
                    f"on line {file.header_line}. Name it, and keep the header to one line."
                )

    def _rows(self) -> Iterator[list[str]]:
        for file in self._files:
            positions = {name: position for position, name in enumerate(_names(file))}
            wanted = [positions.get(name) for name in self._columns]
            for line, cells in file.rows():
                self._place = f"line {line} of {file.name}"
                yield ["" if position is None else cells[position] for position in wanted]


def _names(file: CsvFile) -> list[str]:
    """Name each column that has no name after its position."""
    names = list(file.header)
    for position, name in enumerate(names):
        if not name:
            name = f"column_{position + 1}"
            while name in names:
                name += "_"
            names[position] = name
    return names
