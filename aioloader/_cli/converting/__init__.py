"""``aioloader convert``: one pass to find a schema that fits every row, and one to write."""

import argparse
import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from aioloader._base.errors import DataError, counted
from aioloader._cli.converting.images import ImageTable
from aioloader._cli.converting.source_table import SourceTable
from aioloader._cli.converting.table import InputTable, Survey
from aioloader._cli.inputs import Inputs, format_by_name
from aioloader._cli.terminal import explain, note, progress, say, say_table
from aioloader._formats.mindrecord import SetWriter
from aioloader._formats.mindrecord.writer import shard_names

_VALID_NAME = re.compile(r"\w+", re.ASCII)
"""What MindRecord accepts as the name of a field."""


def convert(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments, prefers_images=True)
    output = os.path.expanduser(arguments.output)
    named_like = format_by_name(output)
    if named_like not in (None, "mindrecord"):
        raise ValueError(
            f"The last argument is the MindRecord file to write, but {output} is named like "
            f"{named_like}. End the command with a name such as out.mindrecord."
        )
    create = partial(
        SetWriter.create, output, shards=arguments.shards, overwrite=arguments.overwrite
    )
    create(None).abort()  # A name that is taken is refused before any input is read.
    table = ImageTable(inputs) if inputs.format == "images" else SourceTable(inputs.open())
    _check_apart(table, output, arguments.shards)
    key = _output_key(table, arguments)
    survey = table.survey()
    if not survey.rows or not survey.fields:
        raise ValueError(f"There are no {'columns' if survey.rows else 'rows'} to convert.")
    for line in survey.notes:
        note(line)
    writer = _write(table, survey, partial(create, key=key))
    first, last = writer.paths[0], writer.paths[-1]
    written = str(first) if first == last else f"{first} .. {last.name}"
    say(f"Wrote {counted(survey.rows, 'row')} to {written}")
    say_table([(field.name, str(field)) for field in writer.fields])
    others = _namesakes(output, writer.paths)
    if others:
        note(f"{others[0]} is not part of this set, but a pattern such as {output}* matches it.")
    if key:
        note("The output is encrypted with the input's key.")
    elif inputs.key:
        note("The output is not encrypted.")
    return 0


def _output_key(table: InputTable, arguments: argparse.Namespace) -> bytes | None:
    """Return the input's key if any file needed it, unless the user asked for plain text."""
    if arguments.decrypt or not isinstance(table, SourceTable):
        return None
    key = table.source.encryption_key
    if key is not None and arguments.shards > 1:
        raise ValueError(
            "The input is encrypted, so the output is too, and an encrypted set has one shard. "
            "Leave out --shards, or pass --decrypt to write plain text."
        )
    return key


def _check_apart(table: InputTable, output: str, shards: int) -> None:
    paths = (os.path.join(os.path.dirname(output), name) for name in shard_names(output, shards))
    replaced = {os.path.realpath(path): path for path in paths if os.path.exists(path)}
    for file in table.files if replaced else ():
        path = replaced.get(os.path.realpath(file))
        if path is not None:
            raise ValueError(f"{path} is one of the inputs. Write to another name.")


def _namesakes(output: str, written: Sequence[Path]) -> list[Path]:
    """Return files named like shards of the output, as an earlier, larger set leaves them."""
    shard = re.compile(rf"{re.escape(os.path.basename(output))}\d*")
    beside = set(written[0].parent.glob("*")) - set(written)
    return sorted(path for path in beside if shard.fullmatch(path.name) and path.is_file())


def _write(table: InputTable, survey: Survey, create: Callable[..., SetWriter]) -> SetWriter:
    names = _field_names(list(survey.fields))
    for old, new in names.items():
        if old != new:
            note(f"Column {old!r} is written as {new!r}.")
    schema = {names[name]: field.declaration() for name, field in survey.fields.items()}
    with contextlib.ExitStack() as stack:
        writer = create(schema)
        stack.callback(writer.abort)
        bar = stack.enter_context(progress("Writing", survey.rows))
        samples = table.samples()
        if list(names) != list(names.values()):
            samples = ({names[name]: value for name, value in row.items()} for row in samples)
        for index, sample in enumerate(samples):
            # Each shard takes one run, so that the set reads back in the input's order.
            shard = index * len(writer.paths) // survey.rows
            try:
                writer.write(sample, shard)
            except ValueError as error:
                raise DataError(f"Cannot convert {table.locate(index)}. {explain(error)}") from None
            bar.update()
        writer.commit()
    return writer


def _field_names(columns: Sequence[str]) -> dict[str, str]:
    """Give each column a distinct name. One that is valid already is never changed."""
    taken = {column for column in columns if _VALID_NAME.fullmatch(column)}
    names = {}
    for position, column in enumerate(columns, 1):
        name = column
        if not _VALID_NAME.fullmatch(column):
            stem = _simplified(column) or f"column_{position}"
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            name = next(name for name in itertools.chain([stem], numbered) if name not in taken)
            taken.add(name)
        names[column] = name
    return names


def _simplified(column: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", column) if not unicodedata.combining(c))
    return "_".join(_VALID_NAME.findall("".join(letters)))
