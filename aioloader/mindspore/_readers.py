"""``FileReader`` and ``MindPage``, as in ``mindspore.mindrecord``."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from aioloader.mindspore import _checks
from aioloader.mindspore._errors import (
    MRMDefineCategoryError,
    ParamTypeError,
    ParamValueError,
    mindrecord_error,
)
from aioloader.mindspore._files import Files, OpenedFiles, in_order

_READ_BYTES = 4 << 20


def _open(file_name: Any, num_consumer: Any, columns: list[str] | None = None) -> OpenedFiles:
    try:
        _checks.integer("num_consumer", num_consumer, 1)
        for path in file_name if isinstance(file_name, list) else [file_name]:
            _checks.file_name(path)
    except (TypeError, ValueError) as error:
        raise mindrecord_error(ParamValueError, str(error)) from None
    return Files(file_name, columns).open()


class FileReader:
    """Reads rows in order, as dicts of Python scalars, ``str``, ``bytes`` and arrays.

    It holds no descriptor or thread, so ``num_consumer`` is only checked.
    """

    def __init__(
        self,
        file_name: str | list[str],
        num_consumer: int = 4,
        columns: list[str] | None = None,
        operator: object = None,
    ) -> None:
        if columns and not isinstance(columns, list):
            message = f"columns must be a list, not {type(columns).__name__}."
            raise mindrecord_error(ParamTypeError, message)
        self._opened = _open(file_name, num_consumer, columns)
        self._rows = in_order(self._opened.source, max(1, _READ_BYTES // self._opened.row_bytes))

    def get_next(self) -> Iterator[dict[str, Any]]:
        """Yield the rows that have not been read yet."""
        while (row := next(self._rows, None)) is not None:
            yield row

    def schema(self) -> dict[str, dict[str, Any]]:
        return {name: field.declaration() for name, field in self._opened.source.fields.items()}

    def len(self) -> int:
        return len(self._opened.source)

    def close(self) -> None:
        self._rows = iter(())


class MindPage:
    """Reads the rows that share a value of an index field, a page at a time, blocking.

    A category is such a value, named by its text. Categories are numbered in the order of their
    names. ``num_consumer`` is only checked.
    """

    def __init__(self, file_name: str | list[str], num_consumer: int = 4) -> None:
        self._opened = _open(file_name, num_consumer)
        self._field: str | None = None
        self._rows: dict[str, list[int]] = {}

    @property
    def candidate_fields(self) -> list[str]:
        """The index fields, any of which can be the ``category_field``."""
        return list(self._opened.source.index_fields)

    @property
    def category_field(self) -> str | None:
        """The field that groups the rows. Setting it reads that field of every row."""
        return self._field

    @category_field.setter
    def category_field(self, name: str) -> None:
        if not name or not isinstance(name, str):
            message = f"category_field must be a field's name, not {name!r}."
            raise mindrecord_error(ParamTypeError, message)
        if name not in self.candidate_fields:
            message = f"{name!r} is not one of the index fields, {self.candidate_fields}."
            raise mindrecord_error(MRMDefineCategoryError, message)
        rows: dict[str, list[int]] = {}
        for row, sample in enumerate(in_order(self._opened.source.select([name]), 65536)):
            rows.setdefault(_category_name(sample[name]), []).append(row)
        self._field, self._rows = name, dict(sorted(rows.items()))

    def read_category_info(self) -> str:
        """Return JSON that gives each category's ``id``, ``name`` and ``count`` of rows."""
        categories = [
            {"count": len(rows), "id": number, "name": name}
            for number, (name, rows) in enumerate(self._categories().items())
        ]
        info = {"categories": categories, "key": f"{self._field}_0"}
        return json.dumps(info, separators=(",", ":"), ensure_ascii=False)

    def read_at_page_by_id(self, category_id: int, page: int, num_row: int) -> list[dict[str, Any]]:
        """Return one page of a category's rows. Pages hold ``num_row`` rows, and count from 0."""
        _check_number("category_id", category_id, 0)
        names = list(self._categories())
        if category_id >= len(names):
            raise RuntimeError(f"There is no category {category_id} among the {len(names)}.")
        return self.read_at_page_by_name(names[category_id], page, num_row)

    def read_at_page_by_name(
        self, category_name: str, page: int, num_row: int
    ) -> list[dict[str, Any]]:
        """Like ``read_at_page_by_id``, for the category of this name."""
        if not isinstance(category_name, str):
            message = f"category_name must be str, not {type(category_name).__name__}."
            raise mindrecord_error(ParamValueError, message)
        _check_number("page", page, 0)
        _check_number("num_row", num_row, 1)
        if (rows := self._categories().get(category_name)) is None:
            raise RuntimeError(f"No row has {category_name!r} as its {self._field!r}.")
        if not (wanted := rows[page * num_row : (page + 1) * num_row]):
            raise RuntimeError(
                f"Category {category_name!r} has {len(rows)} rows, so it has no page {page}."
            )
        with _checks.as_runtime_error():
            return list(self._opened.source.read_rows(np.array(wanted)))

    def _categories(self) -> dict[str, list[int]]:
        if self._field is None:
            raise RuntimeError(f"Set category_field first, to one of {self.candidate_fields}.")
        return self._rows


def _category_name(value: Any) -> str:
    """Return a value's text as SQLite prints it, since MindSpore takes names from the index."""
    if not isinstance(value, float):
        return str(value)
    digits, e, exponent = f"{value:.15g}".partition("e")
    return digits + ".0" * digits.lstrip("-").isdigit() + e + exponent


def _check_number(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        message = f"{name} must be an int of at least {least}, not {value!r}."
        raise mindrecord_error(ParamValueError, message)
