"""How far each source of a mix has come."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SourceStats:
    rows: int
    """The rows that this loader has delivered. Where a mix is packed, the documents begun."""
    epochs: int
    """The epochs of the source that the whole job has finished, before any resume too."""


def source_stats(rows: Mapping[str, int], cursor: Any) -> dict[str, SourceStats]:
    """Return each source's figures, given the plain state of a mix's cursor."""
    epochs = dict(_epochs(cursor, "")) if cursor else {}
    return {name: SourceStats(rows.get(name, 0), count) for name, count in epochs.items()}


def _epochs(cursor: Mapping[str, Any], name: str) -> Iterator[tuple[str, int]]:
    if cursor["kind"] == "mix":
        for own, source in cursor["sources"].items():
            yield from _epochs(source, f"{name}/{own}" if name else own)
    elif cursor["kind"] == "source":
        yield name, cursor["epoch"] + (cursor["position"] == cursor["rows"] > 0)
    elif cursor["documents"]["kind"] == "source":
        yield name, cursor["documents"]["epoch"]
    else:
        yield from _epochs(cursor["documents"], name)
