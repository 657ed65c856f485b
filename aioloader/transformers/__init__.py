"""Makes transformers' ``Trainer`` load with ``aioloader.DataLoader``."""

from aioloader._base.extras import require as _require

_transformers = _require("transformers", extra="transformers", purpose="aioloader.transformers")
if not hasattr(_transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        "aioloader.transformers needs a later transformers, such as 5.27, than "
        f"{_transformers.__version__}. Upgrade it with `pip install -U transformers`."
    )

from aioloader.transformers._mixin import TrainerMixin  # noqa: E402

__all__ = ["TrainerMixin"]
