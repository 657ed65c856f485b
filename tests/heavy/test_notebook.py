"""What a real Jupyter kernel sends to a notebook."""

import subprocess
import sys

from tests.support.docs import write_training_set

CLIENT = """
import sys
from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.client()
try:
    client.start_channels()
    client.wait_for_ready(90)
    for cell in sys.argv[1:]:
        shown = {}
        reply = client.execute_interactive(
            cell, output_hook=lambda message: shown.update(message["content"].get("data", {}))
        )
        assert reply["content"]["status"] == "ok", reply
        print(shown["text/plain"], shown.get("text/html", "").count("<tr>"))
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
"""


def test_a_dataset_shows_as_a_table_once_it_is_open(tmp_path):
    write_training_set(tmp_path)
    cells = [
        "import aioloader as al\ndata = al.read_mindrecord('train.mindrecord0')\ndata",
        "await data.open()\ndata[:20]",
        "al.DataLoader(data).stats()",
    ]
    printed = subprocess.check_output([sys.executable, "-c", CLIENT, *cells], cwd=tmp_path)
    *datasets, stats = printed.decode().split("\n", 2)
    assert stats.startswith("0 samples in 0 batches")
    assert datasets == [
        "<Dataset, not open: read_mindrecord('train.mindrecord0')> 0",
        "<Dataset of 20 samples: read_mindrecord('train.mindrecord0')[:20]> 6",
    ]
