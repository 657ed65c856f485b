"""Embed a corpus into Parquet files. Stop it at any moment and run it again, and it goes on.

pip install 'aioloader[parquet,transformers]'
python examples/embed_corpus.py 'corpus/*.jsonl' embeddings  # each row has "id" and "text"
torchrun --nproc-per-node 8 examples/embed_corpus.py 'corpus/*.jsonl' embeddings
"""

import os
import sys

import torch
from transformers import AutoModel, AutoTokenizer

import aioloader as al

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main(files: str, folder: str) -> None:
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL).to(device)

    def tokenize(samples: list[dict]) -> dict:
        """Runs in the workers, ahead of the model."""
        texts = [sample["text"] for sample in samples]
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=256, return_tensors="np"
        )
        return {"id": [sample["id"] for sample in samples], "inputs": dict(inputs)}

    @torch.inference_mode()
    def embed(batch: dict) -> dict:
        """Runs in this thread. An embedding is the mean over the tokens, scaled to length 1."""
        inputs = {name: torch.tensor(ids, device=device) for name, ids in batch["inputs"].items()}
        sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return {"id": batch["id"], "embedding": torch.nn.functional.normalize(sums)}

    result = al.write(
        al.read_jsonl(files, columns=["id", "text"]),
        folder,
        collate_fn=tokenize,
        fn=embed,
        batch_size=64,
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
    )
    print(f"Wrote {result.written} embeddings.")


if __name__ == "__main__":
    main(*sys.argv[1:])
