"""Names that this package leaves to MindSpore itself, which is imported when one is first used."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aioloader.mindspore._draws import kept_globals

T = TypeVar("T")

RECORD_CONFIG = "mindspore.mindrecord.config"
_CONFIG = "mindspore.dataset.core.config"

_settings: dict[str, tuple[Any, ...]] = {}
"""The arguments of the last call to each setter of ``config``, and to ``set_enc_key``."""
_sharing = False


def forwarded(owner: str, name: str, modules: Sequence[str]) -> Any:
    """Return the attribute of the first of MindSpore's ``modules`` that has it."""
    missing = f"module {owner!r} has no attribute {name!r}"
    if name.startswith("_"):
        raise AttributeError(missing)
    if not sys.modules.get("mindspore") and importlib.util.find_spec("mindspore") is None:
        raise AttributeError(
            f"{missing} of its own. Other names come from MindSpore, which is not installed. "
            "Install it with `pip install mindspore`."
        )
    for module in map(importlib.import_module, modules):
        if hasattr(module, name):
            if name.endswith("Dataset"):
                _share_settings()
            return getattr(module, name)
    raise AttributeError(f"{missing}, and neither has {' or '.join(modules)}.")


def record_setting(setter: Callable[..., None], *arguments: Any) -> None:
    """Note a call to a setter, which MindSpore's own datasets must obey too."""
    _settings[setter.__name__] = arguments
    if _sharing:
        _pass_on(setter.__name__)


def last_setting(setter: Callable[..., None], default: T) -> T:
    """Return what a setter was last given, or else the default."""
    value: T = _settings.get(setter.__name__, (default,))[0]
    return value


def _share_settings() -> None:
    """Pass all settings on to MindSpore, from now on.

    This waits until the program uses one of its datasets, because a seed there freezes the draws
    of any transform that a user's function calls by itself.
    """
    global _sharing
    if _sharing:
        return
    _sharing = True
    with kept_globals():  # Its set_seed would start the program's random numbers over.
        for setter in _settings:
            _pass_on(setter)


def _pass_on(setter: str) -> None:
    module = sys.modules[RECORD_CONFIG if setter == "set_enc_key" else _CONFIG]
    getattr(module, setter)(*_settings[setter])
