import aioloader as al
from aioloader._formats.jsonl import JsonlNode


def cached(data, folder):
    with al.DataLoader(data.map(dict).cache(folder), None, num_workers=0) as loader:
        return list(loader)


def test_a_csv_files_samples_are_made_again_when_a_new_file_changes_their_type(tmp_path):
    (tmp_path / "a.csv").write_text("zip\n1\n")
    assert cached(al.read_csv(tmp_path / "*.csv"), tmp_path / "cache") == [{"zip": 1}]
    (tmp_path / "b.csv").write_text("zip\n007\n")
    samples = cached(al.read_csv(tmp_path / "*.csv"), tmp_path / "cache")
    assert samples == [{"zip": "1"}, {"zip": "007"}]


def test_a_whole_file_that_has_moved_has_its_new_path(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "1.wav").write_bytes(b"x")
    cached(al.read_files(tmp_path / "*" / "*.wav"), tmp_path / ".cache")
    (tmp_path / "cat").rename(tmp_path / "dog")
    [sample] = cached(al.read_files(tmp_path / "*" / "*.wav"), tmp_path / ".cache")
    assert sample["path"] == str(tmp_path / "dog" / "1.wav")


def test_a_format_that_does_not_say_what_its_samples_depend_on_stays_fresh(tmp_path, monkeypatch):
    read_rows = JsonlNode.read_rows

    def with_total(node, indices):
        return [{**row, "of": len(node)} for row in read_rows(node, indices)]

    monkeypatch.delattr(JsonlNode, "depends_on")
    monkeypatch.setattr(JsonlNode, "read_rows", with_total)
    for total, name in enumerate(["b.jsonl", "a.jsonl"], 1):
        (tmp_path / name).write_text('{"id": 1}\n' * 10)
        data = al.read_jsonl(tmp_path / "*.jsonl").cache(tmp_path / "cache", key="same")
        with al.DataLoader(data, None, num_workers=0) as loader:
            assert {sample["of"] for sample in loader} == {10 * total}
