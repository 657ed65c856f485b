"""The dataset over files of tokens."""

import numpy as np
import numpy.typing as npt

from aioloader._data.api import Dataset, dataset_over
from aioloader._data.sources import ReaderCall, SourceNode
from aioloader._engine.settings import whole_number
from aioloader._formats.tokens.files import TokenOptions
from aioloader._formats.tokens.source import TokenSource
from aioloader._readers.files import Options, source_arguments
from aioloader._storage.cache.api import Cache
from aioloader._storage.protocol import Files


def read_tokens(
    files: Files,
    *,
    dtype: npt.DTypeLike | None = None,
    length: int | None = None,
    overlap: int = 0,
    offset: int = 0,
    cache: Cache | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Read flat files of tokens, raw or ``.npy``. A sample is ``{"input_ids": int64 array}``.

    Args:
        files: A path or URL, a list, a glob or a range such as ``{000..127}``.
        dtype: How the tokens are stored. A ``.npy`` or llm.c header, or a Megatron ``.idx``,
            also says it, and must agree.
        length: Row ``i`` of a file is its tokens ``i * length`` to ``(i + 1) * length + overlap``,
            and a shorter tail is left out. With ``None``, the samples are the documents that
            the Megatron ``.idx`` beside each file lists.
        overlap: Tokens that a row shares with the next. With 1, it holds inputs and targets.
        offset: Bytes of header before each file's first token, unless it is one of those.
    """
    options = TokenOptions(
        None if dtype is None else np.dtype(dtype),
        None if length is None else whole_number("length", length, 1),
        whole_number("overlap", overlap, 0),
        whole_number("offset", offset, 0),
    )
    if options.dtype is not None and options.dtype.kind not in "iu":
        raise ValueError(f'dtype must be a type of integer, such as "uint16", not {options.dtype}.')
    if options.overlap and options.length is None:
        raise ValueError("overlap needs length: documents do not overlap.")
    paths, _, storage = source_arguments(files, None, cache, storage_options)
    arguments = {**options._asdict(), "dtype": None if dtype is None else str(options.dtype)}
    given = {name: value for name, value in arguments.items() if value}
    source = TokenSource(paths, storage, options)
    call = ReaderCall("read_tokens", paths, given)
    return dataset_over(SourceNode(source, call, storage=storage))
