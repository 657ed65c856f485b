import asyncio
import contextlib

import pytest
from blockbuster import BlockBuster

from tests.support import leaks
from tests.support.server import Server

uvloop = pytest.importorskip("uvloop")


@pytest.fixture(params=["asyncio", "uvloop"])
def run_unblocked(request):
    """Return a runner for each kind of loop. A blocking call raises, on the loader's loop too."""
    factory = uvloop.new_event_loop if request.param == "uvloop" else None

    def run(main):
        with contextlib.ExitStack() as stack:
            buster = BlockBuster()
            buster.activate()
            stack.callback(buster.deactivate)
            # A thread may still be removing a cache, and fails if os.rmdir is restored under it.
            stack.callback(leaks.assert_released, leaks.holdings())
            return stack.enter_context(asyncio.Runner(loop_factory=factory)).run(main())

    return run


@pytest.fixture
def served(tmp_path):
    with Server(tmp_path) as server:
        yield server, tmp_path / "numbers.npy"
