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
_HERE = Path(__file__).resolve().parent


def build(root: Path) -> list[Path]:
    """Write the extension modules below ``root`` with ``$CC``, and return their paths.

    The JPEG decoder is left out where libjpeg-turbo is not found.
    """
    folder = root / "aioloader" / "_base"
    folder.mkdir(parents=True, exist_ok=True)
    core, jpeg = folder / f"_core{_SUFFIX}", folder / f"_jpeg{_SUFFIX}"
    _compile(core, _HERE, [])
    try:
        _compile(jpeg, _HERE / "jpeg", ["-ljpeg"])
    except subprocess.CalledProcessError:
        print("Without libjpeg-turbo, a crop will decode its whole JPEG.", file=sys.stderr)
        jpeg.unlink(missing_ok=True)
        return [core]
    return [core, jpeg]


def _compile(target: Path, sources: Path, libraries: list[str]) -> None:
    """Compile one module from the C files in a folder."""
    command = [
        *shlex.split(os.environ.get("CC") or "cc"),
        *("-std=c11", "-O3", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
        *shlex.split(os.environ.get("CFLAGS", "")),
        f"-I{sysconfig.get_path('include')}",
        *(str(file) for file in sorted(sources.glob("*.c")) if file.name != "fuzz.c"),
        *libraries,
    ]
    # A running program may have the old file mapped, so it is replaced and not written over.
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        subprocess.run([*command, "-o", f"{folder}/module"], check=True)
        os.replace(f"{folder}/module", target)


if __name__ == "__main__":
    print(*build(_HERE.parent), sep="\n")
