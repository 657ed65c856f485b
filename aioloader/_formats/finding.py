"""Finding the data files behind the paths, patterns and folders that a user names.

A folder is a guess at what the user means, and a wrong guess would train on the test set, read
rows twice or lose them. So a folder that is not plainly one dataset is refused. Each refusal gives
a pattern, and a pattern is taken at its word.
"""

import functools
import glob
import posixpath
import re
import string
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyio import to_thread

from aioloader._base.errors import DataError, StorageFailure, printable
from aioloader._base.work import yielding
from aioloader._formats import MANIFEST_SUFFIX, SIDECAR_SUFFIX
from aioloader._formats.decoding import as_text, plain_head
from aioloader._formats.registry import FORMATS, recognisable_formats
from aioloader._formats.written import check_written
from aioloader._storage.patterns import expand_braces, glob_matches, is_data_file
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

MACOS_LITTER = "__MACOSX"
"""The folder that an archive from macOS leaves when it is unpacked."""

_COMPRESSION_SUFFIXES = "gz|bz2|xz|zstd?"
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$|Thumbs\.db|desktop\.ini"
)
"""What Spark, Hadoop, Databricks and Windows leave among a folder's data files."""
_COMPANION = re.compile(
    r"(readme|licen[cs]e)\b.*"
    r"|.*\.(md|db|idx(\.\w+)?|crc|md5|sha\d+|lock|py|pyc|sh|ipynb|ya?ml|toml|pkl)",
    re.IGNORECASE,
)
"""Files that are expected beside the data, and are never any of it."""
_MEDIA = re.compile(r".*\.(jpe?g|png|webp|gif|tiff?|wav|flac|mp[34]|ogg|opus|pdf)", re.IGNORECASE)
"""Files that a table's rows may point to, perhaps by the million."""
_DESCRIPTION = re.compile(
    r"(.*[_.-])?(infos?|meta|metadata|stats|state|config|index|schema|manifest|sizes|summary|dict"
    r"|labels|classes|vocab|tokenizer|args|params|provenance)\.\w+(\.gz)?",
    re.IGNORECASE,
)
"""Names such as ``dataset_info.json`` and ``labels.csv``, of files that describe the data."""
_OTHER_DATA_SUFFIXES = "npz"
"""Files with these suffixes hold rows too, though no reader takes them."""
_COMPRESSED = re.compile(rf"\.(?:{_COMPRESSION_SUFFIXES})$", re.IGNORECASE)
_BRACKETED_TEXT = re.compile(r"\s*\[(?!\s*\{)")
"""A log's time or a setting's section starts as JSON may, but as no list of rows does."""
_PROBED_FILES = 4
"""How many files with one unknown suffix are looked into. The largest are the likeliest data."""
_PROBE_BYTES = 64 << 10


async def find_data_files(
    storage: Storage,
    files: Files | Sequence[File],
    format: str = "",
    *,
    checks_folders: bool = True,
    lazily: bool = False,
) -> list[File]:
    """Return the files that hold samples, in order, without indexes and marker files.

    A folder stands for the files below it that have the format's suffixes, if one is given.
    Under ``checks_folders``, one whose files are not plainly one dataset raises ``ValueError``.
    For ``lazily``, see ``Storage.find``.
    """
    rule = DataFolders("", checks_folders)
    if format:
        known = FORMATS[format]
        rule = DataFolders(known.suffixes, checks_folders, known.recognises, known.narrows)
    found = await storage.find(files, in_folder=rule, lazily=lazily)
    data = await to_thread.run_sync(
        lambda: [file for file in yielding(found) if not is_auxiliary(file.name)]
    )
    if data:
        return data
    name = printable(found[0].name)
    if name.endswith(SIDECAR_SUFFIX):
        raise ValueError(f"{name} is an index. Name the shard that it lies beside.")
    if name.endswith(MANIFEST_SUFFIX):
        raise ValueError(
            f"{name} is a manifest. Give its own path or URL, with no other file, to the reader "
            "of the format that it lists."
        )
    raise ValueError(f"{name} is a marker that holds no data. Name the data files.")


def has_suffix(name: str, suffixes: str) -> bool:
    """Return whether a file's name ends with one of these suffixes, compressed or not."""
    pattern = rf"\.(?:{suffixes})(?:\.(?:{_COMPRESSION_SUFFIXES}))?$"
    return bool(re.search(pattern, name, re.IGNORECASE))


def is_auxiliary(path: str) -> bool:
    """Return whether a file is one of our indexes or a marker, which a pattern may also match."""
    name = path.rpartition("/")[2]
    return name.endswith((SIDECAR_SUFFIX, MANIFEST_SUFFIX)) or bool(_MARKER.fullmatch(name))


@dataclass(frozen=True)
class DataFolders:
    """The ``FolderRule`` of one reader: the files with its suffixes, compressed or not.

    If none has them, as in a table that Hive wrote, it is all that may hold data.
    """

    suffixes: str
    checks: bool
    recognises: Callable[[bytes], bool] | None = None
    """It is ``None`` for files that their content does not identify, such as raw tokens."""
    narrows: Callable[[str, Mapping[str, File]], Mapping[str, File]] | None = None

    def considers(self, path: str) -> bool:
        if not is_data_file(path):
            return False
        if not self.suffixes:
            return not _is_companion(path)
        return has_suffix(path, self.suffixes) or not (
            _is_companion(path) or _MEDIA.fullmatch(path)
        )

    def choose(self, folder: str, files: Mapping[str, File]) -> list[File]:
        if self.narrows is not None:
            files = self.narrows(folder, files)
        chosen = [path for path in files if self.suffixes and has_suffix(path, self.suffixes)]
        left_out = self._data_left_out(chosen, files) if chosen and self.checks else []
        if not chosen:
            descriptions = filter(_is_named_like_a_description, files)
            skipped = {path for path in descriptions if _is_one_document(path, files[path])}
            chosen = [path for path in files if path not in skipped]
        check_written(folder, chosen, files)
        if self.checks and chosen:
            listing = _Listing(folder, list(files))
            _check_splits(listing, chosen)
            _check_copies(listing, chosen)
            self._check_nothing_left_out(listing, chosen, left_out)
        return [files[path] for path in chosen]

    def _data_left_out(self, chosen: Sequence[str], files: Mapping[str, File]) -> list[str]:
        """Return the files without the reader's suffix that hold data, by name or by content."""
        shards, stems = set(chosen), set(map(_stem, chosen))
        suffix_inside = re.compile(rf"\.(?:{self.suffixes})\.(?!json$|txt$|log$)", re.IGNORECASE)
        left_out: list[str] = []
        unknown: dict[str, list[str]] = defaultdict(list)
        for path, file in files.items():
            if path in shards or not file.size:
                continue
            name = posixpath.basename(path)
            # Only its content tells whether part.tar.sig beside part.tar is more than a checksum.
            is_attached = posixpath.splitext(path)[0] in shards
            if _is_named_like_data(name):
                # A table of each shard's captions, say, goes with the shards.
                if _stem(path) not in stems and not _is_named_like_a_description(path):
                    left_out.append(path)
            elif not is_attached and suffix_inside.search(name):
                left_out.append(path)  # As in part.jsonl.lz4, or part.tar.1.
            else:
                unknown[_ending_pattern(path)].append(path)
        for paths in unknown.values():
            paths.sort(key=lambda path: (_is_named_like_a_description(path), -files[path].size))
            probed = paths[:_PROBED_FILES]
            left_out += [path for path in probed if self._holds_data(path, files[path])]
        return sorted(left_out)

    def _holds_data(self, path: str, file: File) -> bool:
        try:
            head = plain_head(file, _PROBE_BYTES)
        except (DataError, ImportError) as error:
            if isinstance(error, StorageFailure):
                raise
            return True  # It is compressed, and nothing shows that it is not a shard.
        if self.recognises is None:
            return b"\0" in head and not _is_named_like_a_description(path)
        if _BRACKETED_TEXT.match(as_text(head)) or not self.recognises(head):
            return False
        return not _is_one_document(path, file)

    def _check_nothing_left_out(
        self, listing: "_Listing", chosen: Sequence[str], left_out: Sequence[str]
    ) -> None:
        if not left_out:
            return
        way_out = f"Name the files with a pattern: {listing.pattern(chosen)} leaves them out"
        alike = [path for path in left_out if not _is_named_like_data(path)]
        if alike:
            way_out += f", and {listing.pattern([*chosen, *alike])} reads them too"
        raise listing.refusal(
            f"data that its suffix would leave out, such as {left_out[0]!r} beside {chosen[0]!r}. "
            f"{way_out}."
        )


@dataclass(frozen=True)
class _Listing:
    """A folder and the paths below it, from which a refusal is worded."""

    folder: str
    paths: Sequence[str]

    def refusal(self, what: str) -> ValueError:
        return ValueError(printable(f"The folder {self.folder} holds {what}"))

    def pattern(self, wanted: Collection[str], starts: Sequence[str] = ()) -> str:
        """Return a quoted pattern for these paths, which begins as one of ``starts`` if it can."""
        endings = sorted(set(map(_ending_pattern, wanted)))
        ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
        if "" in endings:
            ending = ""
        anywhere = "**/*" if any("/" in path for path in wanted) else "*"
        patterns = [start + ending for start in (*starts, anywhere)]
        best = min(patterns, key=lambda pattern: len(self._matches(pattern) ^ set(wanted)))
        return repr(posixpath.join(self.folder, best))

    def _matches(self, pattern: str) -> set[str]:
        globs = expand_braces(pattern)
        return {path for path in self.paths if any(glob_matches(one, path) for one in globs)}


def _check_splits(listing: _Listing, chosen: Sequence[str]) -> None:
    # A word that they all start with, as in train_test_split/, tells none of them apart.
    named = list(filter(split_in, chosen))
    shared = posixpath.commonprefix(named).rstrip(string.ascii_letters)
    splits: dict[str, dict[str, Split]] = defaultdict(dict)
    for path in named:
        split = split_in(path.removeprefix(shared))
        if split is not None:
            splits[split.kind][path] = split
    if len(splits) < 2:
        return
    own, other, *_ = (splits[kind] for kind in ("train", "validation", "test") if kind in splits)
    example, split = next(iter(own.items()))
    rest = "*/**/*" if "/" in split.after else "*"
    starts = [glob.escape(shared + split.before) + split.word + rest, f"**/*{split.word}{rest}"]
    raise listing.refusal(
        f"several splits, such as {example!r} and {next(iter(other))!r}, which would be read as "
        f"one dataset. Name one split with a pattern, such as {listing.pattern(own, starts)}."
    )


def _check_copies(listing: _Listing, chosen: Sequence[str]) -> None:
    first_of: dict[str, str] = {}
    for path in chosen:
        first = first_of.setdefault(re.sub(r"\.tgz$", ".tar", _COMPRESSED.sub("", path)), path)
        if first != path:
            endings = _ending(first), _ending(path)
            both = [[one for one in chosen if _ending(one) == ending] for ending in endings]
            raise listing.refusal(
                f"both {first!r} and {path!r}, whose rows would be read twice. Remove the copies, "
                f"or name one kind with a pattern, such as {listing.pattern(max(both, key=len))}."
            )


def _is_companion(path: str) -> bool:
    return is_auxiliary(path) or bool(_COMPANION.fullmatch(posixpath.basename(path)))


def _is_named_like_data(path: str) -> bool:
    return has_suffix(path, _data_suffixes())


@functools.cache
def _data_suffixes() -> str:
    return "|".join([*(format.suffixes for format in recognisable_formats()), _OTHER_DATA_SUFFIXES])


def _is_named_like_a_description(path: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(posixpath.basename(path)))


def _is_one_document(path: str, file: File) -> bool:
    """Return whether this is a ``.json`` file about the data. On one line, only its name tells."""
    if not path.lower().endswith(".json"):
        return False
    lines = re.split(r"\r\n?|\n", as_text(plain_head(file, _PROBE_BYTES)).strip())
    if lines[0].strip() == "{":
        return True
    is_rows = len(lines) > 1 and lines[0].startswith("{") and lines[0].rstrip().endswith("}")
    return not is_rows and _is_named_like_a_description(path)


def _ending(path: str) -> str:
    """Return a file's last suffix with that of its compression, such as ``.json.gz``."""
    plain = _COMPRESSED.sub("", path)
    return posixpath.splitext(plain)[1] + path[len(plain) :]


def _ending_pattern(path: str) -> str:
    """Return ``_ending`` with a wildcard for a shard's number, as in ``.mindrecord*``."""
    ending = _ending(path)
    return ending if _COMPRESSED.search(ending) else re.sub(r"\d+$", "*", ending)


def _stem(path: str) -> str:
    return path.removesuffix(_ending(path))


# Telling from a name that a file or a folder belongs to a split, such as train or test.

_SPLIT = re.compile(
    r"(?:(?<![a-z])|(?-i:(?=Train|Test|Valid)))"  # A word starts, in camel case too.
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<validation>val(?:id(?:ation)?)?|dev|eval(?:uation)?))(?=(?:set|data)?(?![a-z]))",
    re.IGNORECASE,
)


class Split(NamedTuple):
    """The word that names a split, and the text around it."""

    kind: str
    """``"train"``, ``"validation"`` or ``"test"``."""
    before: str
    word: str
    after: str


def split_in(name: str) -> Split | None:
    """Return the first word in a name or a path that names a split."""
    match = _SPLIT.search(name)
    if match is None:
        return None
    assert match.lastgroup is not None
    return Split(match.lastgroup, name[: match.start()], match[0], name[match.end() :])


def are_sibling_splits(one: str, other: str) -> bool:
    """Return whether two names differ only in their split, as ``train2017`` and ``val2017`` do.

    ``bullet_train`` and ``test_tube`` do not.
    """
    first, second = split_in(one), split_in(other)
    if first is None or second is None or one == other:
        return False
    return (first.before, first.after) == (second.before, second.after)
