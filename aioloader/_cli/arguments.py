"""The commands and their flags."""

import argparse
import contextlib
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from aioloader._base.errors import without_logins
from aioloader._base.native import CORE
from aioloader._cli.bench import bench
from aioloader._cli.converting import convert
from aioloader._cli.index import index
from aioloader._cli.inputs import READABLE
from aioloader._cli.inspection import inspect
from aioloader._cli.terminal import KEY_VARIABLE, note
from aioloader._cli.verify import verify


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"error: {without_logins(message)}. See `{self.prog} --help`.")
        self.exit(2)


class _ShowVersion(argparse.Action):
    """Looks the version up on demand, since that would slow every command's start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata

        try:
            version = metadata.version("aioloader")
        except metadata.PackageNotFoundError:
            version = "(not installed)"
        print(f"aioloader {version} ({'compiled' if CORE == 'compiled' else 'NumPy'} core)")
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    root = _Parser(
        prog="aioloader",
        description="Look into, check, index, convert and time datasets, local or remote.",
        allow_abbrev=False,
    )
    root.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    add = _command(commands, inspect, "show the schema, rows, shards and first samples")
    _columns(add)
    add("--samples", type=_whole(0), default=3, metavar="N", help="samples to show (3)")
    add("--json", action="store_true", help="print one JSON object")

    _command(commands, verify, "read every row, and list the damage")
    add = _command(commands, index, "write sidecars or MindRecord .db files, and a manifest")
    add("--manifest", metavar="NAME.aiomanifest", help="also list the whole set in this file")

    add = _command(commands, convert, "write any format as MindRecord")
    add("output", metavar="OUTPUT", help="the local MindRecord file to write")
    _columns(add)
    add("--shards", type=_whole(1), default=1, metavar="N", help="files to write (1)")
    add("--overwrite", action="store_true", help="replace output files that exist")
    add("--decrypt", action="store_true", help="write an encrypted set's rows as plain text")

    add = _command(commands, bench, "measure the shuffled loading rate, and name the bottleneck")
    _columns(add)
    add("--batch-size", type=_whole(1), default=64, metavar="N", help="samples in a batch (64)")
    add("--workers", type=_whole(0), metavar="N", help="worker processes (fits the CPUs)")
    add("--seconds", type=_seconds, default=5.0, metavar="S", help="how long to run (5)")

    if argv and argv[0] in commands.choices:
        # This lets flags stand between the files, but only a parser with no subcommands can.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return root.parse_args(argv)


def _command(
    commands: "argparse._SubParsersAction[_Parser]",
    run: Callable[[argparse.Namespace], int],
    summary: str,
) -> Callable[..., object]:
    """Add a command with the flags that all have, and return the way to add its own."""
    command = commands.add_parser(
        run.__name__,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"The key of an encrypted MindRecord set is read from {KEY_VARIABLE}.",
        allow_abbrev=False,
    )
    command.set_defaults(run=run, columns=None)
    command.add_argument(
        "files", nargs="+", metavar="FILE", help="a path, URL, folder, glob or range ('a-{0..7}')"
    )
    add = command.add_argument_group("finding the input").add_argument
    add("--format", choices=READABLE, help="if the name and the content do not show it")
    add(
        "--storage-option",
        type=_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for URLs, such as region=eu-west-1; may be repeated",
    )
    add("--cache", metavar="FOLDER", help="keep downloaded and decompressed blocks here")
    add("--cache-size", type=_size, metavar="SIZE", help="the most that --cache holds (10G)")
    add = command.add_argument_group("images and CSV").add_argument
    add("--classes", type=_names, metavar="A,B", help="images: the classes, from label 0")
    add("--encoding", type=_encoding, metavar="NAME", help="CSV: such as cp1252 (UTF-8)")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="CSV: a character, or 'tab'")
    add("--decimal", choices=(".", ","), metavar="CHAR", help="CSV: the decimal mark, '.' or ','")
    add(
        "--no-quotes",
        dest="quotes",
        action="store_const",
        const=False,
        help="CSV: quotes are plain text",
    )
    add("--header", action=argparse.BooleanOptionalAction, help="CSV: the first row has the names")
    return command.add_argument


def _columns(add: Callable[..., object]) -> None:
    add("--columns", type=_names, metavar="A,B", help="read only these")


def _names(text: str) -> list[str]:
    return text.split(",")


def _whole(least: int) -> Callable[[str], int]:
    def whole(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return whole


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    size = int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " "))) if match else 0
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 20G")
    return size


def _option(text: str) -> tuple[str, Any]:
    """Parse ``KEY=VALUE``. The value may be a secret, so no error repeats it."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("it takes KEY=VALUE")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    if value.startswith("{") or key in ("client_options", "config", "retry_config"):
        with contextlib.suppress(ValueError):
            settings = json.loads(value)
            if isinstance(settings, dict):
                return key, settings
        raise argparse.ArgumentTypeError(f"the value of {key} is not a JSON object")
    return key, value


def _delimiter(text: str) -> str:
    if text in ("tab", r"\t"):
        return "\t"
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} cannot separate cells")
    return text


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a known text encoding") from None
    return text
