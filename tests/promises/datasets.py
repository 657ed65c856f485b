"""Datasets that misbehave on cue. Workers import this module, so it imports little."""

import asyncio
import ctypes
import faulthandler
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np


class Trapped:
    """Each sample is its index. Reading one of ``at`` calls ``trap`` first."""

    def __init__(self, size, at, trap):
        self.size, self.at, self.trap = size, at, trap

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.at:
            self.trap()
        return index


class Logged:
    """Each sample is its index, and ``reads`` lists those that this process has read."""

    def __init__(self, size):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return index


class Blocks:
    """Each sample is ``nbytes`` of its index, repeated."""

    def __init__(self, size, nbytes):
        self.size, self.nbytes = size, nbytes

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.full(self.nbytes // 4, index, np.int32)


class Sweep:
    """One sample, which touches every page of ``items`` and is the id of its process."""

    def __init__(self, items, stride):
        self.items, self.stride = items, stride

    def __getitem__(self, index):
        assert all(self.items[:: self.stride])
        return os.getpid()


class Gated:
    """Each sample is its index. Those from ``first`` on await ``opened``."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    def __len__(self):
        return self.size

    async def __getitem__(self, index):
        if index >= self.first:
            self.reached.set()
            await self.opened.wait()
        return index


class Resumable:
    """A stream, or a sampler, that saves its own place."""

    def __init__(self, size):
        self.size, self.place, self.given = size, 0, []

    def __iter__(self):
        while self.place < self.size:
            self.given.append(self.place)
            self.place += 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Gate:
    """Holds whoever calls it, in any process, until it is opened."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def __call__(self):
        (self.folder / f"arrived-{os.getpid()}").touch()
        while not (self.folder / "open").exists():
            time.sleep(0.002)

    def arrivals(self):
        return {int(path.name.partition("-")[2]) for path in self.folder.glob("arrived-*")}

    def open(self):
        (self.folder / "open").touch()


class Once:
    """Calls ``action`` the first time that any process calls it."""

    def __init__(self, folder, action):
        self.marker, self.action = Path(folder) / "sprung", action

    def __call__(self):
        if not self.marker.exists():
            self.marker.touch()
            self.action()


class Picky(Exception):
    """Pickle cannot call this constructor, nor copy the lock."""

    def __init__(self, *, code):
        super().__init__(f"refused with code {code}")
        self.code, self.lock = code, threading.Lock()


def fail():
    raise KeyError("no such label")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def kill_fork_server():
    """Kill the process that forked this worker."""
    os.kill(os.getppid(), signal.SIGKILL)
    hang()


def hang():
    time.sleep(600)


def with_draw(sample, rng):
    return sample, int(rng.integers(1 << 62))


def with_global_draws(sample):
    return sample, random.getrandbits(62), int(np.random.randint(1 << 30))


def with_pid(sample):
    return sample, os.getpid()
