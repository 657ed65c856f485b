"""A torch training script after its move: one import changed, then `async for` and resuming."""

import asyncio
import json

import torch

from aioloader.torch import DataLoader, Dataset  # It was: from torch.utils.data import ...


class NoisyLine(Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        x = torch.tensor([index / 512])
        return {"id": index, "x": x, "y": 3 * x + 0.1 * torch.randn(1)}


def make_loader(loader_class=DataLoader):
    return loader_class(NoisyLine(), batch_size=64, shuffle=True, num_workers=2)


def compare_with_torch():
    def targets(loader_class):
        torch.manual_seed(0)
        return torch.cat([batch["y"] for batch in make_loader(loader_class)])

    same = torch.equal(targets(DataLoader), targets(torch.utils.data.DataLoader))
    print(f"The same batches as torch: {same}")


async def train():
    model, loader = torch.nn.Linear(1, 1), make_loader()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(3):
        async for batch in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            loss.backward()
            optimizer.step()
        print(f"Epoch {epoch}: loss {loss.item():.3f}")


def stop_and_resume():
    loader = make_loader()
    batches = iter(loader)
    next(batches), next(batches)
    checkpoint = json.dumps(loader.state_dict())
    expected = [batch["id"].tolist() for batch in batches]

    restarted = make_loader()
    restarted.load_state_dict(json.loads(checkpoint))
    rest = [batch["id"].tolist() for batch in restarted]
    print(f"Resumed with the same {len(rest)} batches: {rest == expected}")


if __name__ == "__main__":
    compare_with_torch()
    asyncio.run(train())
    stop_and_resume()
