"""The files behind a ``MindDataset`` or a ``FileReader``, and the key that opens them."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader._base.waiting import run_blocking
from aioloader._data.files import FileNode
from aioloader._formats.mindrecord import MindRecordNode
from aioloader._formats.mindrecord.encryption import check_key, is_encrypted
from aioloader._storage.storage import Storage
from aioloader.mindspore import _checks, _forwarding
from aioloader.mindspore._errors import MissingFile, UnreadableData


def set_enc_key(enc_key: str | None) -> None:
    """Set the AES-GCM key for the datasets, readers and writers made from now on, or clear it."""
    if enc_key is not None and not isinstance(enc_key, str):
        raise ValueError(f"enc_key must be str or None, not {type(enc_key).__name__}.")
    if enc_key is not None:
        check_key(enc_key.encode())
    _forwarding.record_setting(set_enc_key, enc_key)


def set_enc_mode(enc_mode: str = "AES-GCM") -> None:
    """Accept ``"AES-GCM"``, which is the only cipher, and refuse any other."""
    _check_cipher("enc_mode", enc_mode)


def set_dec_mode(dec_mode: str | None = "AES-GCM") -> None:
    """Accept ``"AES-GCM"``, which is the only cipher, or ``None``, and refuse any other."""
    if dec_mode is not None:
        _check_cipher("dec_mode", dec_mode)


def _check_cipher(name: str, mode: object) -> None:
    if callable(mode):
        raise NotImplementedError(
            f'{name} must be "AES-GCM": custom ciphers are not supported. Decrypt the files '
            "first, or use mindspore.mindrecord."
        )
    if mode != "AES-GCM":
        raise ValueError(f'{name} must be "AES-GCM", not {mode!r}.')


def current_key() -> bytes | None:
    """Return the key of ``set_enc_key``. Until that is called, MindSpore's own key counts."""
    theirs: str | None = getattr(sys.modules.get(_forwarding.RECORD_CONFIG), "ENC_KEY", None)
    key = _forwarding.last_setting(set_enc_key, theirs)
    return None if key is None else key.encode()


def check_file(path: Any, key: bytes | None) -> str:
    """Make the checks that MindSpore makes before it reads a header. Return the absolute path."""
    if not os.path.isfile(_checks.file_name(path)) or not os.access(path, os.R_OK):
        problem = "is a folder" if os.path.isdir(path) else "does not exist or cannot be read"
        raise MissingFile(f"{path} {problem}. Name a MindRecord file.")
    with open(path, "rb") as file:
        first = file.read(8)
    if len(first) < 8:
        raise UnreadableData(f"{path} is too short to be a MindRecord file.")
    if not os.path.isfile(f"{path}.db"):
        raise UnreadableData(
            f"The index {path}.db is missing. Rebuild it with `aioloader index`, or use "
            "aioloader.read_mindrecord, which needs none."
        )
    if is_encrypted(first) and key is None:
        raise UnreadableData(
            f"{path} is encrypted, and no key is set. Call set_enc_key(key) first."
        )
    if key is not None and not is_encrypted(first):
        raise UnreadableData(
            f"{path} is not encrypted, but a key is set. Call set_enc_key(None) first."
        )
    return os.path.join(os.getcwd(), path)


@dataclass(frozen=True, eq=False)
class OpenedFiles:
    """The files of a dataset as they were when they were opened."""

    source: MindRecordNode
    versions: list[tuple[int, ...]]
    """The size, inode and times of each file, which any change to it alters."""

    @property
    def row_bytes(self) -> int:
        """An upper bound on the mean size of a row."""
        return sum(size for size, *_ in self.versions) // max(1, len(self.source)) + 1

    def labels(self, column: str) -> list[str]:
        if column not in self.source.index_fields:
            raise RuntimeError(
                f"class_column {column!r} is not one of the index fields, "
                f"{list(self.source.index_fields)}."
            )
        return [str(sample[column]) for sample in in_order(self.source.select([column]), 65536)]


def in_order(source: FileNode, step: int) -> Iterator[dict[str, Any]]:
    """Yield every row, reading ``step`` at a time."""
    rows = len(source)
    for start in range(0, rows, step):
        with _checks.as_runtime_error():
            samples = source.read_rows(np.arange(start, min(start + step, rows)))
        yield from samples


class Files:
    """Opens a dataset's files on first use, and again whenever they have changed."""

    def __init__(self, files: str | list[str], columns: Sequence[str] | None) -> None:
        self.key = current_key()
        _checks.typed("dataset_files", files, str, list)
        self.paths: str | list[str]
        if isinstance(files, str):
            self.paths = check_file(files, self.key)
        else:
            self.paths = [check_file(path, self.key) for path in files]
        self._columns = list(columns) if columns else None
        self._opened: OpenedFiles | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def open(self) -> OpenedFiles:
        """Return the files as they are now, blocking."""
        with self._lock, _checks.as_runtime_error():
            if self._opened is None or self._opened.versions != _versions_of(
                self._opened.source.names
            ):
                self._opened = self._read()
            return self._opened

    def _read(self) -> OpenedFiles:
        if self._columns and len(set(self._columns)) < len(self._columns):
            raise RuntimeError(f"columns_list names a column twice: {self._columns}.")
        named = [self.paths] if isinstance(self.paths, str) else self.paths
        before = _versions_of(named)
        source = MindRecordNode(self.paths, self._columns, Storage(), key=self.key)
        run_blocking(source.open)
        opened = OpenedFiles(source, _versions_of(source.names))
        # Otherwise rows of the old files could be cached under the versions of the new ones.
        if not opened.versions or _versions_of(named) != before:
            raise UnreadableData(f"{source.names[0]} changed while it was being opened.")
        return opened


def _versions_of(paths: Sequence[str]) -> list[tuple[int, ...]]:
    try:
        found = [os.stat(path) for path in paths]
    except FileNotFoundError:
        return []
    return [(s.st_size, s.st_dev, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for s in found]
