"""What ``pack`` makes of a block's samples: which columns have tokens, how many, and their ranges.

A packed row has only per-token columns, without the tokens that a mask hides. A document's text
and metadata may go, but its class label or its image may not go unasked. These rules hold for a
cache's stored blocks and for a stream's, which are never stored.
"""

import functools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from aioloader._base.arrays import Array, Indices, edges_of
from aioloader._base.native import gather_ranges
from aioloader._blocks import Measured
from aioloader._blocks.entry import (
    BARE,
    Column,
    SampleBlock,
    as_numbers,
    encoded,
    have_the_same_names,
)
from aioloader._blocks.rows import StoredRows, stored_rows

Blame: TypeAlias = Callable[[Exception, int], Exception]
"""Adds to an error the name of the sample in this row of a block, and returns the error."""

_ALWAYS_TOKENS = (BARE, "labels")
_ADDED_BY_PACK = ("position_ids", "segment_ids")
_MASK = "attention_mask"

CLEAR_MARGIN = 4
"""A piece with less evidence than this, either way, is judged by its whole document."""
_WEIGHT_AGAINST = 3
"""Tags equal small tokens by chance, while a copy differs only where its tokens were corrupted."""

_NAMES = re.compile(
    r"(?:.*_)?(?:"
    r"(?P<label>labels?|class|classes|cls)(?:_ids?|_idx|_index)?"
    r"|(?P<target>targets?|y|category|sentiment|rewards?)(?:_ids?)?"
    r"|(?P<media>images?|imgs?|pixel_values|audios?|videos?)(?:_paths?)?"
    r"|(?P<text>text|txt|json)"
    r")",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"(?<![a-z])(?:i|n|no|(?:"
    r"(?:uu|u|doc)?id|idx|index|key|num|number|count|len|length|size|byte|char|word|token"
    r"|doc|document|sample|example|row|line|page|part|chunk|shard|file|turn|offset|start|end|pos"
    r"|position|source|src|domain|dataset|split|lang|language|score|weight|version|hash|seed|epoch"
    r"|rank|worker|pid|date|time|year|month|day|width|height"
    r")s?)(?![a-z])"
)
"""Words in the name of an integer that describes a document, as in ``token_count``."""
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Columns:
    """Says which columns of a sample have a value for each token."""

    names: tuple[str, ...] | None
    """Those that the user named. With ``None``, it is every array or list of numbers."""

    def __call__(self, name: str) -> bool:
        if self.names is not None:
            return name in self.names
        # With a mask, transformers would let the documents of a row attend to each other.
        return name != _MASK and name not in _ADDED_BY_PACK

    def are_read(self, name: str) -> bool:
        """Tell whether packing reads a column, as it does the mask that says what is padding."""
        return name == _MASK or self(name)


class Pieces(NamedTuple):
    """Ranges of tokens: each sample's key and whole length, and the range's start and stop."""

    keys: Indices
    lengths: Indices
    starts: Indices
    stops: Indices

    def pick(self, places: Indices, keys: Indices | None = None) -> Self:
        """Return the pieces at these places, under the ``keys`` that a part knows them by."""
        picked = type(self)(*(column[places] for column in self))
        return picked if keys is None else picked._replace(keys=keys)


class Cut(NamedTuple):
    """One column's tokens for some of the pieces, joined."""

    column: str
    places: Indices
    tokens: Array
    dtype: np.dtype[Any]


class Tokens(NamedTuple):
    """The tokens of some samples, in narrow types and without those that a mask hides."""

    columns: list[tuple[str, Indices, Array]]
    """For each column: its name, where each sample starts in it or else -1, and its tokens.

    A name comes once for each dtype and shape that the samples give it.
    """

    @classmethod
    def of(cls, cuts: Iterable[Cut], sizes: Indices) -> Self:
        """Return the tokens of pieces that have these sizes, each as a sample."""
        kinds: dict[object, list[Cut]] = defaultdict(list)
        for one in cuts:
            kinds[one.column, one.tokens.dtype, one.tokens.shape[1:]].append(one)
        columns = []
        for alike in kinds.values():
            places, tokens = joined_cuts(alike)
            firsts = np.full(len(sizes), -1, np.int64)
            firsts[places] = edges_of(sizes[places])[:-1]
            columns.append((alike[0].column, firsts, tokens))
        return cls(columns)

    def cut(self, pieces: Pieces) -> Iterator[Cut]:
        """Yield the tokens of each column. The pieces' keys are the places of the samples."""
        for name, firsts, tokens in self.columns:
            places = np.flatnonzero(firsts[pieces.keys] >= 0)
            if len(places):
                keys, _, starts, stops = pieces.pick(places)
                cut = token_ranges(tokens, firsts[keys] + starts, stops - starts)
                yield Cut(name, places, cut, tokens.dtype)


def joined_cuts(cuts: Sequence[Cut]) -> tuple[Indices, Array]:
    """Return the places and the tokens of several cuts of one column, end to end."""
    if len(cuts) == 1:
        return cuts[0].places, cuts[0].tokens
    places = np.concatenate([one.places for one in cuts])
    return places, np.concatenate([one.tokens for one in cuts])


def token_ranges(tokens: Array, starts: Indices, sizes: Indices) -> Array:
    """Join ranges along the first axis of an array."""
    width = tokens.itemsize * math.prod(tokens.shape[1:])
    data = gather_ranges(tokens.reshape(-1).view(np.uint8), starts * width, sizes * width)
    return data.view(tokens.dtype).reshape(-1, *tokens.shape[1:])


class Documents(NamedTuple):
    """A block's samples as ``pack`` sees them."""

    lengths: Indices
    """Each sample's tokens, or -1 if it cannot be packed."""
    failures: dict[int, str]
    """Why not, by the sample's place in the block."""
    tokens: Tokens


def documents_of(samples: Sequence[Any], columns: Columns, blame: Blame) -> Documents:
    """Measure samples that will not be read again, such as a stream's, and keep their tokens.

    Some may be ``Skipped``.
    """
    if columns.names is None:
        check_nothing_is_lost(samples, blame)
    block = SampleBlock.in_memory(encoded(samples, columns.are_read, blame))
    lengths, failures = measure_block(block, columns)
    rows = np.flatnonzero(lengths > 0)
    zeros = np.zeros_like(rows)
    cuts = cut_blocks([block], zeros, Pieces(rows, lengths[rows], zeros, lengths[rows]), columns)
    by_row = (one._replace(places=rows[one.places]) for one in cuts)
    return Documents(lengths, failures, Tokens.of(by_row, lengths))


# Measuring.


def measure_block(block: SampleBlock, columns: Columns) -> Measured:
    """Return each sample's length in tokens, or -1 and the reason if it cannot be packed."""
    measured = _stored_lengths(block, columns)
    for mask in filter(_is_a_mask, block.header.columns):
        _subtract_padding(measured, block, mask)
    return measured


def _stored_lengths(block: SampleBlock, columns: Columns) -> Measured:
    absent = np.full(block.header.rows, -1, np.int64)
    found: dict[str, Indices] = {}
    for column in block.header.columns:
        found[column.name] = np.maximum(found.get(column.name, absent), block.table(column)[:, 1])
    names: Sequence[str] | None = columns.names
    if not names:
        # A column that is never anything but empty may be a list of text, such as tags.
        numeric = [name for name in found if name in _ALWAYS_TOKENS or found[name].max() > 0]
        names = [name for name in numeric if columns(name)]
    used = {name: found.get(name, absent) for name in names}
    table = np.stack([absent, *used.values()])
    lengths = table.max(axis=0)
    # A sample with nothing but empty values needs none of the columns.
    lengths[np.stack([absent, *found.values()]).max(axis=0) == 0] = 0
    differs = table[1:] != lengths
    if columns.names is None:  # Only a column that the user named must be in every sample.
        differs &= table[1:] >= 0
    is_unfit = (lengths < 0) | ((lengths > 0) & differs.any(axis=0))
    failures = {}
    for row in np.flatnonzero(is_unfit).tolist():
        if row in block.header.failures:
            failures[row] = block.header.failures[row].reason
        else:
            failures[row] = _why({name: int(each[row]) for name, each in used.items()}, columns)
    lengths[is_unfit] = -1
    return Measured(lengths, failures)


def _why(sizes: dict[str, int], columns: Columns) -> str:
    present = {name: size for name, size in sizes.items() if size >= 0}
    if columns.names is not None and len(present) < len(sizes):
        missing = next(name for name in sizes if name not in present)
        return f"pack() found no array or list of numbers named {missing!r} in the sample."
    if not present:
        return "pack() found no array or list of numbers in the sample. Tokenise it in a map first."
    return (
        f"pack() cuts all columns alike, but their lengths are unequal: {present}. Name the "
        "per-token ones in columns=."
    )


def _is_a_mask(column: Column) -> bool:
    """Tell whether a column holds masks. A block has one such for each of their dtypes."""
    return column.name == _MASK and bool(column.dtype) and not column.shape


def _subtract_padding(measured: Measured, block: SampleBlock, column: Column) -> None:
    """Shorten the samples by the tokens that the masks in this column hide."""
    lengths, failures = measured
    table = block.table(column)
    rows = np.flatnonzero(table[:, 1] > 0)
    starts, sizes = table[rows].T
    mask = block.read_tokens(column, 0, int(sizes.sum()))
    if mask.min() > 0:
        return
    shown = np.add.reduceat(mask > 0, starts, dtype=np.int64)
    is_unclear = (sizes != lengths[rows]) | (np.minimum.reduceat(mask, starts) < 0)
    hides = (shown < sizes) & (lengths[rows] > 0)
    for row in rows[hides & is_unclear].tolist():
        failures[row] = (
            f"pack() leaves out the tokens that {_MASK} hides, so it must have a 0 or a 1 for "
            f"each of the sample's {lengths[row]} tokens. It has {table[row, 1]} values."
        )
    lengths[rows[hides]] = np.where(is_unclear, -1, shown)[hides]


# Cutting.


def cut_blocks(
    blocks: Sequence[SampleBlock], owners: Indices, pieces: Pieces, columns: Columns
) -> Iterator[Cut]:
    """Yield the tokens of each column. A piece whose sample has another length is left out.

    ``owners`` gives each piece's place in ``blocks``, and its key is its row in that block.
    """
    for places, stored in stored_rows(blocks, owners, pieces.keys):
        own = pieces if len(places) == len(owners) else pieces.pick(places)
        for number, column in enumerate(stored.columns):
            if column.dtype and columns(column.name):
                for found, tokens in _cut_column(stored, number, own):
                    if len(tokens):
                        yield Cut(column.name, places[found], tokens, np.dtype(column.dtype))


def _cut_column(
    stored: StoredRows, column: int, pieces: Pieces
) -> Iterator[tuple[Indices | slice, Array]]:
    """Yield the places and the tokens of the pieces that have this column, in parts."""
    firsts, lengths = stored.table(column)
    starts, sizes = pieces.starts, pieces.stops - pieces.starts
    is_plain = lengths == pieces.lengths
    if is_plain.all():
        yield slice(None), stored.tokens(column, slice(None), firsts + starts, sizes)
        return
    plain = np.flatnonzero(is_plain)
    yield plain, stored.tokens(column, plain, (firsts + starts)[plain], sizes[plain])
    for mask in (at for at, one in enumerate(stored.columns) if _is_a_mask(one)):
        mask_firsts, mask_lengths = stored.table(mask)
        padded = np.flatnonzero((lengths > pieces.lengths) & (lengths == mask_lengths))
        if len(padded):
            is_shown = stored.tokens(mask, padded, mask_firsts[padded], lengths[padded]) != 0
            shown = stored.tokens(column, padded, firsts[padded], lengths[padded])[is_shown]
            counts = np.add.reduceat(is_shown, edges_of(lengths[padded])[:-1], dtype=np.int64)
            fits = counts == pieces.lengths[padded]
            places = padded[fits]
            origins = edges_of(counts)[:-1][fits]
            yield places, token_ranges(shown, origins + starts[places], sizes[places])


# Refusing to drop what a model is meant to train on.


def check_nothing_is_lost(samples: Sequence[Any], blame: Blame) -> None:
    """Raise if a sample has a class label or an image, which a packed row has no place for."""
    if have_the_same_names(samples) and all(_is_harmless(samples, name) for name in samples[0]):
        return
    for row, sample in enumerate(samples):
        if isinstance(sample, Mapping):
            for name, value in sample.items():
                if _is_lost(name, value, has_targets="labels" in sample):
                    raise blame(_would_drop(name), row)


def _is_harmless(samples: Sequence[Any], name: str) -> bool:
    """Tell whether the types in a field show that ``_is_lost`` is false for all its values."""
    role, types = _role_of(name), set(map(type, map(operator.itemgetter(name), samples)))
    if role == "bookkeeping":
        return types <= {np.ndarray, str, int, float, bool}
    return role == "text" or (role is None and types <= {np.ndarray, str, float, bool})


def check_nothing_stored_is_lost(block: SampleBlock, blame: Blame) -> None:
    """Do as ``check_nothing_is_lost`` for a block that holds whole samples."""
    has_targets = any(column.name == "labels" for column in block.header.columns)
    for row, name, value in block.recorded_fields():
        if _is_lost(name, value, has_targets=has_targets):
            raise blame(_would_drop(name), row)


def _is_lost(name: Any, value: Any, *, has_targets: bool) -> bool:
    return _is_trained_on(_role_of(name), value, has_targets) and as_numbers(value) is None


def _would_drop(name: str) -> Exception:
    return ValueError(
        f"pack() would drop the column {name!r}, since it has no value for each token. To "
        'drop it, name the columns to keep, as in columns=["input_ids"]. To train on it, '
        "repeat it for each token in a map, or batch whole samples with BucketSampler."
    )


@functools.lru_cache(256)
def _role_of(name: Any) -> str | None:
    if not isinstance(name, str):
        return None
    match = _NAMES.fullmatch(name)
    if match is not None:
        return match.lastgroup
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return "bookkeeping" if _BOOKKEEPING.search(words) else None


def _is_trained_on(role: str | None, value: Any, has_targets: bool) -> bool:
    """Unless a sample ``has_targets``, a small integer of any name may be its class."""
    if value is None or role == "text":
        return False
    if role == "label":
        return True
    if role == "target":  # As text, it is what the tokens were made from, or a document's topic.
        return not isinstance(value, str)
    if role == "media":  # A number, such as has_image, only describes one.
        return not isinstance(value, int | float)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return role is None and not has_targets and 0 <= int(value) < _MOST_CLASSES
    return _holds_media(value)


def _holds_media(value: Any) -> bool:
    """Tell whether a value is an encoded file or a Pillow image, or a record or a list of them."""
    if isinstance(value, list | tuple):
        return bool(value) and _holds_media(value[0])
    if isinstance(value, dict):
        return any(map(_holds_media, value.values()))
    return isinstance(value, bytes | bytearray | memoryview) or hasattr(value, "getbands")


# Telling labels that a model will shift from those that are targets where they stand.
#
# A causal model of transformers takes a copy of the tokens as ``labels``, and predicts each from
# the token before. In a packed row, that token may belong to another document. Labels that are
# shifted already, or are tags, have no such target.


def copy_margins(columns: Mapping[str, Array], sizes: Indices, ignored: Any) -> Indices:
    """Return each piece's evidence that ``labels`` is a copy of its tokens, which is so above 0.

    The columns hold the pieces end to end. A label that equals its token counts for a copy, and one
    that differs counts more against, unless it is negative or ``ignored``.
    """
    labels = columns["labels"]
    others = [column for name, column in columns.items() if name != "labels"]
    if not others:  # The labels are themselves the tokens.
        return np.full(len(sizes), CLEAR_MARGIN)
    candidates = [columns["input_ids"]] if "input_ids" in columns else others
    alike = [tokens for tokens in candidates if tokens.shape == labels.shape]
    if not alike:
        return np.full(len(sizes), -CLEAR_MARGIN)
    return functools.reduce(np.maximum, [_margins(labels, one, sizes, ignored) for one in alike])


def _margins(labels: Array, tokens: Array, sizes: Indices, ignored: Any) -> Indices:
    ends = sizes.cumsum()
    equal = labels == tokens
    against = ~equal & (labels >= 0)
    if ignored >= 0:
        against &= labels != ignored
    # Where a token repeats, a shifted label equals it too, and so proves nothing.
    equals_next = np.zeros(labels.shape, bool)
    equals_next[:-1] = labels[:-1] == tokens[1:]
    equals_next[ends - 1] = False
    in_favour = equal & ~equals_next
    # The usual batch has nothing but copies, and then its short pieces need no second look.
    if not against.any() and np.count_nonzero(in_favour) >= CLEAR_MARGIN + len(sizes):
        return np.full(len(sizes), CLEAR_MARGIN)
    votes = (in_favour.view(np.int8) - _WEIGHT_AGAINST * against.view(np.int8)).reshape(-1)
    width = len(votes) // len(labels)
    margins: Indices = np.add.reduceat(votes, (ends - sizes) * width, dtype=np.int64)
    return margins
