"""``aioloader index``."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from aioloader._base.blocking import run_blocking
from aioloader._base.errors import DataError
from aioloader._cli.inputs import Inputs, base_name
from aioloader._cli.terminal import explain, note, progress, say
from aioloader._formats.mindrecord import rebuild_index
from aioloader._formats.mindrecord.database import write_index
from aioloader._formats.mindrecord.discovery import read_shard
from aioloader._formats.sequential.source import SequentialSource
from aioloader._storage.patterns import is_web
from aioloader._storage.protocol import File
from aioloader._storage.storage import publish


def index(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments)
    source = inputs.source()
    if not isinstance(source, SequentialSource) and inputs.format != "mindrecord":
        run_blocking(source.open)
        say(f"Nothing to write: {inputs.format} files need no index.")
        return 0
    if any(map(is_web, inputs.named)):
        raise ValueError(
            "An index cannot be written over HTTP. Name the files by their path, or by their "
            "s3://, gs:// or az:// URL."
        )
    if isinstance(source, SequentialSource):
        return _report(run_blocking(source.write_sidecars))
    return _report(_rebuild_all(inputs))


def _report(outcomes: Iterable[str | Exception]) -> int:
    status = 0
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            note(f"error: {explain(outcome)}")
            status = 1
        else:
            say(f"Wrote {outcome}")
    return status


def _rebuild_all(inputs: Inputs) -> Iterator[str | Exception]:
    files = list(inputs.each_file())
    with progress("Indexing", len(files), "files") as bar:
        for file in files:
            try:
                yield file if isinstance(file, OSError) else _rebuild(file, inputs.key)
            except DataError as error:
                yield error
            bar.update()


def _rebuild(file: File, key: bytes | None) -> str:
    if not file.remote:
        rebuild_index(file.name, key=key)
        return f"{file.name}.db"
    shard, name = read_shard(file, key), base_name(file)
    encrypted = shard.file is not file
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "index.db")
        write_index(shard, name, draft, key if encrypted else None)
        run_blocking(publish, file, f"{name}.db", draft.read_bytes())
    return f"{file.name}.db"
