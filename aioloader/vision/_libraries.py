"""The libraries of the ``vision`` extra. A missing one names all, so one install is enough."""

from functools import partial

from aioloader._base.libraries import require

_require = partial(
    require, extra="vision", purpose="aioloader.vision", install="cykooz-resizer pillow simplejpeg"
)

Image = _require("PIL.Image")
resizer = _require("cykooz_resizer")
simplejpeg = _require("simplejpeg")
