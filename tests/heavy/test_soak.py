"""The soak's packed and streamed parts pass a short run, and would notice a hang."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The soak reads /proc.")


def run(*command):
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)


@pytest.mark.timeout(600)
def test_a_short_run_loses_no_token(tmp_path):
    soak = [sys.executable, "-m", "benchmarks.soak", "--only", "packed", "--faults", "80"]
    mount = f'mount -t tmpfs -o size=16m tmpfs "{tmp_path}" && exec "$@"'
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if run("env", *on_a_small_disk, "true").returncode == 0:  # Containers may forbid it.
        soak = [*on_a_small_disk, *soak, "--small-disk", tmp_path]
    result = run(*soak)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("80 faults")


@pytest.mark.timeout(600)
def test_a_short_run_of_streamed_shares_loses_no_token():
    result = run(sys.executable, "-m", "benchmarks.soak", "--only", "streamed", "--faults", "25")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("25 faults")


def test_a_rank_that_never_answers_is_reported_as_hung(tmp_path):
    code = f"""
from pathlib import Path
from benchmarks import soak_packed as soak, soak_rank
soak_rank._MOST_IDLE_SECONDS, soak_rank._SECONDS_TO_PRINT = 0.2, 0
folder = Path({str(tmp_path)!r})
job = soak.Job([str(folder)], folder, folder / "log", 0)
job.start()
try:
    job.receive(job.ranks[0])  # It was never asked.
finally:
    job.stop()
"""
    assert "A rank hangs" in run(sys.executable, "-c", code).stderr
