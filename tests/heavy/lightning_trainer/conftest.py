import pytest

IGNORED = [
    ":DeprecationWarning",
    ":FutureWarning",
    ":lightning.fabric.utilities.warnings.PossibleUserWarning",
    "Checkpoint directory",
    "Be aware that when using `ckpt_path`",
    "Your `IterableDataset` has `__len__` defined",
    "Couldn't infer the batch indices",
]


def pytest_itemcollected(item):
    # Lightning gives advice, and meets deprecations in torch.
    for warning in IGNORED:
        item.add_marker(pytest.mark.filterwarnings(f"ignore:{warning}"))
