"""Under ``TrainerMixin``, a packed document gives the logits that it gives alone."""

import itertools

import accelerate
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

import aioloader as al
from aioloader.accelerate import eval_loader, train_loader
from aioloader.transformers._packing import PackedCollator
from tests.heavy.trainers.jobs import new_model, new_trainer, train

DOCUMENTS = [np.random.default_rng(size).integers(1, 32, size) for size in (5, 3, 4, 6, 2, 7)]
DATA = al.Subset([{"input_ids": one, "labels": one} for one in DOCUMENTS], range(6)).pack(10)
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


def as_one_document(row):
    return row | {"position_ids": np.arange(10)}


def test_a_model_that_ignores_the_boundaries_is_refused_unless_a_row_is_one_document(tmp_path):
    with pytest.raises(ValueError, match=r"would attend to each other.*BucketSampler.*np\.arange"):
        new_trainer(tmp_path, DATA, 2, new_model("bloom")).train()
    joined = DATA.map(as_one_document)
    assert len(train(tmp_path, joined, 2, new_model("bloom"), save_strategy="no")) == 4


def test_rows_that_have_lost_their_positions_are_refused(tmp_path):
    plain = DATA.map(lambda row: {name: row[name] for name in ("input_ids", "labels")})
    with pytest.raises(ValueError, match="lost their position_ids"):
        train(tmp_path, plain, 2, new_model())


HEADS = {"num_key_value_heads": 2, "head_dim": 8}
HYBRID = HEADS | {"num_hidden_layers": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3_5_text", HYBRID), ("mamba", {}), ("lfm2", HEADS | {"full_attn_idxs": []})],
)
def test_a_model_with_a_running_state_is_refused_in_16_bits(name, options, dtype, tmp_path):
    trainer = new_trainer(tmp_path, DATA, 2, new_model(name, **options).to(dtype), bf16=True)
    for run in (trainer.train, lambda: trainer.evaluate(DATA)):
        with pytest.raises(ValueError, match="would attend to each other"):
            run()


def test_a_weak_leak_is_found_in_16_bits(tmp_path):
    model = new_model().to(torch.bfloat16)
    model.get_input_embeddings().register_forward_hook(
        lambda module, tokens, embedded: embedded + 0.02 * embedded.roll(1, dims=1)
    )
    with pytest.raises(ValueError, match="does not find the documents' boundaries"):
        train(tmp_path, DATA, 2, model, bf16=True)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_rounding_in_16_bits_is_not_taken_for_a_leak(name, tmp_path):
    model = new_model(name, **HEADS).to(torch.bfloat16)
    assert len(train(tmp_path, DATA, 2, model, bf16=True, save_strategy="no")) == 4


def test_a_sharded_model_is_tried_once_the_trainer_has_wrapped_it(tmp_path):
    model = new_model("bloom")
    trainer = new_trainer(tmp_path, None, 2, model)
    trainer.is_fsdp_enabled, wrapped = True, []
    model.register_forward_pre_hook(lambda *_: wrapped.append(bool(trainer.accelerator._models)))
    with trainer.get_eval_dataloader(DATA) as loader:
        assert len(list(loader)) == 2
    with pytest.raises(ValueError, match="would attend to each other"):
        trainer.evaluate(DATA)
    assert wrapped == [True, True]


def test_a_documents_first_token_keeps_a_tag_of_its_own():
    tagged = [{"input_ids": one, "labels": one + 100} for one in DOCUMENTS]
    data = al.Subset(tagged, range(6)).pack(10)

    def tag_again(rows):  # A collator may also label the padding.
        batch = transformers.default_data_collator(rows)
        return batch | {"labels": batch["input_ids"] + 100}

    with al.DataLoader(
        data, 3, collate_fn=PackedCollator(tag_again, False), num_workers=0
    ) as loader:
        (batch,) = loader
    assert batch["labels"].flatten().tolist() == [*np.concatenate(DOCUMENTS) + 100, *[-100] * 3]


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = new_model()

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)


class WrapperWithPositions(Wrapper):
    def forward(self, input_ids, labels, position_ids):
        return self.inner(input_ids, labels=labels, position_ids=position_ids, use_cache=False)


class WrapperWithCache(Wrapper):
    def forward(self, input_ids, labels, position_ids, use_cache):
        assert use_cache is False
        return self.inner(input_ids, labels=labels, position_ids=position_ids, use_cache=False)


class WrapperWithKeywords(Wrapper):
    def forward(self, input_ids, labels, position_ids, **others):
        return self.inner(input_ids, labels=labels, position_ids=position_ids, **others)


def test_a_module_that_cannot_learn_the_boundaries_is_refused(tmp_path):
    with pytest.raises(ValueError, match="neither position_ids nor segment_ids"):
        train(tmp_path, DATA, 2, Wrapper())
    assert len(train(tmp_path, DATA.map(as_one_document), 2, Wrapper(), save_strategy="no")) == 4


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [WrapperWithPositions, WrapperWithCache, WrapperWithKeywords])
def test_a_module_gets_use_cache_only_if_it_can_take_it(kind, workers, tmp_path):
    options = {"dataloader_num_workers": workers, "save_strategy": "no", "num_train_epochs": 1}
    trainer = new_trainer(tmp_path, DATA, 2, kind(), **options)
    trainer.train()
    assert ["use_cache" in batch for batch in trainer.seen] == [
        kind is not WrapperWithPositions
    ] * 2
    assert trainer.evaluate(DATA)["eval_loss"] > 0


@pytest.mark.parametrize("new_loader", [train_loader, eval_loader])
def test_accelerates_batches_keep_the_documents_apart(new_loader):
    model = new_model()
    with new_loader(accelerate.Accelerator(cpu=True), DATA, 3, num_workers=0) as loader:
        (batch,) = loader
    alone = model(torch.from_numpy(DOCUMENTS[1])[None]).logits[0]
    torch.testing.assert_close(model(**batch).logits[0, 5:8], alone)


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
