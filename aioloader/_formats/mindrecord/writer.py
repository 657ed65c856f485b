"""Writing a MindRecord set.

``MindRecordWriter`` is the public writer. Below it, ``SetWriter`` has all the options of the
format, for the MindSpore door and for ``aioloader convert``.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.lowlevel
import msgspec
from anyio import to_thread

from aioloader._formats.mindrecord.database import MAX_INDEX_FIELDS, indexable, write_index
from aioloader._formats.mindrecord.discovery import check_member, member_names, read_shard
from aioloader._formats.mindrecord.encoding import EncodedRow, RowEncoder, infer_fields
from aioloader._formats.mindrecord.encryption import (
    CHUNK_BYTES,
    DecryptedFile,
    check_key,
    write_encrypted,
)
from aioloader._formats.mindrecord.header import (
    MAX_HEADER_SIZE,
    MAX_PAGE_SIZE,
    PREFIX,
    Field,
    Header,
    IndexField,
    Schema,
    parse_schema,
    parse_shard,
)
from aioloader._formats.mindrecord.pages import PageWriter, PartialFile
from aioloader._formats.mindrecord.staging import Staging
from aioloader._storage.local.file import LocalFile

# Encoding a smaller sample on the loop takes less time than handing it to a thread.
_INLINE_BYTES = 128 << 10
_ROWS_PER_TURN = 16


class MindRecordWriter:
    """Writes a MindRecord set that MindSpore can read too. Use it in ``with`` or ``async with``.

    The files appear when the block ends without an error. Until then, and after an error or a
    kill, earlier files stay as they were. Memory does not grow with the data.

    Args:
        path: The data file. With several shards, each adds its number to this name.
        schema: Such as ``{"label": {"type": "int32"}, "x": {"type": "float32", "shape": [-1]}}``.
            With ``None``, the first sample gives the types, and an array may vary along one axis.
        shards: The number of data files, up to 1000. Samples go to each in turn.
        overwrite: Whether to replace files that exist, instead of raising ``FileExistsError``.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        schema: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        shards: int = 1,
        overwrite: bool = False,
    ) -> None:
        shard_names(path, shards)
        if schema is not None:
            parse_schema(schema)
        self._create = functools.partial(
            SetWriter.create, Path(path), schema, shards=shards, overwrite=overwrite
        )
        self._set: SetWriter | None = None
        self._turn = anyio.Lock(fast_acquire=True)
        self._calls = 0

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample, or raise ``ValueError`` naming the field that does not fit.

        A refused sample leaves no trace, and the writer stays usable.
        """
        self._entered().write(sample)

    async def awrite(self, sample: Mapping[str, Any]) -> None:
        """Like ``write``, but never blocks the loop. If it is cancelled, the sample is not added.

        Tasks may share a writer. Their samples are added in the order of the calls.
        """
        async with self._turn:
            writer = self._entered()
            self._calls += 1
            if writer.full:
                await to_thread.run_sync(writer.flush)
            elif self._calls % _ROWS_PER_TURN == 0:
                await anyio.lowlevel.checkpoint()
            if _is_large(sample):
                writer.add(await to_thread.run_sync(writer.encode, sample))
            else:
                writer.add(writer.encode(sample))

    def __enter__(self) -> Self:
        self._set = self._create()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        writer, self._set = self._entered(), None
        if error_type is None:
            writer.commit()
        else:
            writer.abort()

    async def __aenter__(self) -> Self:
        self._set = await to_thread.run_sync(self._create)
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            async with self._turn:
                await to_thread.run_sync(self.__exit__, error_type)

    def _entered(self) -> SetWriter:
        if self._set is None:
            raise RuntimeError("A MindRecordWriter works only inside `with` or `async with`.")
        return self._set


def _is_large(sample: object) -> bool:
    return isinstance(sample, Mapping) and sum(map(_size, sample.values())) > _INLINE_BYTES


def _size(value: object) -> int:
    if isinstance(value, list | tuple):
        # An element of a list costs about as much to convert as 64 bytes of an array.
        return len(value) * max(_size(value[0]), 64) if value else 0
    return len(value) if isinstance(value, str | bytes | bytearray) else getattr(value, "nbytes", 0)


MAX_SHARDS = 1000

_BUFFER_BYTES = 4 << 20
_FORBIDDEN = "\\/:*?\"<>|`&';\0"
_LONGEST_INDEXED = 256


class SetWriter:
    """Writes one set, unseen until ``commit``. Get one from ``create`` or ``append``.

    Call ``write(sample, shard=None)`` for each row, and then ``commit()`` or ``abort()``.
    Dropping the writer aborts. It may be used from several threads, and all but ``encode``
    and ``add`` may block. Bad arguments and rows raise ``ValueError``, and leave it usable.
    """

    def __init__(self, staging: Staging, folder: Path, key: bytes | None) -> None:
        self.fields: tuple[Field, ...] = ()
        """The schema in stored order. Empty until the first row, if it is inferred."""
        self.paths: list[Path] = []
        """The data files, in order."""
        self._staging, self._folder, self._key = staging, folder, key
        self._files: list[PageWriter] = []
        self._encoder = RowEncoder((), compressed=True)
        self._index: list[str] = []
        self._inferred = self._automatic_index = self._appending = self._overwrite = False
        self._rows = self._buffered = 0
        self._closed = False
        self._lock = threading.RLock()

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        schema: Mapping[str, Any] | None = None,
        *,
        shards: int = 1,
        overwrite: bool = False,
        header_size: int = 16 << 20,
        page_size: int = 32 << 20,
        index_fields: Sequence[str] | None = None,
        desc: str = "",
        key: bytes | None = None,
    ) -> Self:
        """Start a set. Files that exist raise ``FileExistsError``, unless ``overwrite``.

        ``schema`` is in MindSpore's form, or ``None`` to infer it. ``index_fields`` are copied
        to the ``.db``, where MindSpore's ``PKSampler`` looks for classes. Given, they need a
        schema. ``None`` picks those that MindSpore reads back unchanged from there: integers,
        and strings that are all short and free of NUL. ``key`` encrypts a set of one shard.
        """
        names = shard_names(path, shards)
        fields = () if schema is None else parse_schema(schema)
        _check_size("header_size", header_size, 16 << 10, MAX_HEADER_SIZE)
        _check_size("page_size", page_size, 32 << 10, MAX_PAGE_SIZE)
        _check_index(fields, index_fields or ())
        if check_key(key) and shards > 1:
            raise ValueError(f"An encrypted set has one shard, not {shards}.")
        folder = Path(path).absolute().parent
        self = cls(Staging(folder, names[0]), folder, key)
        with self._aborting():
            self.fields, self.paths = fields, [folder / name for name in names]
            self._inferred, self._overwrite = schema is None, overwrite
            self._automatic_index = index_fields is None
            self._index = _default_index(fields) if index_fields is None else list(index_fields)
            self._check_free()
            for number in range(shards):
                header = Header(
                    "3.0", header_size, page_size, [Schema({}, [], desc)], tuple(names), None
                )
                header = msgspec.structs.replace(header, shard_id=number, **self._declared(header))
                self._add_file(header).reserve(0)
        return self

    @classmethod
    def append(cls, path: str | os.PathLike[str], *, key: bytes | None = None) -> Self:
        """Go on with the set of this data file, under its own schema, sizes, version and index.

        The used bytes are copied first, so that the set is untouched until ``commit``.
        """
        path = Path(path).absolute()
        names = member_names(read_shard(LocalFile.at(str(path)), check_key(key)))
        self = cls(Staging(path.parent, names[0]), path.parent, key)
        with self._aborting():
            self.paths = [path.with_name(name) for name in names]
            shards = [read_shard(LocalFile.at(str(path)), key) for path in self.paths]
            if not isinstance(shards[0].file, DecryptedFile):
                self._key = None
            self.fields, self._index = shards[0].fields, list(shards[0].index_fields)
            self._appending = self._overwrite = True
            for number, shard in enumerate(shards):
                check_member(shard, number, shards[0])
                shard.header.shard_id = number
                self._add_file(shard.header).copy_from(shard.file)
                self._rows += int(shard.rows.sum())
        return self

    @property
    def full(self) -> bool:
        """Whether it is time to ``flush``."""
        return self._buffered >= _BUFFER_BYTES

    def write(self, sample: Mapping[str, Any], shard: int | None = None) -> None:
        """Add a row to this shard, or by default to each shard in turn."""
        with self._lock:
            if self._buffered >= _BUFFER_BYTES:
                self.flush()
            self._add(self.encode(sample), shard)

    def encode(self, sample: Mapping[str, Any]) -> EncodedRow:
        """Check a sample and encode it. With an inferred schema, ``add`` must come next."""
        fields, header = self.fields, self._files[0].header
        if self._inferred:
            fields = self._encoder_for(fields).widened(sample) if fields else infer_fields(sample)
        row = self._encoder_for(fields).encode(sample)
        size = max(len(row.raw), len(row.blob))
        if size > header.page_size - PREFIX:
            part = (f.name for f in fields if f.in_blob == (size == len(row.blob)))
            raise ValueError(
                f"The fields {', '.join(map(repr, part))} take {size} bytes, and a page holds "
                f"{header.page_size - PREFIX}. Split the sample, leave a column out, or write with "
                "a larger page size (aioloader.mindspore.FileWriter.set_page_size)."
            )
        for name in self._index:
            value = row.scalars.get(name)
            if type(value) is float and not math.isfinite(value):
                raise ValueError(f"Field {name!r} is indexed, so it cannot hold {value}.")
        return row

    def add(self, row: EncodedRow, shard: int | None = None) -> None:
        """Buffer an encoded row, with no I/O."""
        with self._lock:
            self._add(row, shard)

    def flush(self) -> None:
        """Write the buffered rows to the staged files. If the disk is full, they stay buffered."""
        with self._lock:
            self._check_open()
            for pages in self._files:
                pages.flush()
            self._buffered = 0

    def commit(self) -> None:
        """Index the files and publish them all. If that fails, the folder is as it was."""
        with self._lock, self._aborting():
            self._check_open()
            if not self.fields:
                raise ValueError(f"{self.paths[0]} needs a schema, or a row to infer one from.")
            for path, pages in zip(self.paths, self._files, strict=True):
                self._finish(path, pages)
            self._check_free()
            names = [path.name for path in reversed(self.paths)]
            mixes = len(names) > 1 and not self._appending
            self._staging.publish(
                [f"{name}.db" for name in names] + names, withdraw=names[-1] if mixes else None
            )
            self.abort()

    def abort(self) -> None:
        """Discard whatever is not committed."""
        with self._lock:
            self._closed = True
            self._staging.close()

    def _encoder_for(self, fields: tuple[Field, ...]) -> RowEncoder:
        encoder = self._encoder
        if encoder.fields is not fields:
            compressed = self._files[0].header.version == "3.0"
            encoder = self._encoder = RowEncoder(fields, compressed=compressed)
        return encoder

    def _add(self, row: EncodedRow, shard: int | None) -> None:
        self._check_open()
        if shard is None:
            shard = self._rows % len(self._files)
        elif not 0 <= shard < len(self._files):
            raise ValueError(f"There is no shard {shard} in a set of {len(self._files)}.")
        self._files[shard].add(row.raw, row.blob)
        if self._automatic_index:
            if not self.fields:
                self._index = _default_index(row.fields)
            for name in self._index:
                value = row.scalars[name]
                if type(value) is str and (len(value) > _LONGEST_INDEXED or "\0" in value):
                    self._index = [other for other in self._index if other != name]
        self.fields = row.fields
        self._rows += 1
        self._buffered += len(row.raw) + len(row.blob) + 2 * PREFIX

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"The writer of {self.paths[0]} is closed.")

    def _check_free(self) -> None:
        for path in (*self.paths, *(Path(f"{path}.db") for path in self.paths)):
            if path.is_dir():
                raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
            if not self._overwrite and os.path.lexists(path):
                raise FileExistsError(
                    f"{path} exists. Pass overwrite=True, or --overwrite to the command, "
                    "to replace it."
                )

    def _add_file(self, header: Header) -> PageWriter:
        number = len(self._files)
        path = self._staging.staged(f"{number};partial")  # No shard can have this name.
        file = PartialFile(path, self.paths[number].name, secret=self._key is not None)
        self._files.append(PageWriter(file, header))
        return self._files[-1]

    def _declared(self, header: Header) -> dict[str, Any]:
        """Return the header entries that the rows may still change."""
        schema = {field.name: field.declaration() for field in self.fields}
        blob_fields = [field.name for field in self.fields if field.in_blob]
        return {
            "schema": [Schema(schema, blob_fields, header.schema[0].desc)],
            "index_fields": [IndexField(name) for name in self._index] or None,
        }

    def _finish(self, path: Path, pages: PageWriter) -> None:
        partial, final = pages.partial, self._staging.staged(path.name)
        shard = parse_shard(partial, pages.finish(**self._declared(pages.header)))
        write_index(shard, path.name, self._staging.staged(f"{path.name}.db"), self._key)
        if self._key is None:
            partial.path.rename(final)
        else:
            chunks = (partial.read(at, CHUNK_BYTES) for at in range(0, partial.size, CHUNK_BYTES))
            with final.open("xb") as output:
                write_encrypted(output, self._key, partial.size, chunks)
        if self._appending:
            shutil.copymode(path, final)
            shutil.copymode(path, self._staging.staged(f"{path.name}.db"))


def shard_names(path: str | os.PathLike[str], shards: int) -> list[str]:
    """Return a set's file names: the path's own, or for several shards that plus a number."""
    text = os.fspath(path)
    name = os.path.basename(text)
    if "://" in text:
        raise ValueError("MindRecord is written to a local path, not a URL. Upload it afterwards.")
    if name in ("", ".", "..") or name != name.strip(" ") or set(name) & set(_FORBIDDEN):
        raise ValueError(
            f"MindSpore cannot open a file named {name!r}. A name has none of {_FORBIDDEN[:-1]} "
            "and no space at either end."
        )
    if type(shards) is not int or not 1 <= shards <= MAX_SHARDS:
        raise ValueError(f"shards must be a whole number from 1 to {MAX_SHARDS}, not {shards!r}.")
    digits = len(str(shards - 1))
    return [name] if shards == 1 else [f"{name}{number:0{digits}}" for number in range(shards)]


def _check_size(name: str, size: int, least: int, most: int) -> None:
    if not least <= size <= most or size % 4:
        raise ValueError(f"{name} must be a multiple of 4 from {least} to {most}, not {size}.")


def _check_index(fields: Sequence[Field], names: Sequence[str]) -> None:
    known = {field.name: field for field in fields}
    for place, name in enumerate(names):
        if name not in known or len(indexable([known[n] for n in names[: place + 1]])) <= place:
            raise ValueError(
                f"Field {name!r} cannot be indexed. An index holds up to {MAX_INDEX_FIELDS} scalar "
                "or string fields of the schema, whose names differ by more than case, do not "
                "start with a digit, and are not INC."
            )


def _default_index(fields: Sequence[Field]) -> list[str]:
    return indexable([field for field in fields if field.integer or field.type == "string"])
