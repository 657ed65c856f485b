"""A MindSpore data script after its move: one import changed, and `async for` added."""

import asyncio
import tempfile

import numpy as np

import aioloader.mindspore as ds  # It was: import mindspore.dataset as ds

SCHEMA = {"tokens": {"type": "int32", "shape": [-1]}, "label": {"type": "int32"}}
EPOCHS = 2


def write_sentences(path):
    rng = np.random.default_rng(0)
    writer = ds.FileWriter(path, shard_num=2)
    writer.add_schema(SCHEMA)
    writer.add_index(["label"])
    writer.write_raw_data(
        [
            {"tokens": rng.integers(2, 1000, rng.integers(3, 40), np.int32), "label": number % 4}
            for number in range(1000)
        ]
    )
    writer.commit()


def add_start_token(tokens):
    return np.insert(tokens, 0, 1)


def sentences(path, rank, world_size):
    dataset = ds.MindDataset(path, ["tokens", "label"], num_shards=world_size, shard_id=rank)
    dataset = dataset.map(add_start_token, input_columns="tokens")
    return dataset.bucket_batch_by_length(["tokens"], [16, 32], [64, 32, 16])


async def train(dataset):
    batches = dataset.create_dict_iterator(num_epochs=EPOCHS, output_numpy=True)
    for epoch in range(EPOCHS):
        shapes = [batch["tokens"].shape async for batch in batches]  # Plain `for` works too.
        rows = sum(size for size, _ in shapes)
        print(f"Epoch {epoch}: {rows} sentences in {len(shapes)} batches, the first {shapes[0]}")


def main():
    ds.config.set_seed(42)  # From here on the order is MindSpore's own, row for row.
    with tempfile.TemporaryDirectory() as folder:
        write_sentences(f"{folder}/sentences.mindrecord")
        asyncio.run(train(sentences(f"{folder}/sentences.mindrecord0", rank=0, world_size=2)))


if __name__ == "__main__":
    main()
