"""No module of the package imports itself by way of others, even from inside a function."""

import ast
import graphlib
from pathlib import Path

import pytest

import aioloader

ROOT = Path(aioloader.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_under(node):
    """Yield the modules that some code imports, but for those that only a type checker sees."""
    if isinstance(node, ast.Import):
        yield from (one.name for one in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "This test follows only absolute imports."
        for name in (f"{node.module}.{one.name}" for one in node.names):
            yield name if name in MODULES else node.module
    only_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if only_types else ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from imports_under(child)


@pytest.mark.slow
def test_imports_form_no_circle():
    graph = {
        module: MODULES.keys() & set(imports_under(ast.parse(path.read_bytes())))
        for module, path in MODULES.items()
    }
    assert list(imports_under(ast.parse("def late(): import aioloader"))) == ["aioloader"]
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError lists the circle.
