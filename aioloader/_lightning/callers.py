"""Finding the parts of Lightning that have called a loader, on the call stack."""

import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_FABRIC_PACKAGES = ("lightning.fabric.", "lightning_fabric.")
_LOWEST_VERSION = (2, 5, 0)


def is_called_from(function: str) -> bool:
    """Return whether Lightning's function of this name is among the callers."""
    return any(frame.f_code.co_name == function for frame in _frames())


def is_setting_epoch() -> bool:
    """Return whether Lightning is telling a sampler its epoch, which it does through Fabric."""
    return any(frame.f_code.co_name == "_set_sampler_epoch" for frame in _frames(_FABRIC_PACKAGES))


def calling_trainer() -> Any:
    """Return the trainer whose loop or method is the nearest caller, or ``None``."""
    for frame in _frames():
        owner: Any = frame.f_locals.get("self")
        if hasattr(owner, "fit_loop"):
            return owner
        if ".loops." in frame.f_globals["__name__"] and hasattr(owner, "trainer"):
            return owner.trainer
    return None


def receiving_trainer(loader: object) -> Any:
    """Return the trainer that is trying ``iter(loader)`` as it sets its data up, or ``None``.

    It does so once for each loader of each stage, before it asks for a length or a batch.
    """
    for frame in _frames():
        is_probe = frame.f_code.co_name == "_check_dataloader_iterable"
        if is_probe and frame.f_locals["dataloader"] is loader:
            return calling_trainer()
    return None


def is_evaluating() -> bool:
    """Return whether the nearest calling loop validates or tests."""
    modules = (frame.f_globals["__name__"] for frame in _frames())
    nearest = next((name for name in modules if ".loops." in name), "")
    return bool(nearest.endswith(".evaluation_loop"))


def training_on(loader: object) -> tuple[Any, int] | None:
    """Return the calling fit loop and the loader's place among its training loaders, if any."""
    for frame in _frames():
        if frame.f_globals["__name__"].endswith(".loops.fit_loop"):
            fit_loop = frame.f_locals.get("self")
            combined = getattr(fit_loop, "_combined_loader", None)
            for index, candidate in enumerate(getattr(combined, "flattened", ())):
                if candidate is loader:
                    return fit_loop, index
            return None
    return None


def is_fetching(fit_loop: Any) -> bool:
    """Return whether a fit loop itself wants batches, and not a hook or a validation inside it."""
    fetcher = fit_loop._data_fetcher
    return fetcher is not None and any(frame.f_locals.get("self") is fetcher for frame in _frames())


def refuse_old_version() -> None:
    """Raise ``ImportError`` if the caller is a Lightning whose loops cannot be followed."""
    frame = next(_frames(), None)
    if frame is None:
        return
    package = frame.f_globals["__name__"].partition(".")[0]
    version = sys.modules[package].__version__
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:3])
    if release < _LOWEST_VERSION:
        lowest = ".".join(map(str, _LOWEST_VERSION))
        raise ImportError(
            f"aioloader needs Lightning {lowest} or later, but this is {package} {version}, which "
            f"would repeat or lose batches after a resume. Upgrade {package}."
        )


def _frames(packages: tuple[str, ...] = _PACKAGES) -> Iterator[FrameType]:
    """Yield Lightning's frames, from the nearest outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(packages):
            yield frame
        frame = frame.f_back
