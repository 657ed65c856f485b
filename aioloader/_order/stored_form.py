"""The stored form of a state, in each of its versions.

``torch.distributed.checkpoint`` saves every leaf of a nested dict under a key of its own, and
loads only the keys that a fresh state has. So version 3 has the same twelve keys for all data at
every position, and whatever else there is to say lies in one leaf, ``source``. They are the keys
of version 1, so that its plain checkpoints load that way too.
"""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from aioloader._base.errors import StateError

VERSION = 3
"""Covers the fields of a state and every order that they can name."""

_PLAIN_KEYS = (
    *("seed", "epoch", "order", "shard_by", "rows", "fingerprint"),
    *("world_size", "position", "resizes", "done"),
)
_ADDED_IN_VERSION_2 = ("window", "stored", "grouping")
_BEFORE_VERSION_3 = {"identity": None, "fills": True}
_IN_SOURCE = {**dict.fromkeys([*_ADDED_IN_VERSION_2, "identity", "source"]), "fills": False}
"""The fields that version 3 keeps in ``source``, unless they have these values."""
_WHOLE_CHECKPOINT = (
    "If torch.distributed.checkpoint loaded it, that left keys out. Convert the checkpoint with "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and pass the loader's part of "
    "that to load_state_dict."
)


def to_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored form of a state's fields."""
    rest = {
        name: values[name] for name, default in _IN_SOURCE.items() if values[name] is not default
    }
    # A user's own state may hold what JSON would change. A tuple is one leaf too, as text is.
    source = json.dumps(rest, separators=(",", ":")) if survives_json(rest) else (rest,)
    return {"version": VERSION, **{name: values[name] for name in _PLAIN_KEYS}, "source": source}


def from_stored(saved: object) -> Mapping[str, Any]:
    """Return the fields of a stored state of any version, with their values still unchecked."""
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise StateError(
            f"{reprlib.repr(saved)} is not a loader's state. "
            "Pass what an aioloader DataLoader's state_dict() returned."
        )
    version = saved["version"]
    if type(version) is not int or not 1 <= version <= VERSION:
        raise StateError(
            f"The state has version {reprlib.repr(version)}, and this aioloader reads "
            f"up to version {VERSION}. Load it with the aioloader that saved it."
        )
    if version == VERSION:
        plain = {name: saved[name] for name in _PLAIN_KEYS if name in saved}
        return {**_IN_SOURCE, **_unpacked(saved.get("source")), **plain}
    lacks_keys = version == 2 and not all(name in saved for name in _ADDED_IN_VERSION_2)
    if lacks_keys or isinstance(saved.get("source"), str | tuple):
        raise StateError(f"The state has version {version}, but is not whole. {_WHOLE_CHECKPOINT}")
    absent = dict.fromkeys(_ADDED_IN_VERSION_2 if version == 1 else ())
    return {**saved, **absent, **_BEFORE_VERSION_3}


def damaged(name: str, value: object) -> StateError:
    return StateError(
        f"The state is damaged: {name!r} cannot be {reprlib.repr(value)}. Load an earlier one."
    )


def _unpacked(source: object) -> Mapping[str, Any]:
    try:
        held = [json.loads(source)] if isinstance(source, str) else source
    except (ValueError, RecursionError):
        raise damaged("source", source) from None
    match held:
        case [Mapping() as fields]:
            return fields
    raise damaged("source", source)


def survives_json(value: Any) -> bool:
    """Tell whether a value comes back from JSON as it is, with the same types."""
    if type(value) is dict:
        return all(type(key) is str and survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(survives_json, value))
    return value is None or type(value) in (str, int, float, bool)
