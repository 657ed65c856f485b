"""Every public name and signature is kept, so a change here must only ever add.

After adding one, run ``python -m tests.test_public_api`` to write the list again.
"""

import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import aioloader as al
from aioloader.mindspore._iterators import RowIterator
from tests.support.wheels import needs_vision

PINNED = Path(__file__).parent / "golden" / "public-api.txt"
MODULES = ["aioloader", "aioloader.mindspore", "aioloader.vision"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif inspect.isclass(value):
        yield name
        ours = [base for base in value.__mro__ if base.__module__.startswith("aioloader")]
        members = {
            member for base in ours for member in (*vars(base), *inspect.get_annotations(base))
        }
        for member in sorted(members):
            if member == "__init__" or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))
    else:
        is_function = inspect.isroutine(value) and callable(value)  # A cached property is not.
        yield name + (signature(value) if is_function else "")


def public_api():
    roots = {name: importlib.import_module(name) for name in MODULES}
    roots["aioloader.DataLoader.stats()"] = type(al.DataLoader([]).stats())
    with al.DataLoader([]) as loader:
        roots["iter(aioloader.DataLoader)"] = type(iter(loader))
    roots["iter(aioloader.mindspore.Dataset)"] = RowIterator
    lines = [line for name, root in roots.items() for line in describe(name, root)]
    return [line for line in lines if not re.match(r"iter\(.*__init__", line)]


@needs_vision
def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINNED.read_text().splitlines()


def test_importing_loads_no_extra():
    code = "import sys, aioloader; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "aioloader._loader" in loaded
    assert not loaded & {"cryptography", "obstore", "pyarrow", "torch", "tqdm"}
    assert "aioloader._data.cache" not in loaded


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
