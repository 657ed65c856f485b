"""A folder with a folder of images for each class."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from aioloader._base.blocking import run_blocking
from aioloader._cli.converting.table import Plan
from aioloader._cli.inputs import Inputs
from aioloader._cli.terminal import counted
from aioloader._formats.common import check_columns, map_concurrently
from aioloader._formats.mindrecord import Field
from aioloader._storage.local.file import LocalFile
from aioloader._storage.patterns import is_remote
from aioloader._storage.protocol import File

_IMAGE = re.compile(r"/.*\.(avif|bmp|gif|heic|jfif|jpe?g|p[gp]m|png|tiff?|webp)$", re.I | re.S)
_TYPES = {"image": "bytes", "label": "int32", "class_name": "string", "file_name": "string"}
_DOWNLOAD_BYTES = 32 << 20
_DOWNLOADS = 64
_CLASSES_SHOWN = 10


class ImageTable:
    """Classes are numbered in the order of their names. Images are copied, not decoded."""

    def __init__(self, inputs: Inputs) -> None:
        if len(inputs.named) > 1:
            raise ValueError("Images are converted from one folder, which has a folder a class.")
        self._inputs, self._root = inputs, inputs.named[0].rstrip("/") or "/"
        self._columns = inputs.columns or list(_TYPES)
        check_columns(self._columns, _TYPES, "A folder of images")
        self._name = ""

    @property
    def files(self) -> Iterator[str]:
        """The local ones: no other can be written over."""
        if not is_remote(self._root):
            yield from (str(path) for name, path in self._entries() if _is_image(name))

    def survey(self) -> Plan:
        classes, rows, others, example = set(), 0, 0, ""
        for name, _ in self._entries():
            if _is_image(name):
                classes.add(name.partition("/")[0])
                rows += 1
            else:
                others, example = others + 1, example or name
        if not rows:
            raise ValueError(
                f"{self._root} holds no images by class, such as cats/1.jpg. Move images into a "
                "folder for each class. To convert files of another format, name them."
            )
        self._labels = {name: label for label, name in enumerate(sorted(classes))}
        shown = ", ".join(map(repr, sorted(classes)[:_CLASSES_SHOWN]))
        notes = [f"Classes, from label 0: {shown}{', ...' * (len(classes) > _CLASSES_SHOWN)}"]
        if others:
            notes.append(
                f"Left out {counted(others, 'file')}, such as {example!r}: only images in a "
                "class's folder are converted."
            )
        fields = {name: Field(name, _TYPES[name]) for name in self._columns}
        return Plan(rows, fields, notes)

    def samples(self) -> Iterator[dict[str, Any]]:
        for run in self._runs():
            for (name, _), image in zip(run, _contents([file for _, file in run]), strict=True):
                self._name, class_name = name, name.partition("/")[0]
                if class_name not in self._labels:
                    raise ValueError(f"{self._root} has changed while it was being converted.")
                values = image, self._labels[class_name], _storable(class_name), _storable(name)
                sample = dict(zip(_TYPES, values, strict=True))
                yield {column: sample[column] for column in self._columns}

    def locate(self, index: int) -> str:
        return f"{self._root}/{self._name}"

    def _runs(self) -> Iterator[list[tuple[str, File]]]:
        run: list[tuple[str, File]] = []
        for name, place in self._entries():
            if _is_image(name):
                file = LocalFile.at(place) if isinstance(place, str) else place
                if not file.size:
                    raise ValueError(f"{file.name} is empty, so it is no image. Remove it.")
                run.append((name, file))
                if len(run) == _DOWNLOADS or sum(f.size for _, f in run) >= _DOWNLOAD_BYTES:
                    yield run
                    run = []
        yield run

    def _entries(self) -> Iterator[tuple[str, File | str]]:
        """Yield each file that is not hidden, with its name below the root, in order."""
        if not is_remote(self._root):
            root = os.path.abspath(os.path.expanduser(self._root))
            return _walk(root, "", frozenset())
        files = self._inputs.find([f"{self._root}/**/*"])
        return ((file.name[len(self._root) + 1 :], file) for file in files)


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Follow links, but none that leads back up."""
    if (real := os.path.realpath(folder)) in above:
        return
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name.startswith(".") or name == "__MACOSX":
            continue
        if os.path.isdir(path):
            yield from _walk(path, f"{prefix}{name}/", above | {real})
        else:
            yield prefix + name, path


def _contents(files: Sequence[File]) -> list[bytes]:
    if any(file.remote for file in files):
        return run_blocking(lambda: map_concurrently(lambda f: f.aread(0, f.size), files))
    return [file.read(0, file.size) for file in files]


def _is_image(name: str) -> bool:
    return bool(_IMAGE.search(name))


def _storable(name: str) -> str:
    """A file's name need not be UTF-8, and a string field must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
