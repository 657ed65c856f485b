"""The data of the ``text`` workload, and the function that every contender tokenises it with."""

import functools
import itertools
import sysconfig
from importlib import metadata
from pathlib import Path

import numpy as np

LENGTH, BATCH, FILES = 1_024, 8, 8
END_OF_TEXT = 50_256
PAD = END_OF_TEXT + 1
"""No text gives this token, so fill can be told from data in any contender's batch."""

_DOCUMENT_LINES = 100
_GROUP_ROWS = 256


def documents():
    """Yield the standard library's source in pieces of about 4 kB, and then start again."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(root.rglob("*.py")) if "site-packages" not in path.parts]
    for path in itertools.cycle(paths):
        lines = path.read_text("utf-8", "replace").splitlines(keepends=True)
        for start in range(0, len(lines), _DOCUMENT_LINES):
            yield "".join(lines[start : start + _DOCUMENT_LINES])


def write_files(root, tokens):
    """Return a folder with the tokenizer, Parquet files, and how often they hold each token."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    folder = root / f"text-{tokens}"
    if (folder / "counts.npy").exists():
        return folder
    (folder / "files").mkdir(parents=True, exist_ok=True)
    Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))
    texts, counts, source = [], np.zeros(PAD, np.int64), documents()
    while counts.sum() < tokens:
        texts += (more := list(itertools.islice(source, 8 * FILES)))
        samples = [tokenize(folder, {"text": text}) for text in more]
        counts += np.bincount(np.concatenate([one["input_ids"] for one in samples]), minlength=PAD)
    for number in range(FILES):
        rows = pa.table({"text": texts[number::FILES]})
        pq.write_table(rows, folder / "files" / f"{number}.parquet", _GROUP_ROWS)
    np.save(folder / "counts.npy", counts)
    return folder


def has_new_tokenizers():
    """Tell whether ``tokenizers`` is 1.x, which gives the same ids many times as fast."""
    return not metadata.version("tokenizers").startswith("0.")


@functools.cache
def encoder(folder):
    """Return the quickest function from a text to its ids that the installed release offers."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if has_new_tokenizers():
        compiled = tokenizer.compile()
        return lambda text: np.from_dlpack(compiled.encode(text).ids_dlpack)
    return lambda text: np.array(tokenizer.encode_batch_fast([text])[0].ids, np.int32)


def tokenize(folder, sample):
    ids = encoder(folder)(sample["text"])
    return {"input_ids": np.concatenate([ids, [END_OF_TEXT]], dtype=np.int32)}


class InMemory:
    """The documents as a list, which each process reads whole at its first use."""

    def __init__(self, folder):
        self._folder = folder

    def __len__(self):
        return len(_samples(self._folder))

    def __getitem__(self, index):
        return _samples(self._folder)[index]


@functools.cache
def _samples(folder):
    import pyarrow.parquet as pq

    paths = sorted((folder / "files").glob("*.parquet"))
    return [sample for path in paths for sample in pq.ParquetFile(path).read().to_pylist()]
