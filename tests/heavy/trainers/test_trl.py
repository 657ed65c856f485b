"""TRL's trainers learn from our datasets what they learn from Hugging Face's."""

import collections
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
import trl

import aioloader as al
from aioloader.transformers import TrainerMixin
from tests.heavy.trainers.jobs import new_model

WORDS = ["<pad>", "<end>", "user", "assistant", *(f"{c}{n}" for c in "qax" for n in range(8))]
CHAT_TEMPLATE = (
    "{% for one in messages %}{{ one.role }} {% if one.role == 'assistant' %}{% generation %}"
    "{{ one.content }} <end>{% endgeneration %}{% else %}{{ one.content }}{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)

PAIRS = [{"prompt": f"q{n} " * (1 + n % 4), "completion": f"a{n} " * (1 + n % 3)} for n in range(8)]
TEXTS = [{"text": f"x{n} " * (2 + n % 3)} for n in range(8)]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": pair["prompt"]},
            {"role": "assistant", "content": pair["completion"]},
        ]
    }
    for pair in PAIRS
]
CHOICES = [{"prompt": f"q{n} " * (1 + n), "chosen": f"a{n}", "rejected": "x0"} for n in range(8)]
MASKED = [
    {"input_ids": [4 + n] * 3 + [12 + n] * 2, "completion_mask": [0, 0, 0, 1, 1]} for n in range(8)
]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def new_tokenizer():
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="user"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": CHAT_TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


class Recording:
    def training_step(self, model, inputs, *rest):
        self.seen.append({name: np.asarray(one).tolist() for name, one in inputs.items()})
        return super().training_step(model, inputs, *rest)


def new_trainer(folder, data, kind="SFT", *, mixin=True, given=None, **options):
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    usual |= {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    usual |= {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    usual |= {"dataloader_pin_memory": False}
    bases = (Recording, *[TrainerMixin] * mixin, getattr(trl, f"{kind}Trainer"))
    given = {"ref_model": new_model()} | (given or {}) if kind == "DPO" else given or {}
    trainer = type(kind, bases, {})(
        new_model(),
        args=getattr(trl, f"{kind}Config")(folder, **usual | options),
        train_dataset=data,
        processing_class=new_tokenizer(),
        **given,
    )
    trainer.seen = []
    return trainer


def train(*arguments, resume=None, **options):
    trainer = new_trainer(*arguments, **options)
    trainer.train(resume)
    return trainer.seen


def ours(samples):
    return al.Subset(samples, range(len(samples)))


def trained_on(batches):
    labels = (label for batch in batches for row in batch["labels"] for label in row[1:])
    return collections.Counter(label for label in labels if label != -100)


def assert_keeps_documents_apart(batches, length):
    for batch in batches:
        assert "attention_mask" not in batch
        assert np.shape(batch["input_ids"])[1] == length
        starts = np.equal(batch["position_ids"], 0)
        assert (np.asarray(batch["labels"])[starts] == -100).all()
    assert any(np.equal(batch["position_ids"], 0)[:, 1:].any() for batch in batches)


@pytest.mark.parametrize(
    ("kind", "samples", "options"),
    [
        ("SFT", PAIRS, {}),
        ("SFT", PAIRS, {"max_length": 3}),
        ("SFT", PAIRS, {"completion_only_loss": False, "padding_free": True, "max_length": None}),
        ("SFT", TEXTS, {"max_length": 3, "truncation_mode": "keep_end"}),
        ("SFT", TEXTS, {"given": {"formatting_func": lambda sample: sample["text"] * 2}}),
        ("SFT", CHATS, {"assistant_only_loss": True}),
        ("DPO", CHOICES, {"max_length": 6}),
    ],
)
def test_batches_and_losses_are_those_of_trls_own_loading(kind, samples, options, tmp_path):
    pq.write_table(pa.Table.from_pylist(samples), tmp_path / "data.parquet")
    runs = []
    for data in (datasets.Dataset.from_list(samples), al.read_parquet(tmp_path / "data.parquet")):
        trainer = new_trainer(tmp_path, data, kind, mixin=bool(runs), **options)
        trainer.train()
        runs.append((trainer.seen, trainer.evaluate(data)["eval_loss"]))
    (expected, expected_loss), (batches, loss) = runs
    assert batches == expected != []
    assert loss == pytest.approx(expected_loss)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_tokenize_a_stream(start, tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in PAIRS))
    stream = al.read_jsonl(tmp_path / "data.jsonl", stream=True)
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": start}
    batches = train(tmp_path, stream, max_steps=4, max_length=None, **workers)
    assert batches == train(tmp_path, datasets.Dataset.from_list(PAIRS), mixin=False)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_checkpoint_resumes_in_mid_epoch(kind, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 3, "train_sampling_strategy": "random"}
    arguments = tmp_path, {"SFT": PAIRS, "DPO": CHOICES}[kind], kind
    unbroken = train(*arguments, num_train_epochs=2, **options)
    resume = str(tmp_path / "checkpoint-3")
    assert train(*arguments, num_train_epochs=2, resume=resume, **options) == unbroken[3:]


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_a_mask_keeps_the_prompt_out_of_the_loss(mask, packs, skips, tmp_path):
    def stored(sample):
        flags = [bool(bit) for bit in sample["completion_mask"]]
        return {"input_ids": np.uint16(sample["input_ids"]), mask: flags}

    data = ours(MASKED).map(stored)
    options = {"dataset_kwargs": {"skip_prepare_dataset": skips}, "pad_to_multiple_of": 8}
    batches = train(tmp_path, data.pack(11, split=False) if packs else data, **options)
    assert trained_on(batches) == dict.fromkeys(range(12, 20), 2)
    if packs:
        assert_keeps_documents_apart(batches, 11)


def test_packed_rows_are_not_cut_to_max_length(tmp_path):
    batches = train(tmp_path, ours(MASKED).pack(10), max_length=4, completion_only_loss=False)
    assert_keeps_documents_apart(batches, 10)
    assert trained_on(batches) == dict.fromkeys(range(4, 20), 2)


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_packing_in_the_config_packs_what_trl_has_tokenized(strategy, tmp_path):
    batches = train(tmp_path, PAIRS, packing=True, packing_strategy=strategy, max_length=41)
    assert_keeps_documents_apart(batches, 41)
    packed, whole = trained_on(batches), trained_on(train(tmp_path, PAIRS))
    assert packed <= whole
    # Nothing predicts the first token of a row, where "wrapped" goes on with a completion.
    assert (whole - packed).total() == (strategy == "wrapped")


@pytest.mark.parametrize("packing", [False, True])
def test_each_source_of_a_mix_keeps_its_own_format_and_mask(packing, tmp_path):
    sources = {"a": ours(TEXTS), "b": ours(PAIRS), "c": ours(MASKED)}
    data = al.mix(sources, {"a": 2, "b": 1, "c": 1})
    trained = trained_on(train(tmp_path, data, max_steps=6, packing=packing, max_length=12))
    assert {WORDS[token][0] for token in trained} == {"a", "x", "<"}


@pytest.mark.parametrize("packing", [False, True])
def test_the_first_rows_of_a_mix_of_streams_are_an_epoch(packing, tmp_path):
    sources = {}
    for name, samples in {"texts": TEXTS, "pairs": PAIRS}.items():
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, samples)))
        sources[name] = al.read_jsonl(path, stream=True)
    data = al.mix(sources, {"texts": 1, "pairs": 1}).take(8)
    seen = train(tmp_path, data, packing=packing, max_length=12)
    assert len(seen) == 4
    assert {WORDS[token][0] for token in trained_on(seen)} == {"a", "x", "<"}


def test_a_mask_counts_though_the_first_sample_has_none(tmp_path):
    trained = trained_on(train(tmp_path, [{"input_ids": [20, 21]}, *MASKED]))
    assert trained == {21: 1, **dict.fromkeys(range(12, 20), 2)}


@pytest.mark.parametrize(("kind", "samples"), [("SFT", PAIRS), ("SFT", TEXTS), ("DPO", CHOICES)])
def test_hugging_faces_datasets_give_the_same_batches_under_the_mixin(kind, samples, tmp_path):
    data = datasets.Dataset.from_list(samples)
    assert train(tmp_path, data, kind) == train(tmp_path, data, kind, mixin=False) != []


@pytest.mark.parametrize("packing", [False, True])
def test_a_mask_counts_in_one_of_hugging_faces_datasets(packing, tmp_path):
    trained = trained_on(train(tmp_path, datasets.Dataset.from_list(MASKED), packing=packing))
    assert trained == dict.fromkeys(range(12, 20), 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(
            [*MASKED, {"input_ids": [4, 12], "completion_mask": None}],
            "trained on its prompt",
            # The error arises before TRL's filter, which tries again without the workers.
            marks=pytest.mark.falls_back("trained on its prompt"),
        ),
        (datasets.Dataset.from_list([{"input_ids": [4, 12], **PAIRS[0]}]), "trained on its prompt"),
        ([pair | {"labels": 1} for pair in PAIRS], "labels of shape"),
    ],
)
def test_samples_whose_targets_are_unclear_are_refused(data, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, data)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (
            ours([MASKED[0] | {"completion_mask": [1] * 5}, *MASKED]).pack(
                10, columns=["input_ids"]
            ),
            {},
        ),
        (ours(MASKED).pack(10, columns=["input_ids"]), {}),
        (ours(MASKED).pack(10).map(lambda row: row | {"completion_mask": None}), {}),
        (ours([{"input_ids": [4, 12], **PAIRS[0]}]), {}),
        (ours([{"input_ids": [4, 12], **PAIRS[0]}]).pack(2), {}),
        (ours([{"input_ids": [4, 12]}]), {"completion_only_loss": True}),
    ],
)
def test_tokens_that_lack_their_mask_are_refused(data, options, skips, tmp_path):
    with pytest.raises(ValueError, match=r"would be trained on (its|the) prompt"):
        train(tmp_path, data, dataset_kwargs={"skip_prepare_dataset": skips}, **options)


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")
def test_a_users_collator_gets_labels_and_must_keep_them(tmp_path):
    data = ours(MASKED).pack(10)
    keeps = {"data_collator": transformers.default_data_collator}
    assert trained_on(train(tmp_path, data, given=keeps)) == dict.fromkeys(range(12, 20), 2)
    replaces = transformers.DataCollatorForLanguageModeling(new_tokenizer(), mlm=False)
    with pytest.raises(ValueError, match="replaces the samples' labels"):
        train(tmp_path, data, given={"data_collator": replaces})


def test_evaluation_sets_are_prepared_by_name(tmp_path):
    sets = {"pairs": ours(PAIRS), "packed": ours(MASKED).pack(10), "whole": MASKED}
    trainer = new_trainer(tmp_path, PAIRS, given={"eval_dataset": sets})
    losses = trainer.evaluate()
    assert losses["eval_packed_loss"] == pytest.approx(losses["eval_whole_loss"])
    assert losses["eval_pairs_loss"] == trainer.evaluate(PAIRS)["eval_loss"]


def test_the_dataset_may_be_given_by_position(tmp_path):
    class Trainer(TrainerMixin, trl.SFTTrainer):
        pass

    config = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False)
    trainer = Trainer(new_model(), config, None, ours(PAIRS), None, new_tokenizer())
    assert trainer.train_dataset[0]["labels"].tolist() == [-100, 12, 1]


def test_a_stream_loses_no_sample_to_the_look_at_its_format(tmp_path):
    class Queue:
        taken = 0

        def __iter__(self):
            while self.taken < len(PAIRS):
                self.taken += 1
                yield PAIRS[self.taken - 1]

        def state_dict(self):
            return {"taken": self.taken}

        def load_state_dict(self, state):
            self.taken = state["taken"]

    assert train(tmp_path, Queue(), max_steps=4) == train(tmp_path, PAIRS)
    with pytest.raises(TypeError, match="would not give again"):
        new_trainer(tmp_path, iter(PAIRS), max_steps=4)


@pytest.mark.parametrize(
    ("kind", "data", "options", "message"),
    [
        ("DPO", ours(MASKED).pack(10), {}, "cannot take packed rows"),
        ("DPO", CHOICES, {"precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
        ("SFT", [], {}, "it is empty"),
        ("SFT", ["text"], {}, "its first is a str"),
        ("GRPO", PAIRS, {"num_generations": 2}, "GRPOTrainer.*without TrainerMixin"),
        ("RLOO", PAIRS, {"num_generations": 2}, "RLOOTrainer.*without TrainerMixin"),
    ],
)
def test_what_cannot_be_loaded_is_refused_at_once(kind, data, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        new_trainer(tmp_path, data, kind, **options)


def test_an_older_trl_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "0.29.1")
    with pytest.raises(ImportError, match=r"needs trl .* this is trl 0\.29\.1"):
        new_trainer(tmp_path, PAIRS)
