"""The record that ``write`` keeps in its folder, by which a reader knows that the job is finished.

The record lies in a hidden folder, which pyarrow, Spark and Hugging Face datasets all pass over.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from aioloader._base.errors import DataError, printable
from aioloader._base.waiting import run_blocking
from aioloader._storage.protocol import File

VERSION = 1
RECORDS = ".aioloader"
JOB_FILE = f"{RECORDS}/job.json"
PART_NAME = re.compile(r"part-\d{6,}(-\d{6})?(-v\d+)?\.(parquet|jsonl|tar|bin|idx)")


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What a folder holds: which job, how its input is cut into units, and whether it has ended."""

    version: int
    format: str
    """The format, and for tokens their dtype."""
    data: str
    """A digest of the input, which holds nothing of where that lies."""
    steps: list[str]
    """The names of the user's functions, in the order in which they run."""
    code: list[tuple[str, str]]
    """For each of the user's functions, its name and a digest of its bytecode."""
    python: str
    """The Python whose bytecode that is."""
    settings: dict[str, str] = {}
    """A digest of each plain value that those functions compute with, by its name."""
    switches: dict[str, str] = {}
    """The same for the values that only choose a branch, which may change until the job ends."""
    lanes: int
    """How many sequences of units the input has: one for each streamed file, or else one."""
    unit_size: int
    """The rows in a unit of indexed data, the bytes in one of a streamed file, and else 0."""
    units: int | None
    """How many units there are, if that is known without reading the input."""
    generation: int = 1
    """Counts up with each ``overwrite``, so that the parts of two jobs never share a name."""
    overwriting_ranks: int = 0
    """The ``world_size`` of the call that began this job, if that had ``overwrite=True``."""
    parts: dict[str, int] | None = None
    """Once the job is finished, the name and the rows of each part, in order."""


class _Versioned(msgspec.Struct):
    version: int


def parse_job(data: bytes, folder: str) -> Job:
    """Return the record of a folder, or raise ``DataError``."""
    name = printable(posixpath.join(folder, JOB_FILE))
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            raise DataError(f"{name} has version {version}. Upgrade aioloader to use this folder.")
        return msgspec.json.decode(data, type=Job)
    except msgspec.DecodeError as error:
        raise DataError(
            f"{name} is damaged: {error}. Write the job again, to an empty folder."
        ) from None


def check_written(folder: str, chosen: Sequence[str], files: Mapping[str, File]) -> None:
    """Raise ``DataError`` if some of a folder's files are the parts of an unfinished job.

    It blocks. Files that are not named like parts cost nothing.
    """
    by_folder: dict[str, list[str]] = defaultdict(list)
    for path in chosen:
        if PART_NAME.fullmatch(posixpath.basename(path)):
            by_folder[posixpath.dirname(path)].append(path)
    for below, paths in by_folder.items():
        data = run_blocking(_read_record, files[paths[0]])
        if data is not None:
            where = posixpath.join(folder, below) if below else folder
            _check_parts(parse_job(data, where), where, set(map(posixpath.basename, paths)))


async def _read_record(part: File) -> bytes | None:
    try:
        file = await part.sibling(JOB_FILE)
    except FileNotFoundError:  # Another tool wrote the parts, or they were copied by themselves.
        return None
    return await file.aread(0, file.size)


def _check_parts(job: Job, folder: str, names: set[str]) -> None:
    if job.parts is None:
        problem = "its job has not written every part"
    elif missing := job.parts.keys() - names:
        problem = f"{min(missing)} is missing"
    elif surplus := names - job.parts.keys():
        problem = f"{min(surplus)} is not a part of its job"
    else:
        return
    pattern = posixpath.join(folder, "*" + posixpath.splitext(min(names))[1])
    raise DataError(
        printable(
            f"The folder {folder} is unfinished: {problem}. Run the same write() again to finish "
            f"it. To read the parts that are there, name them with the pattern {pattern!r}."
        )
    )
