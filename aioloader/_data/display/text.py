"""A dataset's steps, written as the calls that made it. No file or user's dataset is touched."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from aioloader._base.errors import counted, function_name, printable
from aioloader._data.adapters import SubclassAdapter, UserDatasetAdapter
from aioloader._data.caching.node import CacheNode
from aioloader._data.composition import Composition, Mixture, Packed
from aioloader._data.files import FileNode, ReaderCall
from aioloader._data.filtering import FilterNode
from aioloader._data.maps import MapManyNode, MapNode
from aioloader._data.node import Node
from aioloader._data.routing import ConcatNode, SubsetNode
from aioloader._data.slicing import SliceNode
from aioloader._data.streams import Stream
from aioloader._data.user import ArrayNode
from aioloader._storage.patterns import is_remote
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.options import Options

_MOST_LISTED = 4


def dataset_repr(node: Node) -> str:
    """Return the steps, and the length if that is known without calling a user's code."""
    if not node.is_open:
        state = ", not open"
    elif any(isinstance(one, UserDatasetAdapter | SubclassAdapter) for one in node.walk()):
        state = ""
    else:
        state = f" of {counted(len(node), 'sample')}" if node.is_sized else ""
    return f"<Dataset{state}: {steps_of(node)}>"


def stream_repr(stream: Stream) -> str:
    source = _call(stream.call) if stream.call else _object(stream.iterable)
    steps = "".join(f".{kind}({function_name(fn)})" for kind, fn in stream.operations)
    return f"<IterableDataset: {source}{steps}>"


def steps_of(node: Node) -> str:
    match node:
        case FileNode(call=ReaderCall() as call):
            return _call(call)
        case ArrayNode():
            return f"ArrayDataset({_listed([array_type(one) for one in node.arrays])})"
        case UserDatasetAdapter() | SubclassAdapter():
            return _object(node.target)
        case MapNode():
            return steps_of(node.inner) + _map_call(node)
        case MapManyNode():
            return f"{steps_of(node.inner)}.map_many({function_name(node.fn)})"
        case CacheNode():
            folder = _location(node.cache.path) if node.shared else ""
            arguments = (folder + _keywords({"key": node.key})).removeprefix(", ")
            return f"{steps_of(node.inner)}.cache({arguments})"
        case FilterNode():
            return f"{steps_of(node.parts[0])}.filter({node.name})"
        case SliceNode(span=slice() as span):
            bounds = ("" if one is None else str(one) for one in (span.start, span.stop, span.step))
            return f"{steps_of(node.parts[0])}[{':'.join(bounds).removesuffix(':')}]"
        case SubsetNode():
            return f"Subset({steps_of(node.parts[0])}, <{counted(len(node), 'key')}>)"
        case ConcatNode():
            shown = [steps_of(part) for part in node.parts[:_MOST_LISTED]]
            return f"ConcatDataset([{_listed(shown, len(node.parts))}])"
    return f"{type(node).__name__}({', '.join(map(steps_of, node.parts))})"


def steps_of_rows(composition: Composition) -> str:
    """Return the steps of packed or mixed rows. A map after a mix shows on each of its sources."""
    if isinstance(composition, Mixture):
        sources = [f"{name!r}: {steps_of_rows(one)}" for name, one in composition.sources.items()]
        weights = [f"{name!r}: {weight:g}" for name, weight in composition.weights.items()]
        return f"mix({{{_listed(sources)}}}, {{{_listed(weights)}}})"
    if not isinstance(composition, Packed):
        return steps_of(composition)
    node, maps = composition.rows, ""
    while isinstance(node, MapNode):
        maps = _map_call(node) + maps
        node = node.inner
    options = composition.pack.options
    columns = options.columns.names and list(options.columns.names)
    given = {"columns": columns, "split": None if options.split else False, "pad": options.pad}
    weigh = "samples" if isinstance(composition.documents, Mixture) else None
    keywords = _keywords({**given, "weigh": weigh})
    return f"{steps_of_rows(composition.documents)}.pack({options.length}{keywords}){maps}"


def schema_of(node: Node) -> dict[str, str]:
    """Return the type of each column in words. It opens the files."""
    if isinstance(node, FileNode):
        node.open_blocking()
        return dict(node.schema)
    if not isinstance(node, SubsetNode | ConcatNode):
        raise AttributeError(
            f"{steps_of(node)} has no schema: only a reader knows one, and a map may change it. "
            "Look at a sample, or at the schema before the map."
        )
    first, *others = map(schema_of, node.parts)
    if any(other != first for other in others):
        raise AttributeError("These datasets have different schemas. Ask each of `.datasets`.")
    return first


def array_type(array: Any) -> str:
    """Return the dtype and shape of an array or a tensor: ``uint8[224, 224, 3]``."""
    return f"{array.dtype}{list(array.shape)}"


def _map_call(node: MapNode) -> str:
    return f".{'random_map' if node.random else 'map'}({function_name(node.fn)})"


def _call(call: ReaderCall) -> str:
    if isinstance(call.files, list):
        files = f"[{_listed(list(map(_location, call.files[:_MOST_LISTED])), len(call.files))}]"
    else:
        files = _location(call.files)
    return f"{call.name}({files}{_keywords(call.arguments)})"


def _keywords(arguments: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        return f"[{_listed(list(map(repr, value)))}]" if isinstance(value, list) else repr(value)

    return "".join(f", {name}={shown(one)}" for name, one in arguments.items() if one is not None)


def _location(location: Any) -> str:
    """Return a path or URL in quotes, without its password or its query, which may be a key."""
    if not isinstance(location, str | bytes | os.PathLike):
        return _object(location)
    text = os.fsdecode(location)
    try:
        return repr(Address.parse(text, Options(None)).name if is_remote(text) else text)
    except ValueError:  # Opening it will say what is wrong.
        return "<an invalid URL>"


def _object(target: Any) -> str:
    return f"<{printable(type(target).__name__)}>"


def _listed(items: Sequence[str], total: int | None = None) -> str:
    more = (len(items) if total is None else total) - _MOST_LISTED
    return ", ".join([*items[:_MOST_LISTED], *([f"<{more:,} more>"] if more > 0 else [])])
