import asyncio
import contextlib
import threading

import pytest
from blockbuster import BlockBuster, blockbuster

from tests.support.server import Server

uvloop = pytest.importorskip("uvloop")


class MainLoopOnly:
    """Stands in for asyncio in blockbuster, so that the loader's own loop may block briefly."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    @staticmethod
    def get_running_loop():
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("Not the caller's loop.")
        return asyncio.get_running_loop()


@pytest.fixture(params=["asyncio", "uvloop"])
def run_unblocked(request, monkeypatch):
    """Return a runner for each kind of loop, on which any blocking call raises."""
    monkeypatch.setattr(blockbuster, "asyncio", MainLoopOnly())
    factory = uvloop.new_event_loop if request.param == "uvloop" else None

    def run(main):
        with contextlib.ExitStack() as stack:
            buster = BlockBuster()
            buster.activate()
            stack.callback(buster.deactivate)
            return stack.enter_context(asyncio.Runner(loop_factory=factory)).run(main())

    return run


@pytest.fixture
def served(tmp_path):
    with Server(tmp_path) as server:
        yield server, tmp_path / "numbers.npy"
