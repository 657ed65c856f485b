"""Making the manifest of an open source."""

import posixpath
from collections.abc import Sequence

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import edges_of
from aioloader._base.layout import Layout
from aioloader._formats.common import fingerprint, map_concurrently
from aioloader._formats.manifest import contents
from aioloader._formats.manifest.contents import Manifest, Shard
from aioloader._formats.registry import MANIFEST_SUFFIX
from aioloader._formats.source import Source, SummarizingSource
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage


def relative_paths(name: str, files: Sequence[File]) -> list[str]:
    """Return the files' paths from the folder of a manifest with this name, which they are in."""
    if not name.endswith(MANIFEST_SUFFIX):
        raise ValueError(f"Readers know a manifest by its suffix. Name it {name}{MANIFEST_SUFFIX}.")
    folder = _normal(name).rpartition("/")[0] + "/"
    paths = [_normal(file.name).removeprefix(folder) for file in files]
    for file, path in zip(files, paths, strict=True):
        if not contents.is_below(path):
            raise ValueError(
                f"{file.name} is not inside {folder}. Write the manifest into the shards' folder, "
                "or one above it."
            )
        if path != path.encode(errors="replace").decode():
            raise ValueError(f"The name of {file.name} is not UTF-8. Rename the file.")
    return paths


async def write_manifest(
    storage: Storage, location: str, format: str, source: Source, files: Sequence[File]
) -> str:
    """Describe a source that is open with all its columns over ``files``, and return the name."""
    name = await to_thread.run_sync(storage.name_of, location)
    if list(source.names) != [file.name for file in files]:
        raise ValueError("Files came or went while the set was being indexed. Run it again.")
    rows = zip(
        relative_paths(name, files),
        files,
        await map_concurrently(fingerprint, files),
        _blocks_by_file(source.layout),
        strict=True,
    )
    summary = source.summary() if isinstance(source, SummarizingSource) else None
    manifest = Manifest(
        version=1 if summary is None else contents.VERSION,
        format=format,
        location=contents.location_digest(name),
        schema=dict(source.schema),
        dtypes={column: dtype.str for column, dtype in source.dtypes.items()},
        window=source.layout.window,
        block_bytes=source.layout.block_bytes,
        summary=summary,
        shards=[
            Shard(path, file.size, file.version, probes, blocks)
            for path, file, probes, blocks in rows
        ],
    )
    await storage.write(location, await to_thread.run_sync(contents.encode, manifest))
    return name


def _normal(name: str) -> str:
    return name if "://" in name else posixpath.normpath(name)


def _blocks_by_file(layout: Layout) -> list[list[int]]:
    """Split a layout's blocks between its files. An empty block may go to either neighbour."""
    ends = edges_of(layout.block_rows)[1:].searchsorted(layout.file_rows.cumsum(), side="right")
    return [blocks.tolist() for blocks in np.split(layout.block_rows, ends[:-1])]
