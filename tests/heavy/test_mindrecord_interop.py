"""Real MindSpore reads what aioloader writes, and the other way round."""

import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from aioloader._formats.mindrecord import MindRecordWriter, SetWriter, rebuild_index
from tests.mindrecord.samples import random_samples, random_schema
from tests.support.mindrecord import plain, read_all, set_path

pytestmark = pytest.mark.timeout(600)  # The first test waits for all of MindSpore's jobs.

SEEDS = range(24)
KEY = b"0123456789abcdef"
AWKWARD = [
    {"1st": 2**63 - 1, "INC": 1, "n": -(2**63), "N": 3, "s": "a\0b", "x": 0.1 + 0.2, "z": b""},
    {"1st": -1, "INC": 2, "n": 2**63 - 1, "N": 4, "s": "", "x": float("nan"), "z": b"ENCRYPT"},
]
LAST_WORD = [{"s": "ENCRYPT"}]
WIDE = [{f"c{column}": column * row for column in range(150)} for row in range(3)]
# More than the 64 MiB that are encrypted in one piece, once the pages are counted.
SECRET = [{"id": row, "data": bytes([row]) * (20 << 20)} for row in range(1, 4)]


def write(writer, samples):
    for sample in samples:
        writer.write(sample)
    writer.commit()
    return str(writer.paths[0])


def plan_random_sets(folder, seed):
    """Start three sets, and return the jobs that MindSpore does on them."""
    rng = np.random.default_rng(seed)
    schema, shards = random_schema(rng), 1 + seed % 3
    # MindSpore mishandles empty values in several ways.
    first, second = (random_samples(rng, schema, 90, least=1) for _ in range(2))

    def ours(name):
        path = folder / f"{name}{seed}_"
        return write(SetWriter.create(path, schema, shards=shards, page_size=1 << 15), first)

    theirs = str(folder / f"theirs{seed}_")
    case = SimpleNamespace(first=first, second=second, ours=ours("ours"), mixed=ours("mixed"))
    case.theirs = theirs + ("0" if shards > 1 else "")
    return case, {
        ("ours", seed): ("dataset", case.ours),
        ("our records", seed): ("records", case.ours),
        ("append", seed): ("append", case.mixed, second),
        ("mixed", seed): ("dataset", case.mixed),
        ("write", seed): ("write", theirs, schema, first, shards),
        ("theirs", seed): ("dataset", case.theirs),
    }


def run_mindspore(folder, jobs):
    file = folder / "jobs.pickle"
    file.write_bytes(pickle.dumps(jobs))
    script = Path(__file__).with_name("mindspore_records.py")
    done = subprocess.run(
        [sys.executable, script, file], capture_output=True, text=True, cwd=folder
    )
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-3000:]
    return pickle.loads(file.read_bytes())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Both sides' work, in two rounds, because MindSpore takes seconds to start."""
    folder, cases, jobs = tmp_path_factory.mktemp("interop"), {}, {}
    for seed in SEEDS:
        cases[seed], more = plan_random_sets(folder, seed)
        jobs |= more
    for name, samples in {"awkward": AWKWARD, "last_word": LAST_WORD, "wide": WIDE}.items():
        with MindRecordWriter(folder / name) as writer:
            for sample in samples:
                writer.write(sample)
        jobs[name] = ("records", str(folder / name))
    jobs["indexed only"] = ("dataset", str(folder / "awkward"), ["N"])
    jobs["sparse"] = ("dataset", write(SetWriter.create(folder / "few", shards=3), [{"id": 7}]))
    rebuilt = set_path("many_calls", folder / "rebuilt")
    rebuild_index(rebuilt)
    jobs["rebuilt"] = ("records", rebuilt)
    jobs["key"] = ("set_enc_key", KEY.decode())
    jobs["secret"] = ("records", write(SetWriter.create(folder / "secret", key=KEY), SECRET))
    schema = {"id": {"type": "int64"}, "data": {"type": "bytes"}}
    jobs["write secret"] = ("write", str(folder / "their_secret"), schema, SECRET, 1, 1 << 25)
    results = run_mindspore(folder, jobs)

    for case in cases.values():
        case.before_append = read_all(case.theirs)
        write(SetWriter.append(case.theirs), case.second)
    jobs = {("extended", seed): ("dataset", case.theirs) for seed, case in cases.items()}
    return SimpleNamespace(folder=folder, cases=cases, got=results | run_mindspore(folder, jobs))


def as_samples(rows):
    """Undo MindSpore's wrapping of scalars, strings and bytes in arrays."""

    def value(cell):
        if not isinstance(cell, np.ndarray):
            return cell
        return cell.tobytes() if cell.dtype.kind in "uS" else cell if cell.ndim else cell.item()

    return plain([{name: value(row[name]) for name in sorted(row)} for row in rows])


def unordered(samples):
    return sorted(map(repr, plain(samples)))


@pytest.mark.parametrize("seed", SEEDS)
def test_mindspore_reads_our_files(run, seed):
    case = run.cases[seed]
    ours = read_all(case.ours)
    assert unordered(ours) == unordered(case.first)
    assert as_samples(run.got["ours", seed]) == plain(ours)
    assert as_samples(run.got["our records", seed]) == plain(ours)


@pytest.mark.parametrize("seed", SEEDS)
def test_we_read_mindspores_files(run, seed):
    case = run.cases[seed]
    assert unordered(case.before_append) == unordered(case.first)
    assert plain(case.before_append) == as_samples(run.got["theirs", seed])


@pytest.mark.parametrize("seed", SEEDS)
def test_each_side_appends_to_the_others_files(run, seed):
    case = run.cases[seed]
    for path, label in ((case.mixed, "mixed"), (case.theirs, "extended")):
        ours = read_all(path)
        assert unordered(ours) == unordered(case.first + case.second)
        assert as_samples(run.got[label, seed]) == plain(ours)


def test_mindspore_reads_what_its_own_writer_would_refuse_or_change(run):
    for name, samples in {"awkward": AWKWARD, "last_word": LAST_WORD, "wide": WIDE}.items():
        assert as_samples(run.got[name]) == plain(samples)
    assert as_samples(run.got["indexed only"]) == [{"N": 3}, {"N": 4}]


def test_mindspore_reads_a_set_with_empty_shards(run):
    assert as_samples(run.got["sparse"]) == [{"id": 7}]


def test_mindspore_reads_through_a_rebuilt_index(run):
    assert as_samples(run.got["rebuilt"]) == plain(read_all(set_path("many_calls")))


def test_encrypted_files_of_several_pieces_pass_both_ways(run):
    theirs = run.folder / "their_secret"
    assert min(theirs.stat().st_size, (run.folder / "secret").stat().st_size) > 64 << 20
    same = as_samples(run.got["secret"]) == SECRET, read_all(theirs, key=KEY) == SECRET
    assert same == (True, True)  # Spares pytest a diff of 60 MB.
