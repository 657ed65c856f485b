"""A node's type is tested only in its own file, so that a new step is one file."""

import ast
from pathlib import Path

import aioloader

ROOT = Path(aioloader.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")
}


def names_in(expressions):
    """Return the names in some expressions, such as ``A | b.C`` or ``(A, C)``."""
    parts = [part for expression in expressions for part in ast.walk(expression)]
    return {getattr(part, "id", None) or getattr(part, "attr", None) for part in parts} - {None}


def node_classes():
    """Return the file that defines each subclass of ``Node``."""
    classes = [
        (file, one)
        for file, tree in TREES.items()
        for one in ast.walk(tree)
        if isinstance(one, ast.ClassDef)
    ]
    homes, known = {"Node": "_data/node.py"}, 0
    while known < len(homes):
        known = len(homes)
        homes |= {one.name: file for file, one in classes if names_in(one.bases) & homes.keys()}
    return homes


def types_asked_for(tree):
    """Yield each name that ``isinstance``, ``issubclass`` or ``case`` tests for, and its line."""
    for code in ast.walk(tree):
        if isinstance(code, ast.Call) and names_in([code.func]) & {"isinstance", "issubclass"}:
            yield from ((name, code.lineno) for name in names_in(code.args[1:]))
        elif isinstance(code, ast.MatchClass):
            yield from ((name, code.lineno) for name in names_in([code.cls]))


def test_no_file_asks_for_the_type_of_another_files_node():
    homes = node_classes()
    uses = [
        (file, line, name)
        for file, tree in TREES.items()
        for name, line in types_asked_for(tree)
        if name in homes
    ]
    assert any(homes[name] == file for file, _, name in uses)  # The search does find them.
    foreign = [f"{file}:{line} {name}" for file, line, name in uses if homes[name] != file]
    assert not foreign, "Give Node a member or a trait instead."
