"""Who runs in each race, and the settings among which each one's best is sought."""

from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from typing import Any

_PACKAGES = {
    "dali_peer": ["nvidia", "nvidia.dali"],
    "grain_peer": ["grain"],
    "mindspore_peer": ["mindspore"],
    "pyarrow_peer": ["pyarrow"],
    "spdl_peer": ["spdl"],
    "torch_door": ["torch", "aioloader.torch"],
    "torch_peer": ["torch"],
    "webdataset_peer": ["torch", "webdataset"],
}


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    """Its module in ``benchmarks.loaders``."""
    candidates: tuple[dict[str, Any], ...]

    @property
    def kind(self) -> str:
        if not self.module.endswith("_peer"):
            return "ours"
        return "gathering peer" if self.candidates[0].get("gather") else "peer"

    @property
    def missing(self) -> list[str]:
        # Looking for a module inside a missing package would raise, so the first one ends it.
        absent = (name for name in _PACKAGES.get(self.module, []) if not find_spec(name))
        return list(islice(absent, 1))


def _one(name, module, *candidates):
    return Contender(name, module, candidates or ({},))


OURS = _one("aioloader", "ours")
_NO_WORKERS, _KEPT_WORKERS = {"workers": 0}, {"workers": 2, "persistent": True}
# On small samples, torch's workers make it two to twelve times slower.
_TORCH = _one("torch", "torch_peer", _NO_WORKERS)
_POOLED_TORCH = _one("torch", "torch_peer", _KEPT_WORKERS)
_TORCH_DOOR = _one("aioloader.torch", "torch_door", _NO_WORKERS, _KEPT_WORKERS)
_SPDL = _one("SPDL", "spdl_peer", {"threads": 1, "thread_queue": True}, {"threads": 2})
_ON_ARRAYS = (
    _one("MindDataset", "mindspore_peer", {"readers": 2}),
    _TORCH,
    _SPDL,
    _one("Grain", "grain_peer", {"threads": 0}, {"processes": 2}),
    # Here the user's own code takes a whole batch from the .npy at once.
    _one("torch-gather", "torch_peer", {"workers": 0, "gather": True}),
)

CONTENDERS = {
    "rows": (OURS, _one("aioloader.mindspore", "mindspore_door", {"readers": 2}), *_ON_ARRAYS),
    "tokens": (OURS, *_ON_ARRAYS),
    "table": (OURS, _one("pyarrow", "pyarrow_peer", {"threads": False}, {"threads": True})),
    "jpeg": (
        OURS,
        _one("MindDataset", "mindspore_peer", {"readers": 1}),
        _POOLED_TORCH,
        _one("SPDL", "spdl_peer", {"threads": 2}),
        _one("Grain", "grain_peer", {"threads": 2}),
    ),
    "photos": (OURS, _POOLED_TORCH, _one("DALI", "dali_peer", {"threads": 2}, {"threads": 3})),
    "big": (
        OURS,
        _TORCH_DOOR,
        _one("torch", "torch_peer", _NO_WORKERS, _KEPT_WORKERS),
        _one("SPDL", "spdl_peer", {"threads": 2}, {"threads": 3}),
        _one("Grain", "grain_peer", {"threads": 2}),
    ),
    "python": (OURS, _TORCH_DOOR, _TORCH, _SPDL, _one("Grain", "grain_peer", {"threads": 0})),
    "remote": (
        OURS,
        _one("aioloader-no-sidecars", "ours", {"sidecars": False}),
        _one("aioloader-stream", "ours", {"sidecars": False, "stream": True}),
        _one("WebDataset", "webdataset_peer", {"workers": 16}),
        # Its workers return only the labels, which spares it the pipe for every JPEG.
        _one("WebDataset-labels", "webdataset_peer", {"workers": 16, "labels": True}),
    ),
}
