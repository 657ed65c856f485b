"""Small jobs under each trainer, which note the samples that they train on."""

import numpy as np
import torch
import transformers

from aioloader.transformers import TrainerMixin


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, id, noise=None, return_loss=True):
        return {"loss": (self.weight - id).square().mean(), "logits": id}


class Trainer(TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *rest):
        self.seen.append({name: np.asarray(one).tolist() for name, one in inputs.items()})
        return super().training_step(model, inputs, *rest)


def new_model(name="llama", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def new_trainer(folder, data, batch_size, model=None, collator=None, kind=Trainer, **options):
    usual = {"save_steps": 1, "num_train_epochs": 2, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        **usual | options,
    )
    trainer = kind(model or Regression(), arguments, collator, data)
    trainer.seen = []
    return trainer


def train(*arguments, resume=None, **options):
    trainer = new_trainer(*arguments, **options)
    trainer.train(resume and str(resume))
    return trainer.seen


def column(seen, name="id"):
    return [batch[name] for batch in seen]
