"""What a folder's records say about its job, and how one rank adds to them.

Ranks never wait for each other and hold no lock. They need neither, because every file has a name
that follows from its place, and is put there in one move:

- ``part-000012.parquet`` is a unit's rows. Its arrival is what makes the unit done.
- ``.aioloader/part-000012.json`` is its ``Receipt``, which is written first. A unit that gave no
  rows has no part, and a receipt that ends in ``.empty``.
- ``.aioloader/lane-3-12`` says that lane 3 has 12 units, where only reading it could tell.
- ``.aioloader/rank-5`` says that rank 5 has joined a job that ``overwrite=True`` began.
- ``.aioloader/job.json`` is the ``Job``. Whichever rank sees every unit done lists the parts there.

From the second generation on, all names but the last have ``-v2`` or the like before any suffix.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from aioloader._base.errors import DataError, printable
from aioloader._formats.written import JOB_FILE, PART_NAME, RECORDS, Job, parse_job
from aioloader._writing.folders import DRAFT_SUFFIX, Folder
from aioloader._writing.formats import Column, Columns, Format
from aioloader._writing.identity import difference

_RECORD_NAME = re.compile(rf"{re.escape(RECORDS)}/(part|lane|rank)-.*")
_LANE_END = re.compile(rf"{re.escape(RECORDS)}/lane-(\d+)-(\d+)(-v\d+)?")
_GENERATION = re.compile(r"-v(\d+)")
_HARMLESS = re.compile(r"[._].*|(readme|licen[cs]e)\b.*|lost\+found", re.IGNORECASE)
_RECEIPTS_AT_A_TIME = 1024
_START_ANEW = "Pass overwrite=True to replace it, or write to another folder."


class Place(NamedTuple):
    """Where a unit is in the input."""

    lane: int
    number: int


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is kept about one unit, so that finishing the job has to open no part."""

    rows: int
    columns: dict[str, Column] = {}
    before: str = ""
    after: str = ""
    """For input that might not repeat itself, digests of it up to the unit's start and its end."""


class Ledger:
    """One rank's view of a job's folder. The methods that touch the folder block.

    ``begin`` comes first. After it, ``is_done`` and ``lane_length`` answer from the listing that
    it made, on any thread, and one thread at a time may add to the folder.
    """

    job: Job

    def __init__(self, folder: Folder, format: Format, rank: int, world_size: int) -> None:
        self.folder, self.rank, self.world_size = folder, rank, world_size
        self._format = format
        self._names: set[str] = set()
        self._lane_lengths: dict[int, int] = {}

    # Beginning.

    def begin(self, job: Job, inputs: Sequence[str], *, overwrite: bool) -> None:
        """Take up the folder's job if it is this one, or else start this one there, or raise."""
        names = self.folder.list()
        stored = self._stored_job()  # It is read second, since it is written before any part.
        self._check_other_files(names, has_job=stored is not None, overwrite=overwrite)
        other = None if stored is None else difference(stored, job)
        if stored is not None and other is None and (not overwrite or self._is_due(stored, names)):
            self.job = replace(stored, code=job.code, python=job.python)
            self.job = replace(self.job, settings=job.settings, switches=job.switches)
        elif stored is not None and not overwrite:
            raise self._refusal(f"holds another job: {other}. {_START_ANEW}")
        else:
            if any(posixpath.dirname(name) == self.folder.name for name in inputs):
                raise self._refusal("holds this job's own input. Write to another folder.")
            ranks = self.world_size if overwrite else 0
            generation = 1 if stored is None else stored.generation + 1
            self.job = replace(job, generation=generation, overwriting_ranks=ranks)
            self._store_job()
        if overwrite and self.world_size > 1:
            self.folder.write(self._rank_file(self.job), b"")
        self.folder.delete([name for name in names if self._is_stale(name)])
        self._note(names)

    def _is_due(self, stored: Job, names: set[str]) -> bool:
        """Return whether other ranks of this very call began a job, and this one is just late."""
        is_shared = stored.overwriting_ranks == self.world_size > 1
        return is_shared and self._rank_file(stored) not in names

    def _check_other_files(self, names: set[str], *, has_job: bool, overwrite: bool) -> None:
        """Refuse files that no job has written. They are the user's, and are never deleted."""
        for name in sorted(names):
            if _HARMLESS.fullmatch(name) or (has_job and PART_NAME.fullmatch(name)):
                continue
            if name.endswith(self._format.suffix) or PART_NAME.fullmatch(name):
                raise self._refusal(
                    f"holds {name}, which write() did not make, and which readers would take for "
                    "a part. Move it away, or write to another folder."
                )
            if not has_job and not overwrite:
                raise self._refusal(
                    f"holds other files, such as {name}. Write to an empty folder, or pass "
                    "overwrite=True to write beside them."
                )

    def _is_stale(self, name: str) -> bool:
        """Return whether a file belongs to a job that was overwritten."""
        is_ours = PART_NAME.fullmatch(name) or _RECORD_NAME.fullmatch(name)
        return bool(is_ours) and _generation_of(name) < self.job.generation

    def _note(self, names: set[str]) -> None:
        self._names = {name for name in names if not self._is_stale(name)}
        self._lane_lengths = {} if self.job.units is None else {0: self.job.units}
        for match in filter(None, map(_LANE_END.fullmatch, self._names)):
            lane, length = int(match[1]), int(match[2])
            if self._lane_lengths.setdefault(lane, length) != length:
                raise self.other_rows()

    # What is done.

    def is_done(self, place: Place) -> bool:
        stem = self.stem(place)
        if f"{RECORDS}/{stem}.empty" in self._names:
            return True
        paths = [f"{RECORDS}/{stem}.json", *(stem + one for one in self._format.suffixes)]
        return self._names.issuperset(paths)

    def lane_length(self, lane: int) -> int | None:
        """Return the units in a lane, if some run has found that out."""
        return self._lane_lengths.get(lane)

    @property
    def is_complete(self) -> bool:
        """Whether every unit of the job is done."""
        has_all_ends = len(self._lane_lengths) == self.job.lanes
        return has_all_ends and all(map(self.is_done, self._places()))

    @property
    def has_parts(self) -> bool:
        return any(map(PART_NAME.fullmatch, self._names))

    def columns_so_far(self) -> Columns:
        """Return the columns of one of the parts that are there, which new rows must agree with."""
        columns = Columns(self._format)
        first = min(filter(PART_NAME.fullmatch, self._names), default=None)
        path = first and f"{RECORDS}/{first.partition('.')[0]}.json"
        if path is not None and path in self._names:
            columns.join(self._read_receipts([path])[0].columns)
        return columns

    def receipt(self, place: Place) -> Receipt:
        """Return the receipt of a unit that is done."""
        return self._read_receipts([self._receipt_file(place)])[0]

    def stem(self, place: Place) -> str:
        """Return a part's name without its suffix. Names sort in the order of the input."""
        lane = f"-{place.lane:0{max(6, len(str(self.job.lanes)))}}" if self.job.lanes > 1 else ""
        return f"part{lane}-{place.number:06}{_ending(self.job)}"

    # Adding to it.

    def commit(self, place: Place, receipt: Receipt, drafts: Mapping[str, IO[bytes]]) -> None:
        """Store a unit's receipt, and then its files, which are given by suffix."""
        stem, kind = self.stem(place), "json" if drafts else "empty"
        self.folder.write(f"{RECORDS}/{stem}.{kind}", msgspec.json.encode(receipt))
        for suffix, draft in drafts.items():
            self.folder.publish(draft, stem + suffix)

    def end_lane(self, lane: int, length: int) -> None:
        if self.lane_length(lane) is None:
            self.folder.write(f"{RECORDS}/lane-{lane}-{length}{_ending(self.job)}", b"")

    def finish(self) -> bool:
        """Mark the job as finished if every unit is done, and return whether it is.

        Each rank calls this after its own last part, so the last of them sees them all.
        """
        was_finished = self.job.parts is not None and self.is_complete
        if not was_finished:
            names = self.folder.list()
            stored = self._stored_job()
            if stored is None or _key_of(stored) != _key_of(self.job):
                raise self._refusal("was taken over by another job while this one was writing.")
            self.folder.delete([name for name in names if self._is_stale(name)])
            self._note(names)
            if not self.is_complete:
                return False
            self.job = replace(self.job, parts=self._settle_parts())
            self._store_job()
        self.folder.delete([name for name in self._names if _is_draft(name)])
        return True

    def _settle_parts(self) -> dict[str, int]:
        """Check that the parts fit together and give them one schema. Return the rows of each."""
        parts: dict[str, int] = {}
        by_types: dict[frozenset[tuple[str, str]], list[str]] = {}
        columns, digest = Columns(self._format), ""
        for place, receipt in self._all_receipts():
            if receipt.before != digest:
                raise self.other_rows()
            digest = receipt.after
            if receipt.rows:
                name = self.stem(place) + self._format.suffix
                parts[name] = receipt.rows
                columns.join(receipt.columns)
                types = frozenset((key, one.type) for key, one in receipt.columns.items())
                by_types.setdefault(types, []).append(name)
        surplus = {name for name in self._names if name.endswith(self._format.suffix)} - set(parts)
        if any(map(PART_NAME.fullmatch, surplus)):
            raise self.other_rows()
        by_types.pop(frozenset(columns.types.items()), None)
        for names in by_types.values():
            for name in names:
                with self.folder.naming_errors():
                    self._format.widen(self.folder, name, columns.types)
        return parts

    def other_rows(self) -> Exception:
        """Return the error for an input that has not given the same rows each time."""
        return self._refusal(
            "holds another job: its parts were made of other rows than these. The input must "
            f"give the same rows, in the same order, on every rank and in every run. {_START_ANEW}"
        )

    # The files.

    def _places(self) -> Iterator[Place]:
        for lane, length in sorted(self._lane_lengths.items()):
            yield from (Place(lane, number) for number in range(length))

    def _all_receipts(self) -> Iterator[tuple[Place, Receipt]]:
        places = list(self._places())
        for first in range(0, len(places), _RECEIPTS_AT_A_TIME):
            some = places[first : first + _RECEIPTS_AT_A_TIME]
            receipts = self._read_receipts([self._receipt_file(place) for place in some])
            yield from zip(some, receipts, strict=True)

    def _receipt_file(self, place: Place) -> str:
        start = f"{RECORDS}/{self.stem(place)}"
        has_part = self.stem(place) + self._format.suffix in self._names
        return f"{start}.json" if has_part else f"{start}.empty"

    def _read_receipts(self, paths: Sequence[str]) -> list[Receipt]:
        receipts = []
        for path, data in zip(paths, self.folder.read(paths), strict=True):
            try:
                receipts.append(msgspec.json.decode(data or b"", type=Receipt))
            except msgspec.DecodeError:
                raise DataError(
                    f"{printable(self.folder.name)}/{path} is damaged or gone. Remove it and run "
                    "the job again, which writes that part anew."
                ) from None
        return receipts

    def _rank_file(self, job: Job) -> str:
        return f"{RECORDS}/rank-{self.rank}{_ending(job)}"

    def _stored_job(self) -> Job | None:
        (data,) = self.folder.read([JOB_FILE])
        return None if data is None else parse_job(data, self.folder.name)

    def _store_job(self) -> None:
        self.folder.write(JOB_FILE, msgspec.json.format(msgspec.json.encode(self.job)) + b"\n")

    def _refusal(self, what: str) -> ValueError:
        return ValueError(printable(f"The folder {self.folder.name} {what}"))


def _ending(job: Job) -> str:
    return f"-v{job.generation}" if job.generation > 1 else ""


def _generation_of(name: str) -> int:
    match = _GENERATION.search(name)
    return int(match[1]) if match else 1


def _key_of(job: Job) -> tuple[object, ...]:
    return job.generation, job.format, job.data, job.steps, job.unit_size


def _is_draft(name: str) -> bool:
    return name.startswith(f"{RECORDS}/") and name.endswith(DRAFT_SUFFIX)
