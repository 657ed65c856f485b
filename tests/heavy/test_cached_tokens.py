"""A tokenizer's settings are part of a cache's key, wherever its library is installed."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from aioloader._base.fingerprint import fingerprint
from tests.caching.kit import entries, write_shards
from tests.promises.kit import output_of

CHANGES = {
    "split_special_tokens": lambda one: setattr(one, "split_special_tokens", True),
    "add_eos_token": lambda one: setattr(one, "add_eos_token", True),
    "normalizer": lambda one: setattr(
        one.backend_tokenizer, "normalizer", tokenizers.normalizers.Lowercase()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_changes_the_fingerprint_and_a_call_does_not(change):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    before = fingerprint(tokenizer)
    tokenizer("Some text.", truncation=True, max_length=2, split_special_tokens=True)
    assert fingerprint(tokenizer) == before
    CHANGES[change](tokenizer)
    assert fingerprint(tokenizer) != before


def test_a_compiled_library_that_was_copied_onto_the_path_finds_its_cache(tmp_path):
    shutil.copytree(Path(tokenizers.__file__).parent, tmp_path / "path" / "tokenizers")
    write_shards(tmp_path, [0])
    source = """
        import aioloader as al, tokenizers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "1": 7}, "?"))
        data = al.read_jsonl("0.jsonl").map(lambda row: words.encode(str(row["n"])).ids)
        print(data.cache("cache")[1], "/path/" in tokenizers.__file__)
    """
    for _ in range(2):
        assert output_of(tmp_path, source, PYTHONPATH=str(tmp_path / "path")) == "[7] True\n"
    assert len(entries(tmp_path)) == 1
