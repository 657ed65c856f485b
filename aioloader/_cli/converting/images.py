"""Converts a folder that has a folder of images for each class."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from aioloader._base.errors import counted
from aioloader._base.waiting import run_blocking
from aioloader._cli.converting.table import Survey
from aioloader._cli.inputs import Inputs
from aioloader._data.files import check_columns
from aioloader._formats.images.listing import NoImagesError
from aioloader._formats.images.node import ImageFolderNode
from aioloader._formats.mindrecord import Field
from aioloader._order import permute

_TYPES = {"image": "bytes", "label": "int32", "class_name": "string", "file_name": "string"}
_RUN_BYTES = 32 << 20
_RUN_IMAGES = 64
_CLASSES_SHOWN = 10
_SEED = 0


class ImageTable:
    """The samples of ``read_image_folder``, with the names of their classes and files.

    They come in a seeded random order. Remote data is shuffled a few blocks at a time, so in the
    folder's own order a batch would hold only a few classes.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._columns = inputs.columns or list(_TYPES)
        check_columns(self._columns, _TYPES, "A folder of images")
        self._latest = ""

    @property
    def files(self) -> Sequence[str]:
        return self._source.names

    def survey(self) -> Survey:
        source = self._source
        if not source.files.sizes.all():
            empty = source.locate(int(source.files.sizes.argmin()))
            raise ValueError(f"{empty} is empty, so it is no image. Remove it.")
        classes, (others, example) = source.classes, source.left_out
        shown = ", ".join(map(repr, classes[:_CLASSES_SHOWN]))
        notes = [f"Classes, from label 0: {shown}{', ...' * (len(classes) > _CLASSES_SHOWN)}"]
        if others:
            notes.append(
                f"Left out {counted(others, 'file')}, such as {example!r}: only images in a "
                "class's folder are converted."
            )
        fields = {name: Field(name, _TYPES[name]) for name in self._columns}
        return Survey(len(source), fields, notes)

    def samples(self) -> Iterator[dict[str, Any]]:
        source = self._source
        for run in self._runs():
            for index, read in zip(run, source.read_rows(np.array(run, np.int64)), strict=True):
                self._latest = source.paths[index]
                names = _storable(source.classes[read["label"]]), _storable(self._latest)
                sample = dict(zip(_TYPES, (read["image"], read["label"], *names), strict=True))
                yield {column: sample[column] for column in self._columns}

    def locate(self, index: int) -> str:
        return f"{self._source.name}/{self._latest}"

    @cached_property
    def _source(self) -> ImageFolderNode:
        # The columns that are written are not the reader's own.
        source = self._inputs.image_folder(None)
        try:
            run_blocking(source.open)
        except NoImagesError as error:
            raise ValueError(f"{error} To convert files of another format, name them.") from None
        return source

    def _runs(self) -> Iterator[list[int]]:
        """Yield the images in groups that are downloaded together."""
        count = len(self._source.paths)
        run, size = [], 0
        for index in permute(np.arange(count), count, _SEED).tolist():
            run.append(index)
            size += int(self._source.files.sizes[index])
            if len(run) == _RUN_IMAGES or size >= _RUN_BYTES:
                yield run
                run, size = [], 0
        yield run


def _storable(name: str) -> str:
    """Escape what is not UTF-8, which a file's name may hold and a string field may not."""
    return os.fsencode(name).decode(errors="backslashreplace")
