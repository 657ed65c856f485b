"""Carrying a thread's current GPU over to a thread of ours."""

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def on_current_device(function: Callable[P, T]) -> Callable[P, T]:
    """Return a function that runs, on any thread, with the device that is current on this one.

    torch and JAX keep the current device by thread, and a new thread starts on the first. There,
    ``batch.cuda()`` would go to GPU 0 on every rank.
    """
    scopes = _device_scopes()
    if not scopes:
        return function

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope())
            return function(*args, **kwargs)

    return call


def _device_scopes() -> list[Callable[[], AbstractContextManager[Any]]]:
    """Return what makes this thread's device current, for each library that has chosen one."""
    scopes: list[Callable[[], AbstractContextManager[Any]]] = []
    for name in ("torch.cuda", "torch.xpu"):
        backend = sys.modules.get(name)
        # Choosing a device starts the backend. Asking would start it too, which spoils a fork.
        if backend is not None and backend.is_initialized():
            scopes.append(functools.partial(backend.device, backend.current_device()))
    jax = sys.modules.get("jax")
    if jax is not None and jax.config.jax_default_device is not None:
        scopes.append(functools.partial(jax.default_device, jax.config.jax_default_device))
    return scopes
