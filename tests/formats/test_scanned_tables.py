"""What CSV and Arrow share: sidecars, and with whole files, ranks, resuming and caching."""

import itertools
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import aioloader as al
from aioloader._cli import main

GOLDEN = Path(__file__).parents[1] / "golden" / "formats" / "tables"
ROWS = 24


def write(path, ids):
    if path.suffix == ".csv":
        path.write_text("data,text\n" + "".join(f'{n},"a\nb"\n' for n in ids))
        return
    table = pa.table({"data": list(ids), "text": ["a\nb"] * len(ids)})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 2)


def write_set(folder, format):
    """Write the numbers up to ``ROWS`` as the column ``data``, and return the files' names."""
    if format == "files":
        for n in range(ROWS):
            (folder / f"{n:02}").write_text(str(n))
    else:
        write(folder / f"0.{format}", range(15))
        write(folder / f"1.{format}", range(15, ROWS))
        assert main(["index", str(folder)]) == 0
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".aioidx")


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr("aioloader._formats.csv.rows._PART_BYTES", 16)
    monkeypatch.setattr("aioloader._formats.csv.node.BLOCK_BYTES", 30)
    monkeypatch.setattr("aioloader._formats.arrow.BLOCK_BYTES", 300)


@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("format", ["csv", "arrow", "files"])
def test_an_epoch_resumes_on_other_ranks_with_each_row_once(server, format, remote):
    names, read = write_set(server.root, format), getattr(al, f"read_{format}")
    files = list(map(server.url, names)) if remote else server.root
    seen = []

    def train(world_size, steps, state=None):
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "num_workers": int(rank == 2)}
            with al.DataLoader(read(files), 2, shuffle=True, seed=1, **options) as loader:
                if state:
                    loader.load_state_dict(state)
                for batch in itertools.islice(loader, steps):
                    seen.extend(map(int, batch["data"]))
                last = loader.state_dict()
        return last

    train(3, None, train(2, 3))
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.parametrize("format", ["csv", "arrow"])
def test_a_sidecar_of_version_1_spares_the_scan(server, format):
    shutil.copytree(GOLDEN, server.root, dirs_exist_ok=True)
    data = getattr(al, f"read_{format}")(server.url(f"v1.{format}"))
    assert len(data) == 3
    assert list(data) == [
        {"id": 1, "zip": "007", "price": 0.5},
        {"id": None, "zip": "a\nb", "price": 2.0},
        {"id": 3, "zip": "", "price": None},
    ]
    # It would name a sidecar that is ignored, or that differs from what a scan finds today.
    assert main(["verify", str(server.root / f"v1.{format}")]) == 0


def test_a_remote_csv_with_no_sidecar_is_downloaded_once_with_a_warning(server):
    write(server.root / "a.csv", range(100_000))
    data = al.read_csv(server.url("a.csv"))
    with pytest.warns(UserWarning, match="Run `aioloader index` on them once"):
        assert len(data) == 100_000
    assert data[-1]["data"] == 99_999
    assert server.bytes_sent < 1.1 * (server.root / "a.csv").stat().st_size


@pytest.mark.parametrize("format", ["csv", "arrow"])
@pytest.mark.parametrize("fault", ["damaged", "out of date"])
def test_a_sidecar_that_does_not_fit_is_ignored(tmp_path, format, fault):
    path, sidecar = tmp_path / f"a.{format}", tmp_path / f"a.{format}.aioidx"
    write(path, [1, 2])
    assert main(["index", str(path)]) == 0
    if fault == "damaged":
        sidecar.write_bytes(sidecar.read_bytes().replace(b'"rows":2', b'"rows":1'))
    else:
        write(path, [3, 4])
    with pytest.warns(UserWarning, match=fault):
        assert len(getattr(al, f"read_{format}")(path)) == 2


def test_a_sidecar_is_ignored_under_other_arguments(tmp_path):
    (tmp_path / "a.csv").write_text("a;b\n1,234;x\n")
    assert main(["index", str(tmp_path), "--decimal", "."]) == 0
    with pytest.warns(UserWarning, match="written with other arguments"):
        assert al.read_csv(tmp_path, decimal=",")[0]["a"] == 1.234


def test_a_lasting_cache_serves_a_file_in_the_types_of_each_set(tmp_path):
    (tmp_path / "a.csv").write_text("zip\n1\n")
    (tmp_path / "b.csv").write_text("zip\n007\n")
    cache = tmp_path / "cache"
    assert al.read_csv(tmp_path / "a.csv", cache=cache)[0] == {"zip": 1}
    assert al.read_csv(tmp_path / "*.csv", cache=cache)[0] == {"zip": "1"}
