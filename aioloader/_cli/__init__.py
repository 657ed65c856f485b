"""The ``aioloader`` command."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from aioloader._base.errors import AioloaderError
from aioloader._cli.arguments import parse
from aioloader._cli.terminal import explain, note, reporting

# A shell reports a command that a signal ended as 128 plus the signal's number.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        with reporting(), _unwinding_on_termination():
            arguments = parse(sys.argv[1:] if argv is None else argv)
            status: int = arguments.run(arguments)
            return status
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        note("interrupted")
        return _INTERRUPTED
    except (AioloaderError, OSError, ValueError, ImportError, NotImplementedError) as error:
        note(f"error: {explain(error)}")
        return 1


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Make ``kill`` and a closed terminal run our clean-up, unless they are being ignored."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, lambda received, _: sys.exit(128 + received))
                    restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _discard_output() -> None:
    """Send output to the null device, or the flush at exit would complain of the closed pipe."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
