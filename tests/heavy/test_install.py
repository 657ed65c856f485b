"""The package works outside the checkout, with its core dependencies alone."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.docs import ROOT


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("source", "compiler"), [("wheel", True), ("git", False)])
def test_an_installed_copy_runs_the_main_job(source, compiler, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if not compiler:
        monkeypatch.setenv("CC", "false")
    elif not shutil.which(os.environ.get("CC", "cc").split()[0]):
        pytest.skip("There is no C compiler.")
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("aioloader-*-cp311-abi3-*.whl")
        with zipfile.ZipFile(package) as wheel:
            names = [name for name in wheel.namelist() if ".dist-info/" not in name]
        assert all(name.startswith("aioloader/") for name in names)
        others = sorted(name for name in names if not name.endswith(".py"))
        if "aioloader/_base/_jpeg.abi3.so" in others:  # It depends on the machine's libraries.
            others.remove("aioloader/_base/_jpeg.abi3.so")
        assert others == ["aioloader/_base/_core.abi3.so", "aioloader/py.typed"]
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("This is not a git checkout.")
    run(python, "-m", "pip", "install", package, cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    assert "Bottleneck" in run(python, "examples/demo.py", cwd=tmp_path)
    assert "inspect" in run(python.with_name("aioloader"), "--help", cwd=tmp_path)
    assert list(tmp_path.glob("venv/lib/*/site-packages/aioloader/py.typed"))
    version = run(python.with_name("aioloader"), "--version", cwd=tmp_path)
    assert ("compiled core" if compiler else "NumPy core") in version
