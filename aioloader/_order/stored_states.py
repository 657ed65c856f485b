"""Writing a state as plain data, and reading back every version of that.

``torch.distributed.checkpoint`` saves every leaf of a nested dict under a key of its own, and
loads only the keys that a fresh state has. So a state has the same twelve keys for all data at
every position, and whatever else there is to say lies in one leaf, ``source``. They are the keys
of version 1, so that its plain checkpoints load that way too.
"""

import dataclasses
import functools
import json
import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from aioloader._base.errors import StateError
from aioloader._order.state import STREAM_ORDERS, State, damaged

VERSION = 4
"""Covers the fields of a state and every order that they can name."""

_PLAIN_KEYS = (
    "seed",
    "epoch",
    "order",
    "shard_by",
    "rows",
    "fingerprint",
    "world_size",
    "position",
    "resizes",
    "done",
)
_ADDED_IN_VERSION_2 = ("window", "stored", "grouping")
_WHOLE_CHECKPOINT = (
    "If torch.distributed.checkpoint loaded it, that left keys out. Convert the checkpoint with "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and pass the loader's part of "
    "that to load_state_dict."
)


def to_stored(state: State) -> dict[str, Any]:
    """Return plain data, which survives JSON unchanged if the users' own states in it do."""
    stored: dict[str, Any] = {"version": VERSION}
    rest = {}
    for field in dataclasses.fields(state):
        value = getattr(state, field.name)
        if field.name in _PLAIN_KEYS:
            stored[field.name] = _plain(value)
        elif value != field.default:
            rest[field.name] = _plain(value)
    # A user's own state may hold what JSON would change. A tuple is one leaf too, as text is.
    stored["source"] = json.dumps(rest, separators=(",", ":")) if survives_json(rest) else (rest,)
    return stored


def _plain(value: Any) -> Any:
    """Like ``msgspec.to_builtins``, which cannot leave a user's own state as it is."""
    if isinstance(value, msgspec.Struct):
        tag = value.__struct_config__.tag
        fields = {} if tag is None else {"kind": tag}
        for name, default in _defaults_of(type(value)):
            field = getattr(value, name)
            if name == "own" and field is not None:
                fields[name] = field
            elif field != default:
                fields[name] = _plain(field)
        return fields
    if isinstance(value, dict):
        return {name: _plain(one) for name, one in value.items()}
    if isinstance(value, tuple):
        return [_plain(one) for one in value]
    return str(value) if isinstance(value, str) else value  # A shuffle mode is a kind of text.


@functools.cache
def _defaults_of(kind: type[msgspec.Struct]) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in msgspec.structs.fields(kind)]


def from_stored(saved: object) -> State:
    """Rebuild a state, or raise ``StateError`` if no release's ``state_dict`` returned this."""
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
    for name in (*_PLAIN_KEYS, "source"):
        if name not in saved:
            raise StateError(f"The state is damaged: it has no {name!r}. Load an earlier one.")

    fields = _unpacked(saved["source"]) if version >= 3 else _fields_of_version_2(saved)
    fields |= {name: saved[name] for name in _PLAIN_KEYS}
    if version < 4:
        fields |= {**_cursor_of_version_3(fields), "filters_at_open": True}
    try:
        state = msgspec.convert(fields, State)
    except (msgspec.ValidationError, RecursionError) as error:
        raise StateError(f"The state is damaged: {error}. Load an earlier one.") from None
    state.check_progress()
    return state


def _unpacked(source: object) -> dict[str, Any]:
    try:
        held = [json.loads(source)] if isinstance(source, str) else source
    except (ValueError, RecursionError):
        raise damaged("source", source) from None
    match held:
        case [Mapping() as fields]:
            return dict(fields)
    raise damaged("source", source)


def _fields_of_version_2(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that later versions keep in ``source``. Version 1 lacks three of them."""
    version = saved["version"]
    added = _ADDED_IN_VERSION_2 if version == 2 else ()
    if not all(name in saved for name in added) or isinstance(saved["source"], str | tuple):
        raise StateError(f"The state has version {version}, but is not whole. {_WHOLE_CHECKPOINT}")
    return {"source": saved["source"], "fills": True, **{name: saved[name] for name in added}}


def _cursor_of_version_3(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that stand for ``source`` of versions 1 to 3.

    For packs and mixes that was a cursor's state already. For a stream or a sampler it was a
    dict, with the iterable's own state, the items ``read`` ahead of a filter, and more.
    """
    source = fields.get("source")
    if fields["order"] not in ("stream", "sampler"):
        return {"cursor": source}
    if not isinstance(source, dict | None):
        raise damaged("source", source)
    source = source or {}

    is_in_mid_epoch = bool(fields["position"]) and not fields["done"]
    stream = {
        "kind": "stream",
        "epoch": fields["epoch"],
        "position": source.get("read", fields["position"]) if is_in_mid_epoch else 0,
        "own": {"state": source["state"]} if "state" in source else None,
        "before": source.get("before", 0 if is_in_mid_epoch else None),
        "sampler": source.get("sampler"),
    }
    migrated: dict[str, Any] = {"cursor": stream}
    if fields["order"] == "stream":
        # The files' identity and order now belong to their cursor, which may be in a mix.
        stream["identity"], migrated["identity"] = fields.get("identity"), None
        for mode, words in STREAM_ORDERS.items():
            if str(fields["fingerprint"]).endswith(words):
                stream["order"] = mode
    if is_in_mid_epoch and "read" in source:
        migrated["cursor"] = {"kind": "blocks", "inner": stream, "count": fields["position"]}
    if "rank" in source:
        migrated["owner"] = source["rank"], source.get("ranks", 1)
    return migrated


def survives_json(value: Any) -> bool:
    """Tell whether a value comes back from JSON as it is, with the same types."""
    if type(value) is dict:
        return all(type(key) is str and survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(survives_json, value))
    return value is None or type(value) in (str, int, float, bool)
