"""``aioloader index``."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from aioloader._base.errors import DataError, counted
from aioloader._base.waiting import run_blocking
from aioloader._cli.inputs import Inputs, base_name
from aioloader._cli.terminal import explain, note, progress, say
from aioloader._data.files import FileNode
from aioloader._formats.catalog import SidecarNode
from aioloader._formats.manifest.stored import relative_paths, write_manifest
from aioloader._formats.mindrecord import rebuild_index
from aioloader._formats.mindrecord.database import write_index
from aioloader._formats.mindrecord.discovery import read_shard
from aioloader._formats.registry import FORMATS
from aioloader._storage.patterns import is_web
from aioloader._storage.protocol import File
from aioloader._storage.storage import publish


def index(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments, one_dataset=arguments.manifest is not None)
    if inputs.manifest:
        raise ValueError(f"{inputs.manifest.file.name} is a manifest. Name its shards instead.")
    source, kind = inputs.source(), FORMATS[inputs.format].index
    if arguments.manifest is not None and not FORMATS[inputs.format].has_manifests:
        raise ValueError(
            f"A manifest cannot list {_files_of(inputs.format)}. Name them with a pattern."
        )
    if kind is None and arguments.manifest is None:
        run_blocking(source.open)
        say(f"Nothing to write: {_files_of(inputs.format)} need no index.")
        return 0
    if any(map(is_web, inputs.named)):
        raise ValueError(
            "An index cannot be written over HTTP. Name the files by their path, or by their "
            "s3://, gs:// or az:// URL."
        )
    if arguments.manifest is not None:
        # A wrong name is refused before the long scan.
        relative_paths(inputs.storage.name_of(arguments.manifest), inputs.files)
    status = 0
    if kind == "sidecar":
        status = _report(run_blocking(cast(SidecarNode, source).write_sidecars))
    elif kind == "database":
        status = _report(_rebuild_all(inputs))
    if arguments.manifest is not None:
        if status:
            note("error: No manifest is written until every file is sound.")
        else:
            _write_manifest(inputs, source, arguments.manifest)
    return status


def _files_of(format: str) -> str:
    return {"images": "images", "files": "whole files"}.get(format, f"{format} files")


def _write_manifest(inputs: Inputs, source: FileNode, location: str) -> None:
    run_blocking(source.open)
    files = inputs.files
    if inputs.names_a_set:
        files = [file for file in inputs.each_file() if not isinstance(file, Exception)]
    name = run_blocking(write_manifest, inputs.storage, location, inputs.format, source, files)
    say(f"Wrote {name}: {counted(len(source), 'row')} in {counted(len(files), 'shard')}")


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
                yield file if isinstance(file, Exception) else _rebuild(file, inputs.key)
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
        path = Path(folder, "index.db")
        write_index(shard, name, path, key if encrypted else None)
        run_blocking(publish, file, f"{name}.db", path.read_bytes())
    return f"{file.name}.db"
