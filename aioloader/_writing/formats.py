"""What a format of parts defines, and the three that need no library: JSONL, tar and tokens.

A batch is encoded by itself, in a worker where possible, into a ``Chunk``. A ``PartWriter`` then
only has to put the chunks of one unit end to end.
"""

import abc
import dataclasses
import datetime
import io
import itertools
import json
import numbers
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from aioloader._base.arrays import Array, edges_of
from aioloader._base.errors import DataError
from aioloader._formats.tar.members import BLOCK, END, KEY
from aioloader._formats.tokens import megatron
from aioloader._writing.folders import Folder

T = TypeVar("T")

NewDraft = Callable[[], IO[bytes]]


class BadRow(Exception):
    """A row cannot be stored. Its arguments are its place in the batch, and the reason."""


class Chunk(NamedTuple):
    """One encoded batch."""

    rows: int
    data: Any
    types: Sequence[tuple[str, str, int]] = ()
    """Each column's name and type, and the first row that shows the type."""


class Column(NamedTuple):
    """The type of a column, as its format spells it, and the name of a row that has that type."""

    type: str
    example: str


class PartWriter(abc.ABC):
    """Writes one part to drafts, in bounded memory."""

    @abc.abstractmethod
    def add(self, chunk: Chunk, types: Mapping[str, str]) -> None:
        """Append a chunk. ``types`` are those of the whole job so far, the chunk's included."""

    @abc.abstractmethod
    def close(self) -> Mapping[str, IO[bytes]]:
        """Complete the drafts, and return them by suffix, in the order to publish them in."""

    def abandon(self) -> None:  # noqa: B027 - Most writers hold nothing but their drafts.
        """Let go of a part that will not be completed, before its drafts are discarded."""


class Format(abc.ABC):
    """One format of parts. It is small, and is sent to the workers."""

    name: str
    suffixes: tuple[str, ...]
    """Those of a part's files. Readers are given the one that comes last."""

    @property
    def suffix(self) -> str:
        return self.suffixes[-1]

    def prepare(self) -> None:  # noqa: B027 - Most formats need no library.
        """Import what encoding needs, so that forked workers have it. It blocks."""

    def encode_or_refuse(self, samples: Sequence[Any]) -> Chunk | BadRow:
        """Encode a batch. A worker returns the error, since only the loader can name the row."""
        try:
            return self.encode(samples)
        except BadRow as error:
            return BadRow(*error.args)

    @abc.abstractmethod
    def encode(self, samples: Sequence[Any]) -> Chunk:
        """Return the chunk of some samples, or raise ``BadRow``."""

    @abc.abstractmethod
    def writer(self, stem: str, new_draft: NewDraft) -> PartWriter:
        """Return the writer of the part with this name."""

    def joined(self, one: str, other: str) -> str | None:
        """Return the type that holds the values of two others, if a column may have both."""
        return one if one == other else None

    def shown(self, type: str) -> str:
        return type

    def widen(self, folder: Folder, name: str, types: Mapping[str, str]) -> None:  # noqa: B027
        """Give a stored part the job's final types, if the format's files have a schema."""


class Columns:
    """The types that a job's columns have shown so far."""

    def __init__(self, format: Format) -> None:
        self._format = format
        self.known: dict[str, Column] = {}

    @property
    def types(self) -> dict[str, str]:
        return {name: column.type for name, column in self.known.items()}

    def join(self, columns: Mapping[str, Column]) -> None:
        for name, (type, example) in columns.items():
            self.add(name, type, lambda: example)  # noqa: B023 - It is called at once.

    def add(self, name: str, type: str, name_row: Callable[[], str]) -> None:
        """Note that a row has this type, or raise ``DataError`` if earlier rows have another."""
        known, shown = self.known.get(name), self._format.shown
        joined = type if known is None else self._format.joined(known.type, type)
        if known is not None and joined is None:
            raise DataError(
                f"The column {name!r} is {shown(type)} in {name_row()}, but {shown(known.type)} "
                f"in {known.example}. Give it one type in a map. If that changes rows which are "
                "already written, pass overwrite=True."
            )
        if joined is not None and (known is None or joined != known.type):
            self.known[name] = Column(joined, name_row())


# Samples.


def for_each_row(encode: Callable[[Any], T], values: Iterable[Any]) -> list[T]:
    """Return ``encode`` of each value, and turn its failure into a ``BadRow``."""
    results: list[T] = []
    try:
        results.extend(map(encode, values))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BadRow(len(results), str(error)) from None
    return results


def fields_of(sample: Any) -> Mapping[str, Any]:
    """Return the columns of a mapping, a named tuple or a dataclass."""
    if isinstance(sample, Mapping):
        if not all(isinstance(name, str) for name in sample):
            raise TypeError(f"the names of its columns must be text, but they are {list(sample)}")
        if not sample:
            raise ValueError("it has no columns")
        return sample
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return dict(zip(sample._fields, sample, strict=True))
    if dataclasses.is_dataclass(sample):
        return {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    raise TypeError(
        f"it is a {type(sample).__name__}, which has no names for its columns. Make it a dict in "
        "a map"
    )


def fields_of_each(samples: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
    """Return the columns of each sample, or raise ``BadRow``. Plain dicts are checked together."""
    if set(map(type, samples)) == {dict} and all(samples):
        names = set().union(*samples)
        if set(map(type, names)) == {str}:
            return samples
    return for_each_row(fields_of, samples)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each column's name and values, with ``None`` where a row lacks it."""
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        yield name, [row.get(name) for row in rows]


def as_numpy(value: Any) -> Any:
    """Return a tensor, on any device, as an array. Any other value is returned as it is."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__dlpack__"):
        return value
    if "bfloat16" in str(getattr(value, "dtype", "")):  # NumPy lacks it, and float32 holds it.
        value = value.float() if hasattr(value, "detach") else value.astype("float32")
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def rows_of(batch: Any) -> list[Any]:
    """Return the samples of a batch, which is columns of one length or a list of samples."""
    if hasattr(batch, "to_pylist"):  # A table of pyarrow's.
        return list(batch.to_pylist())
    if hasattr(batch, "_fields") or dataclasses.is_dataclass(batch):
        batch = fields_of(batch)
    if not isinstance(batch, Mapping):
        values = as_numpy(batch)
        if isinstance(values, list) or getattr(values, "ndim", 0) > 0:
            return list(values)
        raise TypeError(
            "A batch must be a dict of columns, each a list or an array with one value for each "
            f"row, or a list of samples. This one has a {type(batch).__name__} in place of that."
        )
    # A packed batch has this flag for the model, and it belongs to no row.
    names = [name for name in batch if name != "use_cache" or np.ndim(as_numpy(batch[name]))]
    columns = [rows_of(batch[name]) for name in names]
    if len(set(map(len, columns))) > 1:
        lengths = dict(zip(names, map(len, columns), strict=True))
        raise ValueError(f"The columns of a batch must have one length, but they have {lengths}.")
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


# JSON lines.


def _for_json(value: Any) -> Any:
    value = as_numpy(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        return value.astype(str).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it in a map")


def _exact_lines(rows: Sequence[Mapping[str, Any]]) -> bytes | None:
    """Return the lines that msgspec makes of rows, if they read back the same.

    It is many times as fast as ``json``, but turns NaN into null and bytes into text.
    """
    try:
        lines = msgspec.json.Encoder().encode_lines(rows)
        return lines if msgspec.json.Decoder().decode_lines(lines) == rows else None
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        return None


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_for_json).encode
_JSON_TYPES = {str: "text", bool: "a boolean", int: "a number", float: "a number"}
_JSON_TYPES |= {list: "a list", tuple: "a list", dict: "an object"}


def _json_type(value: Any) -> str:
    for kind, name in _JSON_TYPES.items():
        if isinstance(value, kind):
            return name
    return "a list" if getattr(value, "ndim", 0) else _json_type(_for_json(value))


class Jsonl(Format):
    name, suffixes = "jsonl", (".jsonl",)

    def encode(self, samples: Sequence[Any]) -> Chunk:
        rows = fields_of_each(samples)
        lines = _exact_lines(rows)
        if lines is None:
            lines = b"".join(for_each_row(lambda row: _to_json(row).encode() + b"\n", rows))
        first_rows: dict[tuple[str, str], int] = {}
        for name, values in columns_of(rows):
            kinds = list(map(type, values))
            distinct = set(kinds) - {type(None)}
            # Other classes, such as an array's, do not say whether it is a list or a number.
            is_told = distinct <= _JSON_TYPES.keys()
            for at in sorted(map(kinds.index, distinct)) if is_told else range(len(values)):
                if values[at] is not None:
                    first_rows.setdefault((name, _json_type(values[at])), at)
        return Chunk(len(rows), lines, [(*key, at) for key, at in first_rows.items()])

    def writer(self, stem: str, new_draft: NewDraft) -> PartWriter:
        return _JsonlWriter(new_draft())


class _JsonlWriter(PartWriter):
    def __init__(self, draft: IO[bytes]) -> None:
        self._draft = draft

    def add(self, chunk: Chunk, types: Mapping[str, str]) -> None:
        self._draft.write(chunk.data)

    def close(self) -> Mapping[str, IO[bytes]]:
        return {".jsonl": self._draft}


# Tar files, as WebDataset has them.


class Tar(Format):
    """A sample is a run of members, each named ``KEY.COLUMN``."""

    name, suffixes = "tar", (".tar",)

    def encode(self, samples: Sequence[Any]) -> Chunk:
        return Chunk(len(samples), for_each_row(_members_of, samples))

    def writer(self, stem: str, new_draft: NewDraft) -> PartWriter:
        return _TarWriter(stem, new_draft())


def _members_of(sample: Any) -> tuple[str | None, dict[str, bytes]]:
    """Return a sample's key, if it has one, and the content of each of its members."""
    fields, members = fields_of(sample), {}
    key = None if fields.get(KEY) is None else str(fields[KEY])
    if key is not None:
        base = posixpath.basename(key)
        leaves_folder = key.startswith("/") or ".." in key.split("/")
        if not base or "." in base or leaves_folder or key.startswith("__") or "\0" in key:
            raise ValueError(
                f"readers would not get its {KEY} {key!r} back. A key is a relative path that "
                "has no dot in its last name, and does not start with __"
            )
    for column, value in fields.items():
        if value is None or column.startswith("__"):  # WebDataset adds __url__ and the like.
            continue
        if not column or "/" in column or "\0" in column or column.lower() in members:
            raise ValueError(f"its column {column!r} cannot be the ending of a member's name")
        members[column.lower()] = _member_bytes(column.lower(), as_numpy(value))
    if not members:
        raise ValueError("it has no value to store")
    return key, members


def _member_bytes(column: str, value: Any) -> bytes:
    ending, file = column.rpartition(".")[2], io.BytesIO()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if ending == "npy":
        np.save(file, value, allow_pickle=False)
        return file.getvalue()
    if ending in ("jpg", "jpeg", "png", "webp") and hasattr(value, "save"):  # Pillow's image.
        value.save(file, ending.replace("jpg", "jpeg"))
        return file.getvalue()
    if ending != "json" and isinstance(value, str | numbers.Real):
        return str(value).encode()
    if ending != "json" and getattr(value, "ndim", 0) > 0:
        raise TypeError(
            f"its column {column!r} is an array. Name it {column + '.npy'!r}, or encode it to bytes"
        )
    return _to_json(value).encode()


_NAME_BYTES, _SIZE, _CHECKSUM = 100, slice(124, 135), slice(148, 154)
_BLANK_HEADER = tarfile.TarInfo().tobuf()
_BLANK_SUM = int(_BLANK_HEADER[_CHECKSUM], 8) - sum(_BLANK_HEADER[_SIZE])


def _tar_header(name: str, size: int) -> bytes | bytearray:
    """Return what ``tarfile`` would. The usual header is a blank one, filled in, which is quick."""
    if not name.isascii() or len(name) > _NAME_BYTES or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf()
    header, text, digits = bytearray(_BLANK_HEADER), name.encode(), b"%011o" % size
    header[: len(text)], header[_SIZE] = text, digits
    header[_CHECKSUM] = b"%06o" % (_BLANK_SUM + sum(text) + sum(digits))
    return header


class _TarWriter(PartWriter):
    def __init__(self, stem: str, draft: IO[bytes]) -> None:
        self._draft, self._rows = draft, 0
        self._key_start = stem.removeprefix("part-").partition("-v")[0]
        self._last_key: str | None = None

    def add(self, chunk: Chunk, types: Mapping[str, str]) -> None:
        pieces = []
        for at, (key, members) in enumerate(chunk.data):
            key = key or f"{self._key_start}-{self._rows + at:06}"
            if key == self._last_key:
                raise BadRow(at, f"the row before it has the same {KEY}, so the two would be one")
            self._last_key = key
            for column, content in members.items():
                header = _tar_header(f"{key}.{column}", len(content))
                pieces += [header, content, bytes(-len(content) % BLOCK)]
        self._draft.writelines(pieces)
        self._rows += chunk.rows

    def close(self) -> Mapping[str, IO[bytes]]:
        self._draft.write(2 * END)
        return {".tar": self._draft}


# Megatron's pair of files.


class Tokens(Format):
    """A sample is one document: its ``input_ids``, its only column, or the integers that it is."""

    suffixes = (".idx", ".bin")

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype("int32" if dtype is None else dtype).newbyteorder("<")
        codes = {np.dtype(name): code for code, name in megatron.DTYPES.items()}
        if self.dtype not in codes:
            names = ", ".join(one.name for one in codes)
            raise ValueError(f"dtype must be one that Megatron has ({names}), not {self.dtype}.")
        self.code, self.name = codes[self.dtype], f"tokens of {self.dtype.name}"

    def encode(self, samples: Sequence[Any]) -> Chunk:
        documents = for_each_row(_tokens_of, samples)
        lengths = np.fromiter(map(len, documents), np.int32)
        if all(np.can_cast(dtype, self.dtype) for dtype in {one.dtype for one in documents}):
            return Chunk(len(documents), (np.concatenate(documents, dtype=self.dtype), lengths))
        wide = np.concatenate(documents, dtype=np.int64, casting="unsafe")
        tokens = wide.astype(self.dtype)
        changed = tokens != wide
        if changed.any():
            at = int(changed.argmax())
            row = int(np.count_nonzero(lengths.cumsum(dtype=np.int64) <= at))
            raise BadRow(
                row, f"its token {wide[at]} does not fit {self.dtype.name}. Pass a wider dtype"
            )
        return Chunk(len(documents), (tokens, lengths))

    def writer(self, stem: str, new_draft: NewDraft) -> PartWriter:
        return _TokensWriter(self, new_draft)


def _tokens_of(sample: Any) -> Array:
    usual = sample.get("input_ids") if type(sample) is dict else None
    if type(usual) is np.ndarray and usual.ndim == 1 and usual.dtype.kind == "i":
        return usual
    if isinstance(sample, Mapping):
        if "input_ids" not in sample and len(sample) != 1:
            raise ValueError(f"it has no column 'input_ids', but {list(sample)}")
        sample = sample["input_ids"] if "input_ids" in sample else next(iter(sample.values()))
    tokens = np.asarray(as_numpy(sample))
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        kind = f"{tokens.dtype}{list(tokens.shape)}"
        raise TypeError(f"its tokens must be a flat list of integers, not {kind}")
    if tokens.dtype == np.uint64 and tokens.size and int(tokens.max()) >> 63:
        raise ValueError(f"its token {tokens.max()} does not fit any dtype that Megatron has")
    return tokens


class _TokensWriter(PartWriter):
    def __init__(self, format: Tokens, new_draft: NewDraft) -> None:
        self._format, self._index, self._tokens = format, new_draft(), new_draft()
        self._lengths: list[Array] = []

    def add(self, chunk: Chunk, types: Mapping[str, str]) -> None:
        tokens, lengths = chunk.data
        self._tokens.write(tokens.data)
        self._lengths.append(lengths.copy())  # A view would keep the worker's whole result.

    def close(self) -> Mapping[str, IO[bytes]]:
        lengths = np.concatenate(self._lengths)
        count, offsets = len(lengths), edges_of(lengths)[:-1] * self._format.dtype.itemsize
        header = megatron.HEADER.pack(megatron.MAGIC, 1, self._format.code, count, count + 1)
        tables = lengths.astype("<i4"), offsets.astype("<i8"), np.arange(count + 1, dtype="<i8")
        self._index.writelines([header, *(table.tobytes() for table in tables)])
        return {".idx": self._index, ".bin": self._tokens}
