"""Starting and ending the worker processes of a torch loader."""

import contextlib
import multiprocessing
import os
import sys
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from aioloader._base.errors import WorkerError
from aioloader._data.iterables import is_stateful
from aioloader._workers import Backend, JobResult, Program, WorkerLost, pool_can_run
from aioloader._workers.choice import choose_backend
from aioloader._workers.processes.arena import Arena
from aioloader._workers.processes.pool import Launcher, ProcessPool
from aioloader.torch._program import TorchProgram
from aioloader.torch._script import refuse_if_rerunning, script_to_rerun

if sys.platform == "linux":
    from aioloader._workers.processes.forking import ForkLauncher
    from aioloader._workers.processes.spawning import SpawnLauncher


class WorkerDied(WorkerError, RuntimeError):
    """A ``WorkerError`` that is also a ``RuntimeError``, which scripts written for torch catch."""


class Arenas:
    """Keeps an ended pool's shared memory, so that the next epoch's workers find it ready."""

    def __init__(self) -> None:
        self._spare: list[Arena] = []
        self._pid = os.getpid()
        weakref.finalize(self, _close_all, self._spare, self._pid).atexit = False

    def take(self) -> Arena:
        return self._spare.pop() if self._spare and self._pid == os.getpid() else Arena()

    def keep(self, arena: Arena) -> None:
        self._spare.append(arena)


def _close_all(arenas: list[Arena], pid: int) -> None:
    while arenas and pid == os.getpid():  # A fork would discard its parent's pages.
        arenas.pop().close()


class TorchBackend:
    """The ``Backend`` of a torch loader. It replaces no worker whose dataset has a state."""

    elsewhere = False
    fork = None  # Its constructor has forked already.

    def __init__(
        self,
        program: TorchProgram,
        size: int,
        context: Any,
        arenas: Arenas,
    ) -> None:
        refuse_if_rerunning()
        self.size = size
        self._has_own_state = program.reader.streams or is_stateful(program.reader.dataset)
        self._closing = contextlib.ExitStack()
        if pool_can_run():
            self._backend = self._pool(program, context, arenas)
        else:
            _rerun_script_unless_forked(program, context)
            self._backend = choose_backend(size, None, None, start_method="spawn")
            self._closing.callback(self._backend.close)

    @property
    def restarts(self) -> int:
        return self._backend.restarts

    def warm(self) -> None:
        self._backend.warm()

    async def load(self, program: Program) -> None:
        await self._backend.load(program)

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if self._has_own_state and self.restarts:
            raise _state_lost("ended")
        try:
            return await self._backend.run(tasks, worker_id=worker_id, retry=retry)
        except WorkerLost as lost:
            if self._has_own_state:
                raise _state_lost(lost.cause) from None
            raise

    def unload(self) -> None:
        self._backend.unload()

    def close(self) -> None:
        self._closing.close()

    def _pool(self, program: TorchProgram, context: Any, arenas: Arenas) -> Backend:
        launcher: Launcher = ForkLauncher()
        if _starts_fresh(program, context):
            _rerun_script_unless_forked(program, context)
            launcher = SpawnLauncher(program)
        arena = arenas.take()
        self._closing.callback(arenas.keep, arena)
        pool = ProcessPool(self.size, launcher, arena, timeout=None, keeps_transport=True)
        if pool.fork is not None:
            pool.fork(program)
        self._closing.callback(pool.close)
        return pool


def _state_lost(cause: str) -> WorkerDied:
    return WorkerDied(
        f"A DataLoader worker exited unexpectedly: it {cause}. The position or own state of its "
        "dataset is lost, so it cannot be replaced. Iterate again, load a saved state, or use a "
        "map-style dataset with no state."
    )


def _start_method(context: Any) -> str:
    return (context or multiprocessing).get_start_method(allow_none=True) or "fork"


def _rerun_script_unless_forked(program: TorchProgram, context: Any) -> None:
    """Have the workers run the script's top level where the user has asked torch to spawn them."""
    if _start_method(context) != "fork":
        program.script = script_to_rerun()


def _starts_fresh(program: TorchProgram, context: Any) -> bool:
    """Tell whether the workers come from a new interpreter, and not from a fork of this one."""
    if (method := _start_method(context)) == "fork":
        return False
    try:
        _PickleProbe(types.SimpleNamespace(write=len)).dump(program)
    except Exception as error:
        warnings.warn(
            f"The dataset cannot be copied to a new interpreter ({error}), so the workers are "
            f"forked, although the start method is {method!r}.",
            stacklevel=2,
        )
        return False
    return True


class _PickleProbe(cloudpickle.Pickler):  # type: ignore[misc]
    """Finds out whether something pickles, skipping its bulk."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            if value.is_cpu and value.is_shared():  # type: ignore[no-untyped-call]
                raise TypeError("it holds a tensor in shared memory")
            return tuple, ()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return tuple, ()
        return super().reducer_override(value)
