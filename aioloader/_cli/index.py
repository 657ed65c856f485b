"""``aioloader index``."""

import argparse
import tempfile
from pathlib import Path

from aioloader._base.blocking import run_blocking
from aioloader._cli.inputs import Inputs, base_name
from aioloader._cli.terminal import progress, say
from aioloader._formats.mindrecord import rebuild_index
from aioloader._formats.mindrecord.database import write_index
from aioloader._formats.mindrecord.discovery import read_shard
from aioloader._formats.scanned.source import ScannedSource
from aioloader._storage.patterns import is_web
from aioloader._storage.protocol import File
from aioloader._storage.storage import publish


def index(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments)
    source = inputs.source()
    if not isinstance(source, ScannedSource) and inputs.format != "mindrecord":
        run_blocking(source.open)
        say(f"Nothing to write: {inputs.format} files need no index.")
        return 0
    if any(map(is_web, inputs.named)):
        raise ValueError(
            "An index cannot be written over HTTP. Name the files by their path, or by their "
            "s3://, gs:// or az:// URL."
        )
    if isinstance(source, ScannedSource):
        for name in run_blocking(source.write_sidecars):
            say(f"Wrote {name}")
        return 0
    files = list(inputs.each_file())
    with progress("Indexing", len(files), "files") as bar:
        for file in files:
            if isinstance(file, OSError):
                raise file
            _rebuild(file, inputs.key)
            say(f"Wrote {file.name}.db")
            bar.update()
    return 0


def _rebuild(file: File, key: bytes | None) -> None:
    if not file.remote:
        rebuild_index(file.name, key=key)
        return
    shard, name = read_shard(file, key), base_name(file)
    encrypted = shard.file is not file
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "index.db")
        write_index(shard, name, draft, key if encrypted else None)
        run_blocking(publish, file, f"{name}.db", draft.read_bytes())
