"""``aioloader convert``: one pass to find a schema that fits every row, and one to write."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from aioloader._base.errors import DataError, counted
from aioloader._cli.converting.csv_table import CsvTable
from aioloader._cli.converting.images import ImageTable
from aioloader._cli.converting.names import field_names
from aioloader._cli.converting.source_table import SourceTable
from aioloader._cli.converting.table import InputTable, Survey
from aioloader._cli.detection import format_by_name
from aioloader._cli.inputs import Inputs
from aioloader._cli.terminal import explain, note, progress, say, say_table
from aioloader._formats.mindrecord import SetWriter
from aioloader._formats.mindrecord.setwriter import shard_names


def convert(arguments: argparse.Namespace) -> int:
    inputs = Inputs(arguments)
    output = os.path.expanduser(arguments.output)
    if kind := {format_by_name(output)} - {None, "mindrecord"}:
        raise ValueError(
            f"The last argument is the MindRecord file to write, but {output} is named like "
            f"{kind.pop()}. End the command with a name such as out.mindrecord."
        )
    create = partial(
        SetWriter.create, output, shards=arguments.shards, overwrite=arguments.overwrite
    )
    create(None).abort()  # A name that is taken is refused before any input is read.
    table = _table(inputs, arguments)
    _check_apart(table, output, arguments.shards)
    key = _output_key(table, arguments)
    survey = table.survey()
    if not survey.rows or not survey.fields:
        raise ValueError(f"There are no {'columns' if survey.rows else 'rows'} to convert.")
    for line in survey.notes:
        note(line)
    writer = _write(table, survey, partial(create, key=key))
    first, last = writer.paths[0], writer.paths[-1]
    say(f"Wrote {counted(survey.rows, 'row')} to {first}{f' .. {last.name}' * (first != last)}")
    say_table([(field.name, str(field)) for field in writer.fields])
    if others := _namesakes(output, writer.paths):
        note(f"{others[0]} is not part of this set, but a pattern such as {output}* matches it.")
    if key:
        note("The output is encrypted with the input's key.")
    elif inputs.key:
        note("The output is not encrypted.")
    return 0


def _table(inputs: Inputs, arguments: argparse.Namespace) -> InputTable:
    folder = arguments.format is None and os.path.isdir(inputs.named[0])
    kind = "images" if folder else inputs.format
    csv_options = {name: getattr(arguments, name) for name in ("delimiter", "decimal", "encoding")}
    if arguments.classes and kind != "images":
        raise ValueError(f"--classes is for images, and the input's format is {kind}.")
    if kind == "csv":
        return CsvTable(inputs.files, inputs.columns, **csv_options)
    if given := next((name for name, value in csv_options.items() if value), None):
        raise ValueError(f"--{given} is for CSV, and the input's format is {kind}.")
    if kind == "images":
        return ImageTable(inputs, arguments.classes)
    return SourceTable(inputs.open())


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
        if path := replaced.get(os.path.realpath(file)):
            raise ValueError(f"{path} is one of the inputs. Write to another name.")


def _namesakes(output: str, written: Sequence[Path]) -> list[Path]:
    """Return files named like shards of the output, as an earlier, larger set leaves them."""
    shard = re.compile(rf"{re.escape(os.path.basename(output))}\d*")
    beside = set(written[0].parent.glob("*")) - set(written)
    return sorted(path for path in beside if shard.fullmatch(path.name) and path.is_file())


def _write(table: InputTable, survey: Survey, create: Callable[..., SetWriter]) -> SetWriter:
    names = field_names(list(survey.fields))
    for old, new in names.items():
        if old != new:
            note(f"Column {old!r} is written as {new!r}.")
    schema = {names[name]: field.declaration() for name, field in survey.fields.items()}
    with contextlib.ExitStack() as stack:
        writer = create(schema)
        stack.callback(writer.abort)
        bar = stack.enter_context(progress("Writing", survey.rows))
        for index, sample in enumerate(table.samples()):
            # Each shard takes one run, so that the set reads back in the input's order.
            shard = index * len(writer.paths) // survey.rows
            try:
                writer.write({names[name]: value for name, value in sample.items()}, shard)
            except ValueError as error:
                raise DataError(f"Cannot convert {table.locate(index)}. {explain(error)}") from None
            bar.update()
        writer.commit()
    return writer
