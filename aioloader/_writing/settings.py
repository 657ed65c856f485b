"""The plain values that a user's function computes with, such as a model's name or a prompt.

Another such value makes another job. But a rerun also has another GPU, counter or log file, or no
longer has the flag that made it crash, and it must go on. So a value counts by how the function
uses it, which its bytecode shows line by line.
"""

import contextlib
import dis
import enum
import functools
import inspect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_NAME_OF_A_PLACE = re.compile(
    r"(^|[._])(rank|world|device|gpu|pid|run|attempt|log|host|port|url|endpoint|timeout"
    r"|(api|access)_?key|secret|password)($|[._])|(^|\.|(hf|api|auth|access)_)token$",
    re.IGNORECASE,
)
"""Values with such names say where, when or as whom a job runs, and not what it makes."""
_TEXT_OF_A_PLACE = re.compile(r"(cpu|cuda|mps|xpu|npu)(:\d+)?|\w+://\S*")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_ENDS_OF_CALLS = ("CALL", "END_SEND", "JUMP_BACKWARD_NO_INTERRUPT")  # The last two end an await.


class Setting(NamedTuple):
    name: str
    text: str
    """The value, spelled alike in every process."""
    is_switch: bool
    """Whether it only chooses a branch, as a flag that stops the job does."""


class _Use(enum.Enum):
    RESULT = enum.auto()
    CONDITION = enum.auto()
    SIDE_EFFECT = enum.auto()
    ASSIGNED = enum.auto()


def function_in(step: Any) -> FunctionType | None:
    """Return the Python function that a callable runs, if it is one."""
    while isinstance(step, functools.partial):
        step = step.func
    function = inspect.unwrap(step if inspect.isroutine(step) else type(step).__call__)
    function = getattr(function, "__func__", function)
    return function if isinstance(function, FunctionType) else None


def settings_of(step: Any) -> Iterator[Setting]:
    """Give the settings in a callable's ``partial``, defaults, closure, globals and attributes."""
    function = function_in(step)
    arguments, uses = _bound_arguments(step, function), defaultdict[str, set[_Use]](set)
    values = dict(arguments)
    if function is not None:
        _note_uses(function.__code__, uses)
        values = _outer_values(function, uses) | arguments
    for name in sorted({*arguments, *uses}):
        variable, _, attribute = name.partition(".")
        holder = getattr(values.get(variable), "__dict__", {}) if attribute else values
        if (attribute or variable) not in holder or _NAME_OF_A_PLACE.search(name):
            continue
        value, own_uses = holder[attribute or variable], uses.get(name, {_Use.RESULT})
        text = _as_text(value)
        is_counter = _Use.ASSIGNED in own_uses or f".{attribute}" in uses
        if text is None or is_counter:
            continue
        if _Use.RESULT in own_uses:
            yield Setting(name, text, is_switch=value is None or isinstance(value, bool))
        elif _Use.SIDE_EFFECT not in own_uses:
            yield Setting(name, text, is_switch=True)


def _bound_arguments(step: Any, function: FunctionType | None) -> dict[str, Any]:
    """Return by name the defaults, the ``self`` and what a ``partial`` passes."""
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    while isinstance(step, functools.partial):
        positional, keywords, step = [*step.args, *positional], step.keywords | keywords, step.func
    if inspect.ismethod(step):
        positional.insert(0, step.__self__)
    elif not inspect.isroutine(step):
        positional.insert(0, step)
    parameters = [] if function is None else list(inspect.signature(function).parameters.values())
    arguments = {one.name: one.default for one in parameters if one.default is not one.empty}
    for at, value in enumerate(positional):
        arguments[parameters[at].name if at < len(parameters) else f"argument {at}"] = value
    return arguments | keywords


def _outer_values(function: FunctionType, uses: dict[str, set[_Use]]) -> dict[str, Any]:
    """Return the globals that a function names, and its closure."""
    code, scope = function.__code__, function.__globals__
    names = {name.partition(".")[0] for name in uses} - {*code.co_varnames, *code.co_cellvars}
    values = {name: scope[name] for name in names if name in scope and not name.startswith("__")}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _note_uses(
    code: CodeType, uses: defaultdict[str, set[_Use]], outer: _Use | None = None
) -> None:
    """Note how code uses each ``name`` and ``name.attribute``, and each ``.attribute`` it sets."""
    lines = defaultdict[int, list[dis.Instruction]](list)
    for instruction in dis.get_instructions(code):
        number = instruction.positions.lineno if instruction.positions else None
        lines[number or 0].append(instruction)
    side_effects = _lines_of_side_effects(lines)
    for number, line in lines.items():
        use = _Use.SIDE_EFFECT if number in side_effects else _use_in(line)
        use, loaded = outer or use, None
        for instruction in line:
            operation, argument = instruction.opname, instruction.argval
            if any(load in operation for load in _VARIABLE_LOADS):
                for loaded in argument if isinstance(argument, tuple) else [argument]:
                    uses[loaded].add(use)
                continue
            if operation == "LOAD_ATTR" and loaded is not None:
                uses[f"{loaded}.{argument}"].add(use)
            elif operation == "STORE_ATTR":
                uses[f".{argument}"].add(_Use.ASSIGNED)
            elif operation == "STORE_GLOBAL" or (
                operation == "STORE_DEREF" and argument in code.co_freevars
            ):
                uses[argument].add(_Use.ASSIGNED)
            elif isinstance(argument, CodeType):  # A comprehension is a part of its line.
                _note_uses(argument, uses, use if argument.co_name.startswith("<") else None)
            loaded = None


def _lines_of_side_effects(lines: dict[int, list[dis.Instruction]]) -> set[int]:
    """Return the lines of each ``raise``, and of each call whose result is dropped."""
    found: set[int] = set()
    for number, line in lines.items():
        is_with = any(one.opname == "WITH_EXCEPT_START" for one in line)
        if is_with or _names_in(line) & {"append", "extend", "update"}:
            continue
        for before, one in itertools.pairwise(line):
            is_dropped = one.opname == "POP_TOP" and before.opname.startswith(_ENDS_OF_CALLS)
            if is_dropped or one.opname == "RAISE_VARARGS":
                last = one.positions.end_lineno if one.positions else None
                found.update(range(number, (last or number) + 1))
    return found


def _use_in(line: list[dis.Instruction]) -> _Use:
    operations = {one.opname for one in line}
    if "open" in _names_in(line):  # Like a URL, the file is a place.
        return _Use.SIDE_EFFECT
    branches = any(operation.startswith("POP_JUMP") for operation in operations)
    is_test = branches and not operations & {"WITH_EXCEPT_START", "FOR_ITER"}
    return _Use.CONDITION if is_test else _Use.RESULT


def _names_in(line: list[dis.Instruction]) -> set[str]:
    return {one.argval for one in line if one.opcode in dis.hasname}


def _as_text(value: Any) -> str | None:
    """Spell a value that cannot change while the job runs, or return ``None`` for any other."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        if _TEXT_OF_A_PLACE.fullmatch(value):
            return None
        # A file's folder may have another path on another machine.
        is_path = re.fullmatch(r"/\S+", value)
        return ascii(os.path.basename(value.rstrip("/")) if is_path else value)
    if isinstance(value, tuple):
        return ascii([_as_text(item) for item in value])
    return ascii(value) if isinstance(value, bytes | int | float | None) else None
