"""Adds the compiled core to an installation, if it can be built."""

import runpy
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(f"{self.root}/native/build.py")
        self._scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        root = Path(self.root if editable else self._scratch.name)
        try:
            built = script["build"](root)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The core was not built, so NumPy will do its work: {error}")
            return
        if editable:
            return
        for module in built:
            build_data["force_include"][str(module)] = str(module.relative_to(root))
        build_data["pure_python"] = False
        if script["STABLE_ABI"]:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"cp311-abi3-{platform}"
        else:
            build_data["infer_tag"] = True

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
