"""The corpus of the soak's packed part, and a model of what a job must be given of it.

Each token is its own place in its source. So the model needs nothing of the loader's, and checks
by counting: no token of a source may come again until all the others have come as often.
"""

import gzip
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROW_TOKENS = 512
SOURCE_STRIDE = 1 << 24
"""A token is its source's number times this, plus its place, plus one."""


class Source(NamedTuple):
    suffix: str
    files: int
    documents: int
    """In each file."""
    longest: int
    weight: float
    keeps_whole: bool = False


SOURCES = {
    "web": Source("parquet", 8, 150, 600, 0.5),
    "code": Source("jsonl.gz", 24, 12, 900, 0.25),
    "chat": Source("jsonl", 16, 20, ROW_TOKENS, 0.125, keeps_whole=True),
    "answers": Source("jsonl", 12, 20, 400, 0.125),
}


def edges_of(name: str) -> np.ndarray:
    """Return the place of each document's first token, and the source's size. Some are empty."""
    source, rng = SOURCES[name], np.random.default_rng(list(SOURCES).index(name))
    lengths = rng.integers(-20, source.longest + 1, source.files * source.documents).clip(0)
    return np.concatenate([[0], np.cumsum(lengths)])


def write_corpus(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, (name, source) in enumerate(SOURCES.items()):
        edges = edges_of(name)
        tokens = np.arange(edges[-1], dtype="<u4") + number * SOURCE_STRIDE + 1
        rows = [{"text": one.tobytes().hex()} for one in np.split(tokens, edges[1:-1])]
        for file in range(source.files):
            own = rows[file * source.documents : (file + 1) * source.documents]
            path = folder / f"{name}-{file}.{source.suffix}"
            lines = "".join(f"{json.dumps(row)}\n" for row in own).encode()
            if source.suffix == "parquet":
                pq.write_table(pa.Table.from_pylist(own), path, row_group_size=15)
            else:
                path.write_bytes(gzip.compress(lines, 1) if path.suffix == ".gz" else lines)


def tokenize(row: dict) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(row["text"]), "<u4")


async def ask_for_tokens(row: dict) -> np.ndarray:
    return tokenize(row)


class WrongTokens(Exception):
    """A step is not what the model allows."""


class Model:
    """Counts how often each token has come, and raises at the first step that cannot be right."""

    def __init__(self) -> None:
        self._edges = {name: edges_of(name) for name in SOURCES}
        self._uses = {name: np.zeros(edges[-1], np.int32) for name, edges in self._edges.items()}
        self._rows: Counter[str] = Counter()

    @property
    def tokens(self) -> int:
        return sum(int(uses.sum()) for uses in self._uses.values())

    def epochs(self) -> dict[str, int]:
        """Return how many times all of each source has come."""
        return {name: int(uses.min()) for name, uses in self._uses.items()}

    def take_step(self, batches: list[dict[str, np.ndarray]]) -> None:
        """Book the batches of all ranks."""
        for batch in batches:
            for tokens, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True):
                self._take_row(tokens, segments)
        for name, uses in self._uses.items():
            if uses.max() - uses.min() > 1:
                raise WrongTokens(
                    f"Token {uses.argmax()} of {name!r} has come {uses.max()} times, and token "
                    f"{uses.argmin()} only {uses.min()} times."
                )
            if abs(self._rows[name] - SOURCES[name].weight * self._rows.total()) > 2:
                raise WrongTokens(f"{name!r} is off its weight. The rows so far: {self._rows}.")

    def _take_row(self, tokens: np.ndarray, segments: np.ndarray) -> None:
        number = int(tokens[0]) // SOURCE_STRIDE
        if not segments[0] or number >= len(SOURCES) or tokens[segments == 0].any():
            raise WrongTokens(f"This is no row of the corpus: {tokens}.")
        name = list(SOURCES)[number]
        self._rows[name] += 1
        for segment in range(1, segments.max() + 1):
            places = tokens[segments == segment] - number * SOURCE_STRIDE - 1
            self._check_piece(name, places)
            self._uses[name][places] += 1

    def _check_piece(self, name: str, places: np.ndarray) -> None:
        edges, first, stop = self._edges[name], places[0], places[-1] + 1
        document = np.searchsorted(edges, first, side="right") - 1
        is_run = 0 <= first < edges[-1] and (np.diff(places) == 1).all()
        if not is_run or stop > edges[document + 1]:
            raise WrongTokens(f"This is no piece of a document of {name!r}: {places}.")
        if SOURCES[name].keeps_whole and [first, stop] != edges[document : document + 2].tolist():
            raise WrongTokens(f"Document {document} of {name!r} was cut.")
