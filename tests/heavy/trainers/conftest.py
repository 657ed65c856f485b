import pytest


def pytest_itemcollected(item):
    # The trainers give advice, and meet deprecations in each other.
    for category in ("DeprecationWarning", "FutureWarning"):
        item.add_marker(pytest.mark.filterwarnings(f"ignore::{category}"))
    advice = "lightning.fabric.utilities.warnings.PossibleUserWarning"
    item.add_marker(pytest.mark.filterwarnings(f"ignore::{advice}"))
    for start in ("Checkpoint directory", "Be aware that when using `ckpt_path`"):
        item.add_marker(pytest.mark.filterwarnings(f"ignore:{start}"))
