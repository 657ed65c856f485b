"""Packing and caching with GPT-2's tokenizer, real text and models from transformers."""

import inspect
import json
import subprocess
import sys
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import aioloader as al

GPT2 = "openai-community/gpt2"
TEXTS = [text for text in inspect.getsource(textwrap).split("\n\n") if text]

RUN = """
import json, sys
import transformers
import aioloader as al

tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
change = sys.argv[1]
if change == "called":
    tokenizer("It keeps these settings.", truncation=True, max_length=3)
if change == "another":
    tokenizer.add_tokens([sys.argv[2]])

def tokenize(sample):
    with open("calls", "a") as calls:
        calls.write(".")
    return tokenizer(sample["text"], truncation=True, max_length=512)

rows = al.read_parquet("texts.parquet").map(tokenize).cache("tokens").pack(64)
with al.DataLoader(rows, 4, num_workers=int(change == "first")) as loader:
    print(json.dumps([batch["input_ids"].tolist() for batch in loader]))
"""


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture
def texts(tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "texts.parquet")
    return tmp_path / "texts.parquet"


def tiny_model(kind, attention, vocabulary):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocabulary, intermediate_size=32, initializer_range=0.3, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "attention", "split"),
    [("llama", "sdpa", True), ("llama", "eager", False), ("gpt2", "sdpa", False)],
)
def test_a_packed_document_has_the_logits_and_loss_that_it_has_alone(
    tokenizer, texts, kind, attention, split
):
    def tokenize(sample):
        encoded = tokenizer(sample["text"], truncation=True, max_length=40)
        return {**encoded, "labels": encoded["input_ids"]}

    rows = al.read_parquet(texts)[:9].map(tokenize).pack(96, split=split)
    with al.DataLoader(rows, 4, shuffle=True, num_workers=0, to_device="cpu") as loader:
        (batch,) = loader
    segments = batch.pop("segment_ids")
    assert segments.max() > 2
    assert segments.min() == 0
    model = tiny_model(kind, attention, len(tokenizer))
    packed = model(**batch)

    losses = targets = 0
    for row, ids in enumerate(batch["input_ids"]):
        for segment in range(1, segments[row].max() + 1):
            piece = segments[row] == segment
            alone = model(ids[piece][None], labels=ids[piece][None])
            torch.testing.assert_close(
                packed.logits[row, piece], alone.logits[0], rtol=0, atol=1e-4
            )
            losses += alone.loss.nan_to_num() * (piece.sum() - 1)
            targets += piece.sum() - 1
    torch.testing.assert_close(packed.loss, losses / targets)

    # The comparison can fail: with a mask or a cache, a row's documents attend to each other.
    for options in ({"attention_mask": segments > 0}, {"use_cache": True}):
        leaky = model(**batch | options)
        assert (leaky.logits - packed.logits)[segments > 1].abs().max() > 0.1


@pytest.mark.parametrize(
    "options",
    [{"to_device": "cpu", "num_workers": 1}, {"collate_fn": torch.utils.data.default_collate}],
    ids=["to_device", "collate_fn"],
)
def test_a_trained_model_gives_padded_and_packed_documents_their_own_loss(
    tokenizer, texts, options
):
    def tokenize(sample):
        ids = [*tokenizer.encode(sample["text"])[:31], tokenizer.eos_token_id]
        padded = ids + [tokenizer.eos_token_id] * (32 - len(ids))
        mask = [1] * len(ids) + [0] * (32 - len(ids))
        return {"input_ids": padded, "labels": padded, "attention_mask": mask}

    documents = al.read_parquet(texts)[:6].map(tokenize)
    with al.DataLoader(
        documents.pack(96, split=False), 4, **{"num_workers": 0} | options
    ) as loader:
        (batch,) = loader
    assert batch["use_cache"].shape == ()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.eval().requires_grad_(False)

    losses = targets = 0
    for number in range(len(documents)):
        sample = documents[number]
        ids = torch.tensor([sample["input_ids"][: sum(sample["attention_mask"])]])
        losses += model(ids, labels=ids).loss * (ids.numel() - 1)
        targets += ids.numel() - 1
    assert targets < 6 * 31, "Some documents have padding."
    torch.testing.assert_close(model(**batch).loss, losses / targets)
    assert model(**batch | {"use_cache": True}).loss > losses / targets + 0.1


@pytest.mark.timeout(600)
def test_a_tokenizer_that_was_called_is_no_miss_in_a_new_process_and_another_is(texts):
    def run(*arguments):
        (calls := texts.with_name("calls")).write_text("")
        command = [sys.executable, "-c", RUN, *arguments]
        done = subprocess.run(command, cwd=texts.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), len(calls.read_text()), done.stderr

    batches, calls, _ = run("first")
    assert calls >= len(TEXTS)

    again, calls, log = run("called")
    assert (again, calls) == (batches, 4 + 2)  # Four at open, and two of the block as a check.
    assert "cache" not in log

    # The log shows that it is the tokenizer's fingerprint that tells the two apart.
    other, calls, log = run("another", "break_on_hyphens")
    assert other != batches
    assert calls >= len(TEXTS)
    assert "none for these maps" in log
