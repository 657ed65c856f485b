"""Who runs in each race, and the settings among which each one's best is sought."""

from dataclasses import dataclass, replace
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
    copies: int = 1
    """Independent processes at once. Their rates add up."""
    share: float = 1.0
    """The part of the samples that each loads."""

    @property
    def kind(self) -> str:
        if self.module.endswith("_peer"):
            return "gathering peer" if self.candidates[0].get("gather") else "peer"
        return "reference" if self.module == "bare" else "ours"

    @property
    def missing(self) -> list[str]:
        # Looking for a module inside a missing package would raise, so the first one ends it.
        absent = (name for name in _PACKAGES.get(self.module, []) if not find_spec(name))
        return list(islice(absent, 1))


def _one(name, module, *candidates, **fields):
    return Contender(name, module, candidates or ({},), **fields)


OURS = _one("aioloader", "ours", {"workers": 2, "persistent": True})
_BARE = _one("no-loader", "bare")
_TORCH_0 = _one("torch-0", "torch_peer", {"workers": 0})
_TORCH_2 = _one("torch-2", "torch_peer", {"workers": 2, "persistent": True})
_INLINE = (_TORCH_0, _one("aioloader.torch-0", "torch_door", {"workers": 0}), _BARE)
_SPDL = _one(
    "SPDL", "spdl_peer", {"threads": 1}, {"threads": 2}, {"threads": 1, "thread_queue": True}
)

# "fresh" workers are started again for each epoch, which is torch's default and ours.
_POOLED = (
    _one("aioloader-fresh", "ours", {"workers": 2, "persistent": False}),
    _TORCH_2,
    _one("torch-2-fresh", "torch_peer", {"workers": 2}),
    _one("aioloader.torch-2-fresh", "torch_door", {"workers": 2}),
)
_ON_ARRAYS = (
    _one("MindDataset", "mindspore_peer", {"readers": 2}, {"readers": 1}),
    _one("torch", "torch_peer", *_TORCH_0.candidates, *_TORCH_2.candidates),
    _SPDL,
    _one("Grain", "grain_peer", {"threads": 0}, {"processes": 2}),
    # Here the user's own code takes a whole batch from the .npy at once, as the bare loop does.
    _one("torch-gather", "torch_peer", {"workers": 0, "gather": True}),
    _one("SPDL-gather", "spdl_peer", {"threads": 1, "gather": True}),
    _BARE,
)

CONTENDERS = {
    "rows": (OURS, _one("aioloader.mindspore", "mindspore_door", {"readers": 2}), *_ON_ARRAYS),
    "tokens": (OURS, *_ON_ARRAYS),
    "table": (OURS, _one("pyarrow", "pyarrow_peer", {"threads": False}, {"threads": True})),
    "jpeg": (
        OURS,
        _one("no-loader-2-cores", "bare", copies=2, share=0.5),
        _one("MindDataset", "mindspore_peer", {"readers": 1}, {"readers": 1, "processes": True}),
        *_POOLED,
        _one("SPDL", "spdl_peer", {"threads": 2}, {"threads": 3}),
        _one("Grain", "grain_peer", {"threads": 2}, {"processes": 2}),
        # A loop on one thread has no start-up to spread, and is slow here, so it runs for less.
        *(replace(one, share=0.25) for one in _INLINE),
    ),
    "photos": (
        OURS,
        _one("aioloader-Pillow", "ours", {"workers": 2, "persistent": True, "pillow": True}),
        _TORCH_2,
        _one("DALI", "dali_peer", {"threads": 2}, {"threads": 3}),
    ),
    "big": (
        OURS,
        *_POOLED,
        _one("SPDL", "spdl_peer", {"threads": 2}, {"threads": 3}),
        _one("Grain", "grain_peer", {"threads": 0}, {"threads": 2}),
        *_INLINE,
    ),
    "python": (
        OURS,
        *_POOLED,
        _SPDL,
        _one("Grain", "grain_peer", {"threads": 0}),
        *_INLINE,
    ),
    "remote": (
        OURS,
        _one("aioloader-no-sidecars", "ours", {"workers": 2, "sidecars": False}),
        _one("aioloader-stream", "ours", {"workers": 0, "sidecars": False, "stream": True}),
        _one("WebDataset-2", "webdataset_peer", {"workers": 2}),
        _one("WebDataset-16", "webdataset_peer", {"workers": 16}),
        # These return labels from the workers, which spares WebDataset the pipe for every JPEG.
        _one("aioloader-labels", "ours", {"workers": 2, "labels": True}),
        _one("aioloader-no-sidecars-labels", "ours", {"sidecars": False, "labels": True}),
        _one("WebDataset-2-labels", "webdataset_peer", {"workers": 2, "labels": True}),
        _one("WebDataset-16-labels", "webdataset_peer", {"workers": 16, "labels": True}),
    ),
}
