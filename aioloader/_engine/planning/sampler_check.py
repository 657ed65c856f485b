"""Noticing that a user's sampler has changed since a state was saved.

A position counts keys or batches, so it means the same only for a sampler that gives the same
ones. The state records the sampler's length, its ranks and a checksum of the keys delivered.
"""

import dataclasses
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.errors import StateError
from aioloader._data.keys import Keys
from aioloader._engine.planning.script_epochs import changing_epochs
from aioloader._order import State

_ADVICE = "Build the sampler as it was when the state was saved, or start without the state."
_RANK_NAMES = ("rank", "shard_id", "process_index")
_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "num_shards", "num_processes")


def accept_sampler(sampler: Any, state: State) -> State:
    """Return the state to go on from, or raise if the sampler's length or ranks have changed."""
    saved = _description_in(state)
    if saved is None or not _change(saved, _describe(sampler)):
        return state
    if state.position == saved.get("length"):
        return dataclasses.replace(state, done=True)
    if hasattr(sampler, "set_epoch"):  # Its length may depend on its epoch.
        with changing_epochs([sampler]):
            sampler.set_epoch(state.epoch)
    if error := _change(saved, _describe(sampler)):
        raise error
    return state


class SamplerRecord:
    """Keeps the checksum of the keys that a sampler has given since its epoch began."""

    def __init__(self, sampler: Any, start: State, *, batched: bool) -> None:
        self._sampler, self._batched = sampler, batched
        self._saved = _description_in(start)
        self._checksum = 0
        self._description: dict[str, Any] | None = None

    def add(self, keys: Keys) -> int:
        """Count one batch of keys in, and return the checksum so far."""
        self._checksum = checksum_of(keys, self._checksum)
        if self._batched:
            self._checksum = checksum_of([len(keys)], self._checksum)
        return self._checksum

    def verify_replay(self) -> None:
        """Raise ``StateError`` if the keys drawn again are not those of the loaded state."""
        saved = self._saved
        if saved is None or saved.get("checksum") in (None, self._checksum):
            return
        if saved.get("rank") == _place(self._sampler, _RANK_NAMES, "rank"):
            raise StateError(
                "The sampler does not repeat the keys that it gave before the state was saved, so "
                "samples would be skipped. Build it as it was, make its order follow from "
                "set_epoch, or give it state_dict() and load_state_dict()."
            )

    def describe_in(self, state_after: Callable[[], State], checksum: int) -> State:
        """Return a state with the sampler's description added, unless its epoch is over."""
        state = state_after()
        if state.done:
            return state
        has_own_state = "state" in (state.source or {})
        # len() may be costly, so only a program that saves states pays for it.
        if self._description is None:
            self._description = _describe(self._sampler)
            if has_own_state and self._saved:
                # Once it has loaded a state, a sampler may count only what is left.
                self._description["length"] = self._saved.get("length")
        # A sampler with a state of its own is not replayed, so its checksum could not be checked.
        described = {**self._description, "checksum": None if has_own_state else checksum}
        return dataclasses.replace(state, source={**(state.source or {}), "sampler": described})


def _description_in(state: State) -> dict[str, Any] | None:
    """Return what a state in mid-epoch says of its sampler. The first release wrote nothing."""
    described = state.source.get("sampler") if isinstance(state.source, dict) else None
    return described if isinstance(described, dict) and not state.done else None


def _describe(sampler: Any) -> dict[str, int | None]:
    """Return a sampler's length, rank and world size, with ``None`` for what is not known."""
    try:
        length = len(sampler)
    except (TypeError, NotImplementedError):
        length = None
    return {
        "length": length,
        "rank": _place(sampler, _RANK_NAMES, "rank"),
        "world_size": _place(sampler, _WORLD_SIZE_NAMES, "world_size"),
    }


def _place(sampler: Any, attributes: Sequence[str], name: str) -> int | None:
    """Ask the sampler, the one that it batches, ``torch.distributed`` and then the launcher."""
    for owner in (sampler, getattr(sampler, "sampler", None)):
        for attribute in attributes:
            if type(value := getattr(owner, attribute, None)) is int:
                return value
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return int(getattr(group, f"get_{name}")())
    text = os.environ.get(name.upper(), "")
    return int(text) if text.isdecimal() else None


def _change(saved: Mapping[str, Any], current: Mapping[str, Any]) -> StateError | None:
    """Return the error to raise if two results of ``_describe`` are of other samplers."""
    before, now = saved.get("length"), current["length"]
    same_rank = saved.get("rank") == current["rank"]
    # One rank's state is loaded on all, and the shares of two ranks may differ by one.
    if type(before) is int and now is not None and abs(before - now) > (not same_rank):
        return StateError(
            f"The state was saved in mid-epoch with a sampler of length {before}, but this "
            f"loader's has length {now}. {_ADVICE}"
        )
    before, now = saved.get("world_size"), current["world_size"]
    replay_will_tell = same_rank and saved.get("checksum") is not None
    if not replay_will_tell and before != now and None not in (before, now):
        return StateError(
            f"The state was saved in mid-epoch on {before} ranks, and a sampler of your own "
            f"cannot go on with {now}. {_ADVICE}"
        )
    return None


def checksum_of(keys: Iterable[Any], before: int) -> int:
    """Extend a checksum by some keys. How the keys are cut into calls makes no difference."""
    if isinstance(keys, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(keys, "<i8").data, before)
    return zlib.crc32(b"".join(map(_encoded, keys)), before)


def _encoded(key: Any) -> bytes:
    if isinstance(key, int | np.integer):
        return (int(key) % (1 << 64)).to_bytes(8, "little")
    if isinstance(key, str | bytes):
        return key.encode(errors="surrogatepass") if isinstance(key, str) else key
    if isinstance(key, tuple | list):
        return b"".join(map(_encoded, key))
    if hasattr(key, "tolist"):
        return _encoded(key.tolist())
    return b"?"  # Any other key may look different in another process.
