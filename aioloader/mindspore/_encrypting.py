"""MindSpore's converters, and ``save`` on its own datasets, under the key of ``set_enc_key``.

MindSpore stores a whole set in plain text and encrypts it afterwards, so a job that fails leaves
the plain rows behind. While a key is set, our writer takes its place.
"""

import functools
import sys
from typing import Any

from aioloader.mindspore._dataset import Dataset
from aioloader.mindspore._files import current_key
from aioloader.mindspore._foreign import ForeignNode
from aioloader.mindspore._forwarding import RECORD_CONFIG
from aioloader.mindspore._writer import FileWriter


def encrypt_conversions(converter: type) -> None:
    """Change the writer that a converter makes, which it looks up in its module each time."""
    vars(sys.modules[converter.__module__])["FileWriter"] = _writer


@functools.cache
def encrypt_saves() -> None:
    """Change ``save`` on the base class, since each step of a pipeline has a class of its own."""
    base = sys.modules["mindspore.dataset"].Dataset
    their_save = base.save

    @functools.wraps(their_save)
    def save(self: Any, *arguments: Any, **options: Any) -> None:
        if _ours_writes():
            Dataset(ForeignNode(self)).save(*arguments, **options)
        else:
            their_save(self, *arguments, **options)

    base.save = save


def _writer(*arguments: Any, **options: Any) -> Any:
    writer = FileWriter if _ours_writes() else sys.modules["mindspore.mindrecord"].FileWriter
    return writer(*arguments, **options)


def _ours_writes() -> bool:
    """Return whether a key is set, and the user has not given MindSpore a cipher of their own."""
    theirs = sys.modules[RECORD_CONFIG]
    has_own_cipher = theirs.ENC_KEY is not None and callable(theirs.ENC_MODE)
    return current_key() is not None and not has_own_cipher
