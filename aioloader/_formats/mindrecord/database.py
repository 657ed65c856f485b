"""The SQLite index beside each data file. MindSpore needs it, and aioloader only writes it."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from aioloader._base.errors import DataError
from aioloader._formats.mindrecord.discovery import read_shard
from aioloader._formats.mindrecord.encryption import (
    CHUNK_BYTES,
    DecryptedFile,
    check_key,
    write_encrypted,
)
from aioloader._formats.mindrecord.header import Field, Malformed, Readable, Shard
from aioloader._formats.mindrecord.offsets import row_edges
from aioloader._formats.mindrecord.payloads import decode_group
from aioloader._formats.mindrecord.staging import Staging
from aioloader._storage.local.file import LocalFile

if TYPE_CHECKING:
    import sqlite3

MAX_INDEX_FIELDS = 100

_PLACES = (
    "ROW_ID",
    "PAGE_ID_RAW",
    "PAGE_OFFSET_RAW",
    "PAGE_OFFSET_RAW_END",
    "ROW_GROUP_ID",
    "PAGE_ID_BLOB",
    "PAGE_OFFSET_BLOB",
    "PAGE_OFFSET_BLOB_END",
)


def rebuild_index(path: str | os.PathLike[str], *, key: bytes | None = None) -> Path:
    """Write the ``.db`` of one local data file, in place of any earlier one. Return its path."""
    path = Path(path).absolute()
    shard = read_shard(LocalFile.at(str(path)), check_key(key))
    name = f"{path.name}.db"
    with contextlib.closing(Staging(path.parent, name)) as staging:
        encrypted = isinstance(shard.file, DecryptedFile)
        write_index(shard, path.name, staging.staged(name), key if encrypted else None)
        staging.publish([name])
    return path.with_name(name)


def indexable(fields: Sequence[Field]) -> list[str]:
    """Return the most of these fields that one index can hold."""
    names: dict[str, str] = {}
    for field in fields:
        # Names become SQL columns: they ignore case, and INC_0 is taken.
        if not field.in_blob and not field.name[0].isdigit() and field.name.lower() != "inc":
            names.setdefault(field.name.lower(), field.name)
    return list(names.values())[:MAX_INDEX_FIELDS]


def write_index(shard: Shard[Readable], name: str, path: Path, key: bytes | None) -> None:
    """Make a new index for a data file called ``name``. An encrypted one is built in memory."""
    import sqlite3

    try:
        with contextlib.closing(sqlite3.connect(":memory:" if key else path)) as database:
            _fill(database, shard, name)
            if key:
                plain = database.serialize()
                chunks = (plain[at : at + CHUNK_BYTES] for at in range(0, len(plain), CHUNK_BYTES))
                with path.open("xb") as output:
                    write_encrypted(output, key, len(plain), chunks)
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot write the index of {name}: {error}.") from None
    except Malformed as error:
        raise DataError(f"Cannot index {name}: in one row, {error}.") from None


def _fill(database: "sqlite3.Connection", shard: Shard[Readable], name: str) -> None:
    fields = _index_fields(shard)
    columns = [f"{column} INT NOT NULL" for column in _PLACES]
    key, values = ["ROW_ID"], ["?"] * len(_PLACES)
    for place, field in enumerate(fields):
        columns += [f"INC_{place} INT", f"{field.name}_0 {_sql_type(field)}"]
        key.append(f"INC_{place}")
        values += ["0", "?"]
    # The file is not published until it is whole, so it needs no journal.
    database.executescript(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
        "CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL);"
        f"CREATE TABLE INDEXES({', '.join(columns)}, PRIMARY KEY({', '.join(key)}));"
    )
    database.execute("INSERT INTO SHARD_NAME VALUES (?)", [name])
    insert = f"INSERT INTO INDEXES VALUES ({', '.join(values)})"
    database.executemany(insert, itertools.chain.from_iterable(_entries(shard, fields)))
    database.commit()


def _sql_type(field: Field) -> str:
    if field.integer:
        return "INTEGER"
    return "REAL" if field.numeric else "TEXT"


def _index_fields(shard: Shard[Readable]) -> tuple[Field, ...]:
    """Return the header's index fields. They are in its schema, so their names are safe in SQL."""
    known = {field.name: field for field in shard.fields}
    fields = tuple(known[name] for name in shard.index_fields if name in known)
    if indexable(fields) != list(shard.index_fields):
        raise DataError(f"{shard.file.name} declares index fields that cannot be indexed.")
    return fields


def _entries(
    shard: Shard[Readable], fields: tuple[Field, ...]
) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Yield the table's rows in short runs."""
    header, first = shard.header, 0
    group_in = {page.page_id: page.page_type_id for page in header.page or ()}
    for rows, raw, blob in zip(
        shard.rows.tolist(), shard.raw.tolist(), shard.blob.tolist(), strict=True
    ):
        raw_page, raw_start = divmod(raw[0] - header.header_size, header.page_size)
        blob_page = (blob[0] - header.header_size) // header.page_size
        raw_edges = row_edges(shard.file, raw[0], raw[1], rows)
        blob_edges = row_edges(shard.file, blob[0], blob[1], rows)
        for run, copies in decode_group(fields, shard.file, raw[0], raw_edges):
            in_raw = (raw_edges[run.start : run.stop + 1] + raw_start).tolist()
            in_blob = blob_edges[run.start : run.stop + 1].tolist()
            yield zip(
                range(first + run.start, first + run.stop),
                itertools.repeat(raw_page),
                in_raw,
                in_raw[1:],
                itertools.repeat(group_in[blob_page]),
                itertools.repeat(blob_page),
                in_blob,
                in_blob[1:],
                *(
                    copy.tolist() if isinstance(copy, np.ndarray) else copy
                    for copy in copies.values()
                ),
                strict=False,
            )
        first += rows
