"""Finding the samples that lack a column which others have, in formats with no schema."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from aioloader._base.errors import counted
from aioloader._data.files import FileNode

_MAX_COLUMNS = 1000
"""More columns than this are not watched, since a file may give every row names of its own."""
_COLUMNS_SHOWN = 20


class Absences:
    """Counts the samples that have each column, and remembers the first that lacks it."""

    def __init__(self) -> None:
        self._samples = 0
        self._first_sample = ""
        self._present: Counter[str] = Counter()
        self._in_all: set[str] = set()
        self._first_lacking: dict[str, str] = {}

    def see(self, source: FileNode, rows: range, samples: Sequence[Mapping[str, object]]) -> None:
        for row, sample in zip(rows, samples, strict=True):
            if not self._samples:
                self._first_sample, self._in_all = source.locate(row), set(sample)
            self._samples += 1
            for column in self._in_all - sample.keys():
                self._in_all.remove(column)
                self._first_lacking[column] = source.locate(row)
            for column in sample:
                if column in self._present or len(self._present) < _MAX_COLUMNS:
                    self._present[column] += 1

    def described(self) -> Iterator[str]:
        """Yield a sentence for each column that some samples lack, the commonest column first."""
        partial = [pair for pair in self._present.most_common() if pair[1] < self._samples]
        for column, present in partial[:_COLUMNS_SHOWN]:
            yield (
                f"{column!r} is missing from {self._samples - present:,} of "
                f"{counted(self._samples, 'sample')}, first from "
                f"{self._first_lacking.get(column, self._first_sample)}. A batch needs the same "
                "columns in each, so filter those samples out or fill the column in a map."
            )
        if len(partial) > _COLUMNS_SHOWN:
            yield f"So are at least {len(partial) - _COLUMNS_SHOWN:,} other columns."
