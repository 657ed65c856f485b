import gzip
import json
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import aioloader as al
from aioloader._cli.terminal import explain
from tests.cli.sets import FORMATS, write_jsonl, write_mindrecord, write_set, write_tar
from tests.support.server import Server


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_every_command_reads_every_format(run, converted, tmp_path, kind, remote):
    with Server(tmp_path, signature="sig=hush") as server:
        files = [server.url(f"{name}?sig=hush") if remote else name for name in write_set(kind)]
        inspected, verified = run("inspect", "--json", *files), run("verify", *files)
        timed = run("bench", *files, "--workers", 0, "--seconds", 0.01)
        columns, notes = converted(*files)
    report = json.loads(inspected.out)
    assert (report["format"], report["rows"], len(report["samples"])) == (kind, 12, 3)
    assert [shard["rows"] for shard in report["shards"]] == [6, 6]
    assert verified.status == 0
    assert verified.out.endswith("Read 12 rows of 2 files: no damage.\n")
    assert re.search(r"First epoch: [\d,]+ samples/s.*Bottleneck: ", timed.out, re.DOTALL)
    ids = columns["row" if kind == "npy" else "id"]
    assert [n[0] if kind == "tar" else n for n in ids] == list(range(12))
    assert "hush" not in f"{inspected}{verified}{timed}{notes}"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_with_no_suffix_is_known_by_its_content(run, kind):
    data = Path(write_set(kind)[0]).read_bytes()
    Path("part-0").write_bytes(gzip.compress(data) if kind in ("tar", "jsonl", "csv") else data)
    assert run("inspect", "part-*").out.startswith(f"{kind}: 6 rows in 1 shard")


def test_the_format_flag_overrides_a_misleading_name(run):
    write_jsonl("rows.tar", [{"a": 1}])
    assert "not a tar archive" in run("inspect", "rows.tar").error
    assert run("inspect", "rows.tar", "--format", "jsonl").status == 0


def test_indexes_that_the_shell_has_matched_are_passed_over(run):
    write_set("mindrecord")
    assert "12 rows in 2 shards" in run("inspect", *sorted(os.listdir())).out
    assert "is an index" in run("inspect", "set.mindrecord0.db").error


def test_control_characters_in_names_and_data_are_escaped(run):
    name = write_jsonl("\x1b[2J\n.jsonl", [{"\x1b]0;a\x07": "\x9b\u202eé", "b": {"\x1b": 1}}])
    for command in ("inspect", "verify", "index"):
        result = run(command, name)
        assert r"\x1b[2J\n.jsonl" in result.out
        assert all(line.isprintable() for line in result.out.split("\n"))
    assert r"'\x9b\u202eé'" in run("inspect", name).out
    assert run("inspect", "\x1b[2J\n.tar").error.isprintable()


def test_the_json_report_is_strict_json(run):
    pq.write_table(pa.table({"x": [float("nan")], "b": [b"\xff"], "v": [[0.5] * 99]}), "a.parquet")
    report = json.loads(run("inspect", "--json", "a.parquet").out, parse_constant=pytest.fail)
    assert report["samples"] == [
        {
            "x": "nan",
            "b": {"bytes": 1, "first": "ff"},
            "v": {"dtype": "float64", "shape": [99], "first": [0.5] * 8},
        }
    ]


def test_verify_goes_on_past_missing_and_cut_shards(run):
    names = write_mindrecord("set.mindrecord", shards=4)
    os.remove(names[1])
    os.truncate(names[2], 20_000)
    result = run("verify", names[0])
    lines = result.out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["ok", "BAD", "BAD", "ok"]
    assert all(name in line for name, line in zip(names, lines, strict=False))
    assert (result.status, lines[4]) == (1, "Read 6 rows of 4 files: 2 problems.")


def test_verify_finds_the_set_of_a_shard_whose_header_is_damaged(run):
    names = write_mindrecord("set.mindrecord", shards=3)
    os.truncate(names[0], 20)
    assert run("verify", names[0]).out.endswith("Read 8 rows of 3 files: 1 problem.\n")


def test_verify_lists_every_bad_line_of_every_file(run):
    for name, bad in {"0.jsonl": {3, 4, 900}, "2.jsonl": {1}}.items():
        Path(name).write_text("".join("{\n" if n in bad else "{}\n" for n in range(1, 1001)))
    result = run("verify", "{0..2}.jsonl")
    assert re.findall(r"line (\d+) of \S+/(\d)", result.out) == [
        *[("3", "0"), ("4", "0"), ("900", "0")],
        ("1", "2"),
    ]
    assert result.out.endswith("Read 1,996 rows of 3 files: 5 problems.\n")


def test_verify_reports_a_damaged_row_group_once_and_reads_the_others(run):
    pq.write_table(pa.table({"id": range(3000)}), "a.parquet", row_group_size=1000)
    start = pq.read_metadata("a.parquet").row_group(1).column(0).dictionary_page_offset
    with open("a.parquet", "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 64)
    result = run("verify", "a.parquet")
    assert "Rows 1,000 to 1,999 cannot be read" in result.out
    assert result.out.endswith("Read 2,000 rows of 1 file: 1 problem.\n")


def test_verify_finds_sound_files_that_do_not_belong_together(run):
    np.save("a.npy", np.zeros((2, 3)))
    np.save("b.npy", np.zeros((2, 4)))
    result = run("verify", "*.npy")
    assert result.status == 1
    assert "b.npy has rows of float64[4]" in result.out


def test_verify_goes_on_past_a_failing_server(run, tmp_path):
    names = write_set("npy")
    with Server(tmp_path) as server:
        server.inject(503, times=99, path=names[0])
        option = 'retry_config={"max_retries": 0}'
        result = run("verify", server.url("set-{0,1}.npy"), "--storage-option", option)
    assert result.out.endswith("Read 6 rows of 2 files: 1 problem.\n")


@pytest.mark.parametrize("kind", ["tar", "jsonl"])
def test_sidecars_spare_a_remote_reader_the_scan(run, tmp_path, kind):
    names = write_set(kind)
    with Server(tmp_path) as server:
        assert "no sidecar" in run("inspect", server.url(names[0])).err
        assert "over HTTP" in run("index", server.url(names[0])).error
        assert run("index", f"*.{kind}").out.count("Wrote") == 2
        assert run("inspect", server.url(names[0])).err == ""


def test_index_rebuilds_each_db_of_a_set(run):
    def entries(name):
        with closing(sqlite3.connect(f"{name}.db")) as database:
            return list(database.iterdump())

    names = write_set("mindrecord")
    before = list(map(entries, names))
    os.remove(f"{names[0]}.db")
    Path(f"{names[1]}.db").write_text("damaged")
    assert run("index", names[0]).status == 0
    assert list(map(entries, names)) == before


def test_a_cache_spares_the_second_download(run, tmp_path):
    name = write_set("npy")[0]
    with Server(tmp_path) as server:
        arguments = "verify", server.url(name), "--cache", "cache", "--cache-size", "100M"
        run(*arguments)
        server.requests.clear()
        assert run(*arguments).status == 0
        assert not [r for r in server.requests if r.method == "GET" and r.length > 1]


def test_verify_reports_the_members_that_samples_lack(run):
    write_tar("a.tar", dict.fromkeys(["0.jpg", "0.txt", "1.jpg"], b"-"))
    write_tar("b.tar", dict.fromkeys(["2.jpg", "2.txt", "2.cls", "3.jpg"], b"-"))
    result = run("verify", "a.tar", "b.tar")
    assert result.status == 1
    problems = [line for line in result.out.splitlines() if line.startswith("BAD")]
    assert [problem.partition(". ")[0] for problem in problems] == [
        f"BAD  'txt' is missing from 2 of 4 samples, first from sample 1 of {Path.cwd()}/a.tar",
        f"BAD  'cls' is missing from 3 of 4 samples, first from sample 0 of {Path.cwd()}/a.tar",
    ]


def test_verify_only_notes_a_field_that_some_lines_lack(run):
    result = run("verify", write_jsonl("a.jsonl", [{"id": 0, "title": ""}, {"id": 1}]))
    assert result.status == 0
    assert "'title' is missing from 1 of 2 samples, first from line 2" in result.err


def test_a_folder_of_splits_is_indexed_but_is_no_dataset(run):
    Path("data").mkdir()
    for split in ("train", "test"):
        write_jsonl(f"data/{split}.jsonl", [{"id": 0}])
    assert run("index", "data").status == 0
    assert "/data/train*.jsonl'" in run("inspect", "data").error
    assert "several splits" in run("index", "data", "--manifest", "all.aiomanifest").error


def test_the_key_comes_from_the_environment(run, converted, monkeypatch):
    [name] = write_mindrecord("secret.mindrecord", key=b"0123456789abcdef")
    assert "AIOLOADER_KEY" in run("inspect", name).error
    monkeypatch.setenv("AIOLOADER_KEY", "f" * 16)
    assert run("verify", name).status == 1
    monkeypatch.setenv("AIOLOADER_KEY", "0123456789abcdef")
    assert run("index", name).status == 0
    assert not Path(f"{name}.db").read_bytes().startswith(b"SQLite")
    columns, notes = converted(name, "--decrypt")
    assert columns == {"id": list(range(12))}
    assert "not encrypted" in notes


def test_bench_measures_samples_that_cannot_be_stacked(run):
    write_jsonl("a.jsonl", [{"tokens": [0] * n} for n in range(9)])
    result = run("bench", "a.jsonl", "--workers", 1, "--seconds", 0.01)
    assert "cannot be stacked" in result.err
    assert "1 worker" in result.out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("inspect nothing.tar", 1, "No such file"),
        ("inspect set.mindrecord", 1, "named by its first"),
        ("inspect noise", 1, "--format"),
        ("inspect a.jsonl b.tar", 1, "several formats"),
        ("inspect a.jsonl --columns z", 1, "'z'"),
        ("inspect a.csv --classes a,b", 1, "is for images"),
        ("inspect a.jsonl --storage-option hush", 2, "KEY=VALUE"),
        ("inspect a.jsonl --cache-size 1G", 1, "needs --cache"),
        ("bench a.jsonl --batch-size 0", 2, "from 1 up"),
        ("convert a.jsonl o --delimiter ;", 1, "is for csv"),
        ("convert a.csv o --encoding hex", 2, "encoding"),
        ("convert a.jsonl nowhere/o", 1, "folder does not exist"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, status, words):
    write_jsonl("a.jsonl", [{"a": 1}])
    Path("a.csv").write_text("a\n1\n")
    Path("noise").write_bytes(bytes(range(256)))
    result = run(*arguments.split())
    assert result.status == status
    assert words in result.error
    assert "hush" not in result.error


def test_a_workers_traceback_stays_out_of_the_line(tmp_path):
    np.save("a.npy", np.zeros((8, 4)))
    data = al.read_npy("a.npy")
    assert len(data) == 8
    os.remove("a.npy")
    loader = al.DataLoader(data.map(np.copy), 4, num_workers=1)
    with loader, pytest.raises(FileNotFoundError) as caught:
        list(loader)
    assert "Traceback" in caught.value.__notes__[-1]
    path = tmp_path / "a.npy"
    assert explain(caught.value) == f"No such file: {path}. Raised by sample 0 (row 0 of {path})."


def test_index_goes_on_past_a_damaged_file(run):
    write_jsonl("good.jsonl", [{"a": 1}])
    Path("bad.jsonl").write_bytes(b"PAR1")
    result = run("index", "bad.jsonl", "good.jsonl")
    assert "bad.jsonl is a Parquet file" in result.error
    assert [path.name for path in Path().glob("*.aioidx")] == ["good.jsonl.aioidx"]

    write_mindrecord("good.mindrecord")
    os.remove("good.mindrecord.db")
    Path("bad.mindrecord").write_bytes(b"junk")
    assert "bad.mindrecord" in run("index", "bad.mindrecord", "good.mindrecord").error
    assert Path("good.mindrecord.db").exists()


def test_verify_does_not_warn_of_the_download_that_it_was_asked_for(run, tmp_path):
    write_jsonl("a.jsonl", [{"a": 1}])
    with Server(tmp_path) as server:
        result = run("verify", server.url("a.jsonl"))
    assert (result.status, result.err) == (0, "")


def test_every_command_reads_a_folder_of_images(run):
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((64, 64), 50).save(f"pets/{name}")
    Path("pets/labels.csv").write_text("a,b\n1,2\n")
    assert run("inspect", "pets").out.startswith("images: 3 rows in 2 classes\n  cat  2 rows\n")
    report = json.loads(run("inspect", "pets", "--json", "--classes", "dog,cat").out)
    assert report["classes"] == [{"name": "dog", "rows": 1}, {"name": "cat", "rows": 2}]
    assert "Nothing to write" in run("index", "pets").out
    assert "Opened 3 rows" in run("bench", "pets", "--workers", 0, "--seconds", 0.01).out
    assert run("verify", "pets").out == "Read 3 rows of 3 files: no damage.\n"

    os.truncate("pets/cat/1.png", 500)
    Path("pets/dog/1.png").write_text("<html>Not found</html>")
    verified = run("verify", "pets")
    assert verified.status == 1
    assert "cat/1.png cannot be decoded" in verified.out
    assert "dog/1.png is no image" in verified.out


def test_every_command_reads_whole_files_when_it_is_told_to(run, converted):
    Path("clips").mkdir()
    for name in ("a.wav", "b.wav"):
        Path("clips", name).write_bytes(b"RIFF\0\0\0\xff" + name.encode())
    assert "--format files" in run("inspect", "clips").error
    clips = "clips", "--format", "files"
    assert run("inspect", *clips).out.startswith("files: 2 rows in 2 files")
    assert run("verify", *clips).out == "Read 2 rows of 2 files: no damage.\n"
    assert "Nothing to write" in run("index", *clips).out
    assert "Opened 2 rows" in run("bench", *clips, "--workers", 0, "--seconds", 0.01).out
    assert [data[8:] for data in converted(*clips)[0]["data"]] == [b"a.wav", b"b.wav"]


def test_a_saved_dataset_is_known_by_its_arrow_files(run, converted):
    Path("saved").mkdir()
    os.rename(write_set("arrow")[0], "saved/data-00000-of-00001.arrow")
    for name in ("dataset_info.json", "state.json"):
        Path("saved", name).write_text('{\n  "split": null\n}')
    assert run("inspect", "saved").out.startswith("arrow: 6 rows in 1 shard")
    assert converted("saved")[0] == {"id": list(range(6))}


def test_a_workbook_is_called_one(run):
    Path("a.xlsx").write_bytes(b"PK\3\4\0\0")
    assert "Save it as CSV" in run("convert", "a.xlsx", "out.mindrecord").error


def test_a_system_without_positioned_reads_is_told_so(run, monkeypatch):
    monkeypatch.delattr(os, "pread")
    assert "WSL" in run("inspect", "a.jsonl").error
