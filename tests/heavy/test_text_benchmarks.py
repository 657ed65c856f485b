import json
import re

import numpy as np
import pytest

from benchmarks import corpus, planning, scaling, service, shares, text


def test_the_text_workload_runs_and_stores_its_figures(tmp_path, capsys):
    text.main(["--only", "aioloader", "--rounds", "1", "--scale", "0.01", "--data", str(tmp_path)])
    assert "| aioloader | " in capsys.readouterr().out
    stored = json.loads((tmp_path / "results-0.01.json").read_text())["text-0.23"]
    assert stored["samples"] >= text.TOKENS["text-0.23"] * 0.01
    assert len(stored["contenders"]["aioloader"]["trials"]) == 1


def test_its_check_counts_no_fill_and_catches_a_lost_or_a_repeated_token():
    rows = np.full((1, corpus.LENGTH), corpus.PAD)
    rows[0, :3] = 5, 5, 7
    counts = np.bincount([5, 5, 7], minlength=corpus.PAD)
    assert text.check(rows, counts, 0) == 3
    for wrong in (corpus.PAD, 7):
        rows[0, 0] = wrong
        with pytest.raises(AssertionError, match="each token once"):
            text.check(rows, counts, 0.01)


def test_the_planning_benchmark_takes_full_steps_as_one_rank_of_many(tmp_path):
    planning.write_documents(tmp_path / "web.bin", 100_000, 0)
    (seconds,) = planning.trial("read_tokens().pack()", tmp_path, 5)
    assert seconds > 0


def test_the_shares_benchmark_counts_an_eighth_for_each_rank(tmp_path, capsys):
    shares.main(["--only", "aioloader", "--scale", "0.02", "--data", str(tmp_path)])
    output = capsys.readouterr().out
    downloaded, mapped = map(float, re.findall(r"\(([\d.]+)x\)", output))
    assert 1 <= downloaded < 1.3
    assert 1 <= mapped < 1.5
    assert "| 4,096 | " in output


def test_the_smaller_commands_print_figures(tmp_path, capsys):
    tiny = ["--scale", "0.002", "--rounds", "1", "--data", str(tmp_path), "--writer", "aioloader"]
    service.main(["awaited", *tiny])
    scaling.main(["imports", *tiny])
    rows = capsys.readouterr().out.splitlines()
    for start in ("| 32 | None | asyncio |", "| `import aioloader` |"):
        (row,) = [row for row in rows if row.startswith(start)]
        assert re.search(r"\| (\d+%|\d+\.\d+x) \|", row)
