"""MindSpore's converters, such as ``ImageNetToMR``, under the key of ``set_enc_key``.

MindSpore's own ``FileWriter`` stores a whole set in plain text and encrypts it afterwards, so a
conversion that fails leaves the plain rows behind. While a key is set, they get ours instead.
"""

import sys
from typing import Any

from aioloader.mindspore._files import current_key
from aioloader.mindspore._writer import FileWriter


def obey_key(converter: type) -> None:
    """Change the writer that a converter makes, which it looks up in its module each time."""
    vars(sys.modules[converter.__module__])["FileWriter"] = _writer


def _writer(*arguments: Any, **options: Any) -> Any:
    if current_key() is None:
        return sys.modules["mindspore.mindrecord"].FileWriter(*arguments, **options)
    return FileWriter(*arguments, **options)
