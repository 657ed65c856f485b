"""Compile the core. Run as a script, it builds the core in this checkout."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
"""Whether one build serves later versions too. Free-threaded Python has no stable ABI."""
_SUFFIX = ".abi3.so" if STABLE_ABI else sysconfig.get_config_var("EXT_SUFFIX")
MODULE = f"aioloader/_base/_core{_SUFFIX}"
_HERE = Path(__file__).resolve().parent
_SOURCES = ("gather.c", "guard.c", "integers.c", "module.c", "order.c")


def build(root: Path) -> Path:
    """Write the extension module below ``root`` with ``$CC``, and return its path."""
    target = root / MODULE
    target.parent.mkdir(parents=True, exist_ok=True)
    command = [
        *shlex.split(os.environ.get("CC") or "cc"),
        *("-std=c11", "-O3", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
        *shlex.split(os.environ.get("CFLAGS", "")),
        f"-I{sysconfig.get_path('include')}",
        *(str(_HERE / source) for source in _SOURCES),
    ]
    # A running program may have the old file mapped, so it is replaced and not written over.
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        subprocess.run([*command, "-o", f"{folder}/core"], check=True)
        os.replace(f"{folder}/core", target)
    return target


if __name__ == "__main__":
    print(build(_HERE.parent))
