"""Makes transformers' ``Trainer``, and TRL's trainers, load with ``aioloader.DataLoader``."""

from aioloader._base.libraries import require as _require
from aioloader.accelerate._checks import check_version as _check_version

for _package in ("transformers", "accelerate"):
    _require(_package, extra="transformers", purpose="aioloader.transformers")
    _check_version(_package)

from aioloader.transformers._mixin import TrainerMixin  # noqa: E402

__all__ = ["TrainerMixin"]
