import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.promises.kit import is_alive
from tests.support.leaks import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"


def watch(example, family, listeners):
    """Until the example ends, collect its processes and the addresses that they listen on."""
    while example.poll() is None:
        for process in psutil.Process(example.pid).children(recursive=True):
            family.add(process)
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections()
                listeners |= {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
        time.sleep(0.1)


def run(name, tmp_path):
    """Return what an example prints. It must listen on loopback alone, and leave no process."""
    family, listeners = set(), set()
    with subprocess.Popen(
        [sys.executable, EXAMPLES / name],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    ) as example:
        try:
            watch(example, family, listeners)
            assert wait_for(lambda: not any(is_alive(process.pid) for process in family))
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            example.kill()
        output = example.stdout.read()
    assert example.returncode == 0
    assert listeners == {"127.0.0.1"}
    return output


@pytest.mark.timeout(300)
def test_a_job_killed_on_two_ranks_finishes_on_three_with_each_sample_used_once(tmp_path):
    output = run("elastic_ddp.py", tmp_path)
    assert "killed at step 15. The last checkpoint is of step 10." in output
    assert "2003 of 2003 samples were used exactly once." in output
    assert float(re.search(r"within (\S+) of", output)[1]) < 1e-4


@pytest.mark.timeout(600)
def test_pretraining_killed_on_two_ranks_finishes_on_three_with_every_token_once(tmp_path):
    output = run("pretrain.py", tmp_path)
    assert "killed at step 12. The last checkpoint is of step 10." in output
    kept, documents = map(int, re.search(r"kept (\d+) of (\d+) documents", output).groups())
    assert 0 < kept < documents
    once, tokens = map(int, re.search(r"(\d+) of their (\d+) tokens were", output).groups())
    assert once == tokens > 3000
    first, last = map(float, re.search(r"loss went from (\S+) to (\S+)\.", output).groups())
    assert last < first - 1
