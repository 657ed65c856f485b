import asyncio
import contextlib
import threading

import pytest
from blockbuster import BlockBuster

from tests.support.server import Server

uvloop = pytest.importorskip("uvloop")


def join_sweeps():
    """Wait for caches that are being removed: ``rmtree`` fails if ``os.rmdir`` changes under it."""
    for thread in threading.enumerate():
        if thread.name == "aioloader-sweep":
            thread.join()


@pytest.fixture(params=["asyncio", "uvloop"])
def run_unblocked(request):
    """Return a runner for each kind of loop. A blocking call raises, on the loader's loop too."""
    factory = uvloop.new_event_loop if request.param == "uvloop" else None

    def run(main):
        with contextlib.ExitStack() as stack:
            buster = BlockBuster()
            buster.activate()
            stack.callback(buster.deactivate)
            stack.callback(join_sweeps)
            return stack.enter_context(asyncio.Runner(loop_factory=factory)).run(main())

    return run


@pytest.fixture
def served(tmp_path):
    with Server(tmp_path) as server:
        yield server, tmp_path / "numbers.npy"
