import subprocess
import sys

from tests.support.docs import ROOT


def test_the_migration_example_reads_its_half_in_each_epoch():
    example = ROOT / "examples" / "mindspore_migration.py"
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert [line.partition(" in ")[0] for line in lines] == [
        "Epoch 0: 500 sentences",
        "Epoch 1: 500 sentences",
    ]
