"""The nodes at the bottom of a tree that read files. Each format in ``_formats`` is a subclass."""

import copy
import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.column_rules import Rules
from aioloader._base.errors import printable
from aioloader._base.layout import SMALL_BYTES, Layout, window_for
from aioloader._base.waiting import Once
from aioloader._data.display import call_text
from aioloader._data.keys import Keys, SampleContext, as_indices, in_bulk
from aioloader._data.node import Identity, Node, Traits
from aioloader._storage.protocol import File, Files
from aioloader._storage.scheduler import current_scheduler
from aioloader._storage.storage import Storage

_MOST_DECODED_BYTES = 8 * SMALL_BYTES
"""Files that expand to more than this do not count as small, however well they compress."""


class ReaderCall(NamedTuple):
    """The call of a reader, such as ``read_parquet``, that made a dataset."""

    name: str
    files: Any
    arguments: Mapping[str, Any]
    """The other arguments that decide what a sample holds. None of them is a secret."""


class Listing(NamedTuple):
    """The names and sizes of a dataset's files in read order, by which a state knows its data."""

    names: Sequence[str]
    sizes: Sequence[int]
    remote: bool
    """Whether any of the files is remote."""

    @classmethod
    def of(cls, files: Sequence[File]) -> Self:
        names = [file.name for file in files]
        sizes = [file.size for file in files]
        return cls(names, sizes, any(file.remote for file in files))


class DependsOn(enum.Enum):
    """What decides a format's samples besides the reader's arguments, and so names cached ones."""

    WHOLE_SET = enum.auto()
    """Anything about any of the files. It is always safe, but one new file renames every entry."""
    OWN_FILE = enum.auto()
    """Only what the sample's own file holds."""
    OWN_FILE_AND_TYPES = enum.auto()
    """That, and the types of the columns, on which all the files agree."""
    OWN_FILE_AND_PATH = enum.auto()
    """The file that is the whole sample, and its full path."""


class FileNode(Node):
    """The numbered samples in some files of one format.

    A format defines ``open_files`` and ``read_rows``. If its files can be remote it also defines
    ``hold``, and if it can build a batch without making each sample it defines ``gather``.

    The constructor does no I/O and imports no heavy library, since it runs on the caller's event
    loop. An open node holds no descriptor, thread or loop. Several threads may read it at once, and
    it is pickled to the workers, where its large NumPy arrays are shared instead of copied.
    """

    traits = Traits(is_stored=True, gathers=True, needs_workers=True, reads_in_bulk=True)
    call: ReaderCall | None = None
    """How the user asked for this node. One that a command or ``select`` made has no call."""
    depends_on = DependsOn.WHOLE_SET
    """A format that narrows this keeps its cached samples when other files come, go or change."""

    # `open_files` sets the first two of these, and those of the others that its format has.
    files: Sequence[File]
    """The files in read order. Their versions identify the data."""
    column_types: Mapping[str, str]
    """Each column's type in words, such as ``float32[64]``, whether the column is read or not."""
    column_dtypes: Mapping[str, np.dtype[Any]]
    """The dtype that ``gather`` gives each numeric column."""
    column_rules: Rules
    """How to collate the columns that have nulls."""
    encryption_key: bytes | None = None
    """The key, if any of the files is encrypted. Their samples are never stored in plain text."""

    first_rows: Indices
    """The row at which each file starts, and the total last. It is set once the node is open."""

    def __init__(
        self, pattern: Files | Sequence[File], columns: Sequence[str] | None, storage: Storage
    ) -> None:
        """``pattern`` is what the user named, or else files that have already been found."""
        self.pattern = pattern
        self.columns = columns
        self.storage = storage
        self.column_dtypes = {}
        self.column_rules = {}
        self._opened = Once()
        self._stored_layout: Layout | None = None
        self._layout: Layout | None = None
        self._length = 0

    # What a format defines.

    async def open_files(self) -> Layout:
        """Find the files and index them, without blocking the loop, and return their layout.

        Saved states depend on the layout's ``block_rows`` and ``window``. Both must follow from
        the files' content alone, and must never change once a format is released.
        """
        raise NotImplementedError

    def read_rows(self, indices: Indices) -> list[Any]:
        """Return these samples. It blocks, and downloads what no ``hold`` has made local.

        The indices are in range, but they come in any order and may repeat.
        """
        raise NotImplementedError

    # What a format builds on.

    def indices(self, keys: Keys) -> Indices:
        """Return keys as the numbers of rows, or raise ``IndexError``."""
        return as_indices(keys, len(self))

    def file_and_row(self, key: Any) -> tuple[int, int]:
        """Return the number of the file that holds a sample, and the sample's row in that file."""
        (index,) = self.indices([key]).tolist()
        number = int(self.first_rows[1:].searchsorted(index, side="right"))
        return number, index - int(self.first_rows[number])

    def block_layout(
        self, file_rows: Indices, block_rows: Indices, total_bytes: int, *, decodes: bool = False
    ) -> Layout:
        """Return the usual layout of ``self.files``, for ``open_files`` to return.

        Args:
            file_rows: The rows in each file.
            block_rows: The rows in each block, which is a run of rows that are cheap to read
                together. No block spans two files.
            total_bytes: The size of all the blocks.
            decodes: Whether even a local block is decoded into the cache before a row is read.
        """
        return Layout(
            file_rows,
            block_rows,
            window_for(total_bytes, len(block_rows)),
            costly=decodes or any(file.remote for file in self.files),
            block_bytes=mean_bytes(total_bytes, len(block_rows)),
            cache_bytes=self.storage.cache_bytes,
        )

    # The protocol of every node.

    def describe(self) -> str:
        return f"<{type(self).__name__}>" if self.call is None else call_text(*self.call)

    def identity(self) -> Identity:
        return Identity(files=self)

    async def open(self) -> None:
        await self._opened.run(self._open_once)

    async def _open_once(self) -> None:
        with current_scheduler():  # Connections then stay open from one request to the next.
            self._stored_layout = await self.open_files()
        self.first_rows = edges_of(self._stored_layout.file_rows)
        self._length = int(self.first_rows[-1])

    @property
    def is_open(self) -> bool:
        return self._opened.done

    def __len__(self) -> int:
        self.open_blocking()
        return self._length

    def layout(self) -> Layout:
        # This is put off until it is asked for, because a listing may have a million files.
        if self._layout is None:
            stored = self._stored_layout
            assert stored is not None, "The node is not open."
            size = _local_bytes(stored, self.listing())
            self._layout = replace(stored, local_bytes=size, cheap_rows=not stored.costly)
        return self._layout

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        if len(keys) == 1 and type(keys[0]) is int and 0 <= keys[0] < self._length:
            # This is dataset[i], for which checking an array would cost a fifth of the time.
            samples = self.read_rows(np.array(keys, np.int64))
        else:
            with in_bulk(keys):
                samples = self.read_rows(self.indices(keys))
        yield from samples

    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        known = self.column_dtypes
        if self.columns is None:
            return known
        return {name: known[name] for name in self.columns if name in known}

    def select(self, columns: Sequence[str]) -> Self:
        """Return a copy of this open node that reads only these columns."""
        twin = copy.copy(self)
        twin.columns = tuple(columns)
        twin.call = None
        return twin

    def locate(self, key: Any) -> str:
        number, row = self.file_and_row(key)
        return f"row {row} of {self.files[number].name}"

    def origins(self, key: Any, trace: Any) -> list[dict[str, Any]]:
        number, row = self.file_and_row(key)
        return [{"source": None, "file": self.files[number].name, "row": row}]

    # What the loader, the cache and the commands ask of open files.

    @property
    def schema(self) -> Mapping[str, str]:
        """The type in words of each column that is read."""
        if self.columns is None:
            return self.column_types
        # A format with no schema of its own knows only the first sample's columns.
        return {name: self.column_types.get(name, "unknown") for name in self.columns}

    @property
    def names(self) -> Sequence[str]:
        """The files' paths or URLs in read order, with no secret in them."""
        return [file.name for file in self.files]

    def listing(self) -> Listing:
        return Listing.of(self.files)

    def listed_shards(self) -> list[tuple[str, int, str]] | None:
        """Return each file's name, size and fingerprint, if only a manifest vouches for them."""
        return None

    def late_versions(self, indices: Indices) -> list[str] | None:
        """Return the versions of these rows' files that a manifest leaves out of ``files``.

        It blocks. Without a manifest the answer is ``None``.
        """
        return None

    def held_block_bytes(self) -> int:
        """Return what a block takes in the cache, on average."""
        return self.layout().block_bytes

    def make_room_for_window(self, blocks: int) -> None:
        """Refuse a cache that cannot hold a shuffle window, or have a temporary one grow."""
        layout = self.layout()
        if layout.costly:
            # A window that is wider than the format's own is let through, as it is only slower.
            needed = min(blocks, layout.window, layout.blocks) * self.held_block_bytes()
            self.storage.check_window(needed, self.listing().names[0])

    def make_room_for_all(self) -> None:
        """Have a temporary cache hold all the decoded blocks at once."""
        layout = self.layout()
        if layout.costly and layout.cache_bytes is None:
            self.storage.check_room(layout.decoded_bytes, "the decoded files")


class LabelledNode(FileNode):
    """Files whose labels are positions in their own list of ``classes``."""

    name: str
    """The folder's path or URL, with no secret in it."""
    classes: Sequence[str]


def file_nodes(tree: Node) -> list[FileNode]:
    """Return the nodes of a tree that read files, in order."""
    return [node for node in tree.walk() if isinstance(node, FileNode)]


def labelled_nodes(tree: Node) -> list[LabelledNode]:
    """Return the nodes of a tree whose labels stand for classes, in order."""
    return [node for node in tree.walk() if isinstance(node, LabelledNode)]


def encryption_keys(tree: Node) -> set[bytes]:
    """Return the keys of all the encrypted sets that an open tree reads."""
    return {node.encryption_key for node in file_nodes(tree) if node.encryption_key is not None}


def check_columns(wanted: Sequence[str], present: Collection[str], where: str) -> None:
    """Raise ``ValueError`` for the first wanted column that is not present."""
    for column in wanted:
        if column not in present:
            raise ValueError(
                f"{printable(where)} has no column {column!r}. It has {list(present)}."
            )


def mean_bytes(total: int, blocks: int) -> int:
    """Return the mean size of some blocks, rounded up."""
    return -(-total // max(blocks, 1))


def _local_bytes(layout: Layout, listing: Listing) -> int | None:
    """Return the size that the files count as, for ``Layout.local_bytes``."""
    if not layout.costly:
        return sum(listing.sizes)
    if listing.remote:
        return None
    decoded = layout.decoded_bytes
    # A few columns of large files are small data too.
    size = min(sum(listing.sizes), decoded)
    if size <= SMALL_BYTES and decoded <= _MOST_DECODED_BYTES:
        return size
    # A subset of large data is small if its blocks are, and if the cache has room for them.
    has_room = layout.cache_bytes is None or layout.cache_bytes >= 2 * SMALL_BYTES
    return decoded if has_room else None
