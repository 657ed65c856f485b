"""Ranks as real processes that share one cache, and what it takes to resume one."""

import contextlib
import json
import signal

import pytest

from tests.packing.kit import job, tokens_in
from tests.packing.test_cache import Tokenize, write_corpus
from tests.promises.kit import script

ROWS, SHARDS = 800, 40
RANK = """
    import json, os, sys
    import aioloader as al
    from aioloader._storage.cache import index

    index.STALL_SECONDS = 2.0

    def tokenize(row):
        if row["n"] >= 4 and os.environ.pop("PAUSE", None):  # Past the checks at open.
            print("tokenising", flush=True)
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        with open("../calls", "a") as file:
            file.write(".")
        return [row["n"] + 1] * 3

    data = al.read_jsonl("../*.jsonl").map(tokenize).cache("../cache", key="v1").pack(6)
    loader = al.DataLoader(data, 2, num_workers=0, rank=int(os.environ["RANK"]), world_size=4)
    print(json.dumps([batch["input_ids"].tolist() for batch in loader]))
"""


@pytest.mark.slow
def test_ranks_finish_the_blocks_of_a_killed_rank_and_of_a_stopped_one(tmp_path):
    write_corpus(tmp_path, ROWS, SHARDS)

    def start(rank, **environment):
        (folder := tmp_path / f"rank{rank}").mkdir(exist_ok=True)
        return stack.enter_context(script(folder, RANK, RANK=str(rank), **environment))

    def tokens_of(process):
        output, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        return tokens_in(json.loads(output))

    with contextlib.ExitStack() as stack:
        stopped = start(3, PAUSE="1", SIGNAL=str(int(signal.SIGSTOP)))
        assert stopped.stdout.readline() == "tokenising\n"
        killed = start(2, PAUSE="1", SIGNAL=str(int(signal.SIGKILL)))
        assert killed.wait(60) == -signal.SIGKILL
        tokens = [token for one in [start(0), start(1), start(2)] for token in tokens_of(one)]
        stopped.send_signal(signal.SIGCONT)
        tokens += tokens_of(stopped)
    assert sorted(tokens) == sorted([*range(1, ROWS + 1)] * 3)
    # Each of the four ranks may check two samples of each block.
    assert (tmp_path / "calls").stat().st_size <= 1.1 * ROWS + 4 * 2 * SHARDS


@pytest.mark.parametrize("split", [True, False])
def test_resuming_tokenises_nothing_from_long_before_the_position(tmp_path, split):
    corpus, tokenize = write_corpus(tmp_path, rows=6000, shards=30), Tokenize(tmp_path)
    _, state = job(corpus().map(lambda row: [1] * 3).pack(30, split=split), 58, steps=10)
    steps, _ = job(corpus().map(tokenize).pack(30, split=split), 58, state=state)
    assert len(tokens_in(steps)) < 3 * 300
    assert tokenize.calls() <= 1400
