import os
import shutil
from pathlib import Path

import pytest

from tests.cli.sets import write_mindrecord, write_set, write_tar
from tests.formats.shards import tar_of
from tests.formats.test_index import GOLDEN
from tests.formats.test_tokens import JOINED, write_megatron


@pytest.mark.parametrize("command", ["inspect", "verify"])
@pytest.mark.parametrize("format", ["tar", "mindrecord"])
def test_commands_take_a_folder_or_a_manifest(run, command, format):
    names = write_set(format)
    Path("labels.csv").write_text("a,b\n")
    named = names[:1] if format == "mindrecord" else names
    assert "12 rows in 2 shards" in run("index", *named, "--manifest", "a.aiomanifest").out
    assert run(command, ".").out == run(command, "a.aiomanifest").out == run(command, *names).out


def test_verify_compares_every_shard_with_the_manifest(run):
    names = write_set("tar")
    run("index", *names, "--manifest", "a.aiomanifest")
    write_tar(names[0], {"0.id": b"other"})
    os.remove(names[1])
    result = run("verify", "a.aiomanifest")
    assert "set-0.tar has changed" in result.out
    assert "No such file" in result.out
    assert result.status == 1


@pytest.mark.parametrize(
    ("manifest", "words"), [("a.json", "by its suffix"), ("sub/a.aiomanifest", "is not inside")]
)
def test_a_bad_name_for_a_manifest_is_refused_before_anything_is_written(run, manifest, words):
    names = write_set("tar")
    assert words in run("index", *names, "--manifest", manifest).error
    assert sorted(os.listdir()) == names


def test_no_manifest_lists_a_damaged_set(run):
    names = write_set("tar")
    os.truncate(names[1], 600)
    assert run("index", *names, "--manifest", "a.aiomanifest").status == 1
    assert not os.path.exists("a.aiomanifest")


def test_an_encrypted_set_has_a_manifest_too(run, converted, monkeypatch):
    monkeypatch.setenv("AIOLOADER_KEY", "0123456789abcdef")
    [name] = write_mindrecord("secret.mindrecord", key=b"0123456789abcdef")
    assert run("index", name, "--manifest", "a.aiomanifest").status == 0
    assert converted("a.aiomanifest", "--decrypt")[0] == {"id": list(range(12))}


@pytest.mark.parametrize("sidecar", [False, True])
def test_verify_never_calls_halves_of_samples_sound(run, sidecar):
    members = ((name, b"") for name in ["0.jpg", "1.jpg", "0.cls", "1.cls"])
    Path("v1-unsorted.tar").write_bytes(tar_of(members))
    if sidecar:
        shutil.copy(GOLDEN / "v1-unsorted.tar.aioidx", ".")
        assert "4 rows" in run("inspect", "v1-unsorted.tar").out
    result = run("verify", "v1-unsorted.tar")
    assert "tar --sort=name" in result.out
    assert result.status == 1


def test_megatron_token_files_are_read_with_the_format_flag(run, converted, tmp_path):
    write_megatron(tmp_path / "a.bin")
    assert "tokens: 5 rows in 1 shard" in run("inspect", "a.bin", "--format", "tokens").out
    assert "5 rows of 1 file: no damage" in run("verify", "a.*", "--format", "tokens").out
    columns, _ = converted("a.bin", "--format", "tokens")
    assert [row.tolist() for row in columns["input_ids"]] == JOINED
    refused = run("index", "a.bin", "--format", "tokens", "--manifest", "a.aiomanifest")
    assert "cannot list tokens files" in refused.error
