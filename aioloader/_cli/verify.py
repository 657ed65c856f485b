"""``aioloader verify``: reading every row, and listing the damage."""

import argparse
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from aioloader._base.errors import DataError, StorageFailure, counted, printable
from aioloader._base.libraries import require
from aioloader._base.waiting import run_blocking
from aioloader._cli.inputs import Inputs
from aioloader._cli.rows import SourceReader
from aioloader._cli.terminal import Bar, explain, note, progress, say
from aioloader._data.files import FileNode
from aioloader._formats.catalog import SidecarNode
from aioloader._formats.registry import FORMATS
from aioloader._storage.protocol import File


def verify(arguments: argparse.Namespace) -> int:
    check = _Check(Inputs(arguments))
    # It reads every byte anyway. The filter ends with the command.
    warnings.filterwarnings("ignore", r"\d+ remote file")
    problems = 0
    for problem in check.problems():
        say(f"BAD  {problem}")
        problems += 1
    found = counted(problems, "problem") if problems else "no damage"
    say(f"Read {counted(check.rows, 'row')} of {counted(check.files, 'file')}: {found}.")
    return 1 if problems else 0


class _Check:
    """Reads every row. Each file is opened by itself, so that a bad one hides nothing of others."""

    def __init__(self, inputs: Inputs) -> None:
        self.rows = self.files = 0
        self._inputs = inputs
        self._opened: list[File] = []
        self._absences = _Absences()

    def problems(self) -> Iterator[str]:
        if self._inputs.format in ("images", "files"):
            return self._of_whole_files()
        return self._of_shards()

    def _of_whole_files(self) -> Iterator[str]:
        """Read a set whose samples are files. There may be millions, so only bad ones are named."""
        source = self._inputs.open()
        reader = SourceReader(source)
        with progress("Reading", len(source), "files") as bar:
            for run in reader.runs(range(len(source))):
                yield from self._of_samples(reader, run)
                self.files += len(run)
                bar.update(len(run))

    def _of_samples(self, reader: SourceReader, rows: range) -> Iterator[str]:
        try:
            samples = reader.read(rows)
        except (DataError, OSError) as error:
            if len(rows) == 1:
                yield explain(error)
                return
            for row in rows:
                yield from self._of_samples(reader, range(row, row + 1))
            return
        self.rows += len(samples)
        for sample in samples:
            fault = _fault_of_image(sample["image"]) if "image" in sample else None
            if fault:
                yield f"{sample['path']} {fault}."

    def _of_shards(self) -> Iterator[str]:
        try:
            files = list(self._inputs.each_file())
        except DataError as error:
            self.files += 1
            yield explain(error)
            return
        for number, file in enumerate(files, 1):
            self.files += 1
            if isinstance(file, Exception):
                yield explain(file)
                continue
            try:
                yield from self._of_file(file, f"File {number} of {len(files)}")
            except BrokenPipeError:
                raise
            except (DataError, OSError) as error:
                yield explain(error)
        yield from self._between_files()
        for absence in self._absences.described():
            # A tar's sample has lost a file, but JSON often leaves an optional field out.
            if self._inputs.format == "tar":
                yield absence
            else:
                note(absence)

    def _of_file(self, file: File, title: str) -> Iterator[str]:
        source = self._inputs.open([file])
        self._opened.append(file)
        reader, before = SourceReader(source), self.rows
        with progress(title, len(source)) as bar:
            for block in reader.blocks():
                yield from self._of_block(source, reader, block, bar)
        if self.rows - before == len(source):
            if FORMATS[self._inputs.format].index == "sidecar":
                # An older index may cut samples in halves, each of which reads well.
                run_blocking(cast(SidecarNode, source).check_indexes)
            say(f"ok   {file.name}: {counted(len(source), 'row')}")

    def _of_block(
        self, source: FileNode, reader: SourceReader, block: range, bar: Bar
    ) -> Iterator[str]:
        for run in reader.runs(block):
            for row, error in self._bad_rows(source, reader, run):
                if printable(source.locate(row)) in str(error):
                    yield explain(error)
                    continue
                # The error is about the whole block, and each further row would repeat it.
                yield f"{explain(error)} Rows {row:,} to {block[-1]:,} cannot be read."
                bar.update(block.stop - run.start)
                return
            bar.update(len(run))

    def _bad_rows(
        self, source: FileNode, reader: SourceReader, rows: range
    ) -> Iterator[tuple[int, DataError]]:
        try:
            samples = reader.read(rows)
            self.rows += len(samples)
            if not FORMATS[self._inputs.format].has_schema:
                self._absences.see(source, rows, samples)
            return
        except DataError as error:
            if isinstance(error, StorageFailure):
                raise
            if len(rows) == 1:
                yield rows[0], error
                return
        yield from self._bad_rows(source, reader, rows[: len(rows) // 2])
        yield from self._bad_rows(source, reader, rows[len(rows) // 2 :])

    def _between_files(self) -> Iterator[str]:
        """Open the sound files together, as a loader would."""
        if len(self._opened) > 1 and FORMATS[self._inputs.format].has_schema:
            try:
                self._inputs.open(None if len(self._opened) == self.files else self._opened)
            except (DataError, OSError) as error:
                yield explain(error)


def _fault_of_image(data: bytes) -> str | None:
    """Say why an image does not decode, or return ``None`` if it does."""
    pillow = require("PIL.Image", extra="vision", purpose="Verifying images", install="pillow")
    try:
        with pillow.open(io.BytesIO(data)) as image:
            image.load()
    except pillow.UnidentifiedImageError:
        return "is no image that Pillow knows" if data else "is empty"
    except Exception as error:  # Each of Pillow's decoders has its own types.
        return f"cannot be decoded: {explain(error).rstrip('.')}"
    return None


_MAX_COLUMNS = 1000
"""More columns than this are not watched, since a file may give every row names of its own."""
_COLUMNS_SHOWN = 20


class _Absences:
    """Counts the samples that have each column, and remembers the first that lacks it.

    It is for the formats with no schema, whose samples may differ in their columns.
    """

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
