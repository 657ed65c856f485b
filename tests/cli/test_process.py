"""The command as a process: in a pipe, on a terminal, and under signals."""

import contextlib
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import aioloader
from aioloader._base.native import CORE
from tests.cli.sets import write_jsonl
from tests.support.leaks import wait_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX terminals")


def start(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen(
        [sys.executable, "-m", "aioloader", *arguments],
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    )


@pytest.mark.slow
def test_a_closed_pipe_ends_the_command_quietly():
    write_jsonl("a.jsonl", [{"text": "a" * 90}] * 5000)
    with start("inspect", "a.jsonl", "--samples", "5000") as process:
        assert process.stdout.readline() == b"jsonl: 5,000 rows in 1 shard\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_terminal_gets_a_bar_and_stdout_stays_clean():
    import termios

    write_jsonl("a.jsonl", [{"a": 1}])
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with start("verify", "a.jsonl", stderr=terminal) as process, open(screen, "rb", 0) as output:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while data := output.read(4096):
                shown += data
        assert b"File 1 of 1:   0%" in shown
        assert process.stdout.read().decode().splitlines() == [
            f"ok   {Path('a.jsonl').absolute()}: 1 row",
            "Read 1 row of 1 file: no damage.",
        ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_conversion_leaves_the_folder_as_it_was(number):
    Path("a.csv").write_text("a b\n" + "1\n" * 50_000)
    Path("out").write_text("earlier")
    with start("convert", "a.csv", "out", "--overwrite") as process:
        assert b"is written as" in process.stderr.readline()
        wait_for(lambda: list(Path().glob(".out.writing/new/*")))
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
        assert process.wait() == 128 + number
    assert sorted(os.listdir()) == ["a.csv", "out"]
    assert Path("out").read_text() == "earlier"


@pytest.mark.slow
def test_the_demo_runs_with_no_extra():
    demo = Path(aioloader.__file__).parent.parent / "examples" / "demo.py"
    script = f"""
import asyncio, runpy, sys
sys.modules.update(dict.fromkeys(["PIL", "torch", "mindspore", "pyarrow", "obstore"]))
main = runpy.run_path({str(demo)!r})["main"]
main.__globals__["EPOCHS"] = 2
asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "2,048 samples in 32 batches" in output


def test_it_tells_its_version():
    with start("--version") as process:
        core = {"compiled": "compiled", "numpy": "NumPy"}[CORE]
        expected = f"aioloader {metadata.version('aioloader')} ({core} core)\n"
        assert process.communicate()[0].decode() == expected
