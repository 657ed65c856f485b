"""The process-wide settings of well-known libraries."""

import sys
from typing import Any

MODULE_SETTINGS = {
    "PIL.Image": ("MAX_IMAGE_PIXELS",),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES", "MAXBLOCK"),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
}
ABSL = "absl.flags"


def is_setting(module: str, name: str) -> bool:
    """Tell whether a value travels. Of a library's, only those that are listed here do."""
    return module not in MODULE_SETTINGS or name in MODULE_SETTINGS[module]


def absl_flags() -> Any:
    """Return absl's registry of flags, if this process has one."""
    return getattr(sys.modules.get(ABSL), "FLAGS", None)


def parsed_flags() -> tuple[dict[str, Any], set[str]] | None:
    """Return the values of absl's flags, and the names of those that the script defines."""
    flags = absl_flags()
    if flags is None or not flags.is_parsed():
        return None
    by_module = flags.flags_by_module_dict()
    scripts = {one.name for name in (sys.argv[0], "__main__") for one in by_module.get(name, ())}
    return {name: flags[name].value for name in flags}, scripts


def set_flags(values: dict[str, Any], scripts: set[str]) -> None:
    """Set the flags that are defined by now, and take them out of ``values``."""
    if (flags := absl_flags()) is None:
        return
    for name in list(values):
        if name in scripts and name not in flags:  # The script's top level does not run here.
            sys.modules[ABSL].DEFINE_string(name, None, "Of the script.", allow_override=True)
        if name in flags and flags[name].value != (value := values.pop(name)):
            flags[name].value = value
    flags.mark_as_parsed()
