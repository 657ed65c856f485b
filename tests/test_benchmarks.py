"""The benchmarks run, and would notice a contender that cheats. No speed is asserted."""

import json
import re
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("The benchmarks read /proc.", allow_module_level=True)

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.consumer import Epoch, WrongOutput
from benchmarks.contenders import OURS, Contender
from benchmarks.datasets import Dicts, collate
from benchmarks.race import median, race
from benchmarks.server import served
from benchmarks.wide import __main__ as wide
from benchmarks.wide import trial
from benchmarks.wide.uses import USES
from benchmarks.workloads import Workload

SMALL = Workload("python", 256, 32)
ORDER = np.random.default_rng(0).permutation(SMALL.count).tolist()


def tiny(folder):
    return ["--scale", "0.002", "--rounds", "1", "--data", str(folder), "--writer", "aioloader"]


def epoch_of(order, size=SMALL.batch_size, change=0):
    epoch, data = Epoch(SMALL), Dicts(SMALL)
    for start in range(0, len(order), size):
        batch = collate([data[index] for index in order[start : start + size]])
        epoch.take({**batch, "data": batch["data"] + change})
    return epoch


@pytest.mark.slow
def test_each_kind_of_workload_runs_and_results_merge(tmp_path, capsys):
    names = ["rows", "table", "remote"]
    assert main([*names[:-1], "--only", "aioloader", "--no-memory", *tiny(tmp_path)]) == 0
    assert main([names[-1], "--only", "aioloader", *tiny(tmp_path)]) == 0
    results = json.loads((tmp_path / "results-0.002.json").read_text())
    assert list(results) == names
    ours = results[names[-1]]["contenders"]["aioloader"]
    assert median(ours, "pss") > median(ours, "pss_without_files") > 0
    assert capsys.readouterr().out.count("| aioloader |") == len(names)


def test_a_true_epoch_passes_the_check():
    epoch_of(ORDER).check(previous=epoch_of(ORDER[::-1]))


@pytest.mark.parametrize(
    ("epoch", "complaint"),
    [
        ({"order": ORDER[:-1]}, f"lost, starting with {ORDER[-1]}"),
        ({"order": []}, "256 sample.* lost"),
        ({"order": [*ORDER, ORDER[0]]}, "repeated"),
        ({"order": [*ORDER[:-1], ORDER[0]]}, "lost"),
        ({"order": sorted(ORDER)}, "not shuffled"),
        ({"order": ORDER[::-1]}, "same order"),
        ({"order": ORDER, "size": 64}, "larger"),
        ({"order": ORDER, "change": 1}, "wrong content"),
    ],
)
def test_the_check_catches_a_wrong_epoch(epoch, complaint):
    with pytest.raises(WrongOutput, match=complaint):
        epoch_of(**epoch).check(previous=epoch_of(ORDER[::-1]))


def test_a_contender_that_fails_gets_no_figure():
    broken = Contender("broken", OURS.module, ({"workers": -1},))
    result = race(SMALL, [broken], rounds=2)["broken"]
    assert "num_workers" in result["error"]
    assert median(result) is None


def test_a_ratio_is_of_medians_against_the_fastest_of_its_rivals():
    def result(kind, *rates):
        trials = [{"rate": rate, "first_rate": 1} for rate in rates]
        return {"kind": kind, "setting": {}, "trials": trials, "run": ""}

    contenders = {
        "aioloader": result("ours", 1, 90, 900),
        "torch": result("peer", 10),
        "SPDL": result("peer", 50),
        "torch-gather": result("gathering peer", 1000),
    }
    contenders["torch"]["trials"][0]["first_rate"] = 4
    stored = {"samples": 1, "batch_size": 1, "machine": "", "contenders": contenders}
    assert "| `big` | torch, then SPDL | 0.25x | 1.80x |" in report.markdown({"big": stored})


@pytest.mark.slow
def test_the_wide_benchmark_runs_a_reader_a_step_and_a_writer(tmp_path, capsys):
    names = ["jsonl", "pack", "write_jsonl"]
    sizes = ["--sizes", "small", "--scale", "0.01", "--rounds", "1"]
    assert wide.main([*names, *sizes, "--data", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    for name in names:
        assert re.search(rf"\| `{name}` .*( [\d.]+/[\d.]+ \|){{2}}\n", output)
    assert re.search(r"\| All \| [\d.]+/[\d.]+ \| \d/\d of 6 \|", output)


@pytest.mark.parametrize("epoch", [[], [[0, 1], [2]], [[0, 1], [2, 2]], [[0, 1], [2, 3], [3]]])
def test_the_wide_benchmark_catches_a_lost_or_a_repeated_sample(epoch):
    trial.check(USES["jsonl"], [[3, 1], [2, 0]], 4)
    with pytest.raises(AssertionError, match="did not hold"):
        trial.check(USES["jsonl"], epoch, 4)


def test_the_server_answers_a_range(tmp_path):
    Path(tmp_path, "a.tar").write_bytes(b"0123456789")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with served(Workload("remote", 1, 1, folder=str(tmp_path))) as workload:
        request = urllib.request.Request(f"{workload.url}/a.tar", headers={"Range": "bytes=2-4"})
        with direct.open(request) as reply:
            assert (reply.status, reply.read()) == (206, b"234")
            assert reply.headers["Content-Range"] == "bytes 2-4/10"
