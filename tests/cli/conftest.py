from pathlib import Path
from typing import NamedTuple

import pytest

import aioloader as al
from aioloader._cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The one line with which a command has failed."""
        assert self.status != 0
        [line] = self.err.splitlines()
        assert line.startswith("aioloader: error: ")
        return line


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(al.__file__).parent.parent))
    monkeypatch.delenv("AIOLOADER_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def converted(run):
    """Convert, and return the columns that were written and the notes."""

    def converted(*arguments):
        result = run("convert", *arguments, "out.mindrecord", "--overwrite")
        assert result.status == 0, result.err
        data = al.read_mindrecord("out.mindrecord")
        rows = [data[index] for index in range(len(data))]
        return {name: [row[name] for row in rows] for name in rows[0]}, result.err

    return converted
