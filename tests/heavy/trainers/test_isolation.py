"""Under ``TrainerMixin``, a packed document gives the logits that it gives alone."""

import itertools

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

import aioloader as al
from aioloader.transformers._packing import PackedCollator
from tests.heavy.trainers.jobs import new_trainer

DOCUMENTS = [np.random.default_rng(size).integers(1, 32, size) for size in (5, 3, 4, 6, 2, 7)]
DATA = al.Subset([{"input_ids": one, "labels": one} for one in DOCUMENTS], range(6)).pack(10)
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>")),
    pad_token="<pad>",
)
COLLATORS = {
    "default": None,
    "the default with a tokenizer": transformers.DataCollatorWithPadding(TOKENIZER),
    "causal": transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
}

pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")


def new_model(name="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, intermediate_size=16, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("name", "collator"), [*(("llama", one) for one in COLLATORS), ("gpt2", "causal")]
)
def test_packed_documents_do_not_attend_to_each_other(name, collator, tmp_path):
    model, collator = new_model(name), COLLATORS[collator]
    trainer = new_trainer(tmp_path, DATA, 2, model, collator, use_cache=True, save_strategy="no")
    trainer.train()
    assert len(trainer.seen) == 4
    for batch in trainer.seen:
        assert "attention_mask" not in batch
        assert batch["use_cache"] is False
        assert np.array_equal(np.equal(batch["labels"], -100), np.equal(batch["position_ids"], 0))

    logits = trainer.predict(DATA).predictions.reshape(30, -1)
    tokens = torch.from_numpy(np.concatenate(DOCUMENTS))
    edges = sorted({0, 10, 20, *itertools.accumulate(map(len, DOCUMENTS))})
    for start, stop in itertools.pairwise(edges):
        alone = model(tokens[None, start:stop]).logits[0].detach()
        np.testing.assert_allclose(logits[start:stop], alone, atol=1e-5)


def test_a_model_that_ignores_the_boundaries_is_refused_unless_they_are_dropped(tmp_path):
    with pytest.raises(ValueError, match=r"lets the documents.*BucketSampler"):
        new_trainer(tmp_path, DATA, 2, new_model("bloom")).train()
    plain = DATA.map(lambda row: {name: row[name] for name in ("input_ids", "labels")})
    with pytest.warns(UserWarning, match="attend to each other"):
        new_trainer(tmp_path, plain, 2, new_model("bloom"), save_strategy="no").train()


def test_a_collator_that_pads_packed_rows_is_refused(tmp_path):
    collator = al.PadCollate(multiple_of=16)
    with pytest.raises(ValueError, match="neither pads nor cuts"):
        new_trainer(tmp_path, DATA, 2, new_model(), collator).train()


def test_flash_attention_gets_the_boundaries_of_all_rows():
    collator = PackedCollator(transformers.default_data_collator, flash=True)
    with al.DataLoader(DATA, 3, collate_fn=collator, num_workers=0) as loader:
        (batch,) = loader
    edges, longest = prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    for side, expected, most in zip("qk", edges, longest, strict=True):
        torch.testing.assert_close(batch[f"cu_seq_lens_{side}"], expected)
        assert batch[f"max_length_{side}"] == most == 7
