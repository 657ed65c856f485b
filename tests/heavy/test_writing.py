"""``write`` with other libraries' readers, a bucket, torchrun and Dask, and its two examples."""

import io
import json
import logging
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import numpy as np
import pyarrow.parquet as pq
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from PIL import Image
from werkzeug.serving import make_server

import aioloader as al
from tests.support.server import Server
from tests.writing import jobs
from tests.writing.jobs import FORMATS, parts, read_back

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [jobs.document(number)["input_ids"] for number in range(300)]


def write(format, folder, data=None, **options):
    data = jobs.indexed(300) if data is None else data
    data = data.map(jobs.for_tar) if format == "tar" else data
    return al.write(data, folder, format=format, **{"num_workers": 0} | options)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    options |= {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen(command, **options)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def kill_at_first_part(process, folder):
    while not parts(folder):
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


READERS = """
import datasets, glob, json, sys, webdataset
root = sys.argv[1]
shards = sorted(glob.glob(f"{root}/tar/*.tar"))
found = [
    datasets.load_dataset(f"{root}/parquet", split="train")["input_ids"],
    datasets.load_dataset("parquet", data_dir=f"{root}/parquet", split="train")["input_ids"],
    datasets.load_dataset(f"{root}/jsonl", split="train")["input_ids"],
    datasets.load_dataset("json", data_dir=f"{root}/jsonl", split="train")["input_ids"],
    datasets.load_dataset("webdataset", data_dir=f"{root}/tar", split="train")["input_ids.json"],
    [one["input_ids.json"] for one in webdataset.WebDataset(shards, shardshuffle=False).decode()],
]
print(json.dumps(list(map(list, found))))
"""


def test_hugging_face_datasets_and_webdataset_read_the_folders(tmp_path):
    for format in ("parquet", "jsonl", "tar"):
        write(format, tmp_path / format)
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    assert json.loads(output_of(python("-c", READERS, tmp_path, env=environment))) == [ROWS] * 6


def test_tensors_of_any_type_are_stored(tmp_path):
    import torch

    def model(batch):
        numbers = torch.tensor(batch["n"], dtype=torch.bfloat16, requires_grad=True)
        return {"score": numbers, "pair": numbers[:, None].expand(-1, 2).half()}

    al.write([{"n": 1}, {"n": 2}], tmp_path, fn=model, num_workers=0)
    rows = [{"score": n, "pair": [n, n]} for n in (1, 2)]
    assert pq.read_table(tmp_path).to_pylist() == rows


class FaultyS3:
    """An S3 server on loopback, which asks ``fault`` what to do with each request."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.fault = lambda method, path: None
        endpoint = f"http://127.0.0.1:{self.server.port}"
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret"}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        self.options = {"endpoint": endpoint, "region": "us-east-1", **keys}
        self.options["retry_config"] = {"init_backoff": 0.01}

    def folder(self):
        self.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
        return f"s3://{name}/some/out"

    def _serve(self, environ, respond):
        fault = self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        if fault is None:
            return self._app(environ, respond)
        if fault == "after storing":
            list(self._app(environ, lambda *_: None))
        else:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden" if fault == "denied" else "500 Oops", [("Content-Length", "0")])
        return []


@pytest.fixture
def s3():
    s3 = FaultyS3()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(s3.server.serve_forever, 0.02)
        yield s3
        s3.server.shutdown()
    s3.client.close()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore:.*have no sidecar index")
def test_a_bucket_that_fails_now_and_then_and_later_for_good_gets_each_row_once(format, s3):
    folder, options = s3.folder(), {"storage_options": s3.options}
    faults = iter([None, "before storing", None, "after storing", None] * 1000)
    s3.fault = lambda _, path: "denied" if "out/part-000002" in path else next(faults)
    with pytest.raises(PermissionError, match="part-000002"):
        write(format, folder, **options)
    s3.fault = lambda *_: next(faults)
    with pytest.raises(al.DataError, match="is unfinished"):
        read_back(folder, format, **options)

    results = [write(format, folder, rank=rank, world_size=2, **options) for rank in range(2)]
    assert 0 < sum(result.written for result in results) <= 300 - 128
    assert read_back(folder, format, **options) == ROWS
    assert write(format, folder, **options).written == 0


def test_a_bucket_is_overwritten_and_takes_large_parts_and_wider_types(s3):
    folder, options = s3.folder(), {"storage_options": s3.options}
    write("jsonl", folder, **options)
    large = np.random.default_rng(0).bytes(33 << 20)
    rows = [{"content": large if number == 99 else None} for number in range(100)]
    write("parquet", folder, al.dataset(rows).map(dict), overwrite=True, **options)

    bucket = folder.split("/")[2]
    keys = [one["Key"] for one in s3.client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert all(key.endswith(("-v2.parquet", "-v2.json", "job.json")) for key in keys)
    bodies = [s3.client.get_object(Bucket=bucket, Key=key)["Body"] for key in keys[-2:]]
    first, second = (pq.read_table(io.BytesIO(body.read())) for body in bodies)
    assert first.schema == second.schema
    assert first.to_pylist() + second.to_pylist() == rows


ON_DASK = """
import distributed, pathlib, sys
import aioloader as al
from tests.writing import jobs

root = pathlib.Path(sys.argv[1])
dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
with distributed.Client(n_workers=1, host="127.0.0.1", scheduler_kwargs=dashboard) as client:
    data = jobs.table(300, root).flat_map(lambda sample: [sample])
    al.write(data, root / "out", executor=client.get_executor(), num_workers=2)
"""


def test_a_dask_cluster_encodes_the_parts(tmp_path):
    output_of(python("-c", ON_DASK, tmp_path, cwd=EXAMPLES.parent))
    assert read_back(tmp_path / "out") == ROWS


@pytest.mark.timeout(400)
def test_the_embedding_example_is_killed_and_then_finished_under_torchrun(tmp_path):
    topics = ["The cat sat on a mat.", "A kitten is on the rug.", "Interest rates rose again."]
    rows = [{"id": number, "text": topics[number % 3]} for number in range(1500)]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = tmp_path / "out"
    example = EXAMPLES / "embed_corpus.py", tmp_path / "corpus.jsonl", out
    kill_at_first_part(python(*example), out)
    done = sum(pq.read_metadata(part).num_rows for part in parts(out))
    assert 0 < done < 1500

    # Two launchers stand for two machines.
    # They meet through a file, since torchrun's own server would listen on every address.
    launcher = [
        *("-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meet"),
    ]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TMPDIR": str(tmp_path)}
    nodes = [python(*launcher, *example, env=environment) for _ in range(2)]
    written = [int(output_of(node).split()[1]) for node in nodes]
    assert min(written) > 0
    assert sum(written) == 1500 - done

    table = pq.read_table(out)
    assert table["id"].to_pylist() == list(range(1500))
    vectors = np.array(table["embedding"].to_pylist())
    assert np.allclose(vectors, np.tile(vectors[:3], (500, 1)), atol=1e-4)
    assert vectors.shape[1] == 384
    assert vectors[0] @ vectors[1] > 0.3 > vectors[0] @ vectors[2]


def test_the_download_example_is_killed_and_then_finished_on_a_flaky_server(tmp_path):
    (site := tmp_path / "site").mkdir()
    alive = [number for number in range(600) if not 400 <= number < 480]
    for number in alive:
        Image.new("RGB", (8 + number, 8)).save(site / f"{number}.jpg")
    out = tmp_path / "out"
    with Server(site, latency=0.01) as server:
        for number in alive[::7]:
            server.inject([503, "drop", "cut"][number % 3], times=2, path=f"{number}.jpg")
        urls = [server.url(f"{number}.jpg") for number in range(600)]
        (tmp_path / "urls.txt").write_text("\n".join(urls))
        example = EXAMPLES / "download_images.py", tmp_path / "urls.txt", out
        server.inject("stall", path="599.jpg")  # The first run cannot end before it is killed.
        kill_at_first_part(python(*example), out)
        server.heal()
        server.inject(503, times=2, path="598.jpg")
        lines = output_of(python(*example)).splitlines()

    assert lines[1:] == [f"Gave up on {url}" for url in urls[400:480]]
    data = al.read_tar(out)
    samples = [data[row] for row in range(len(data))]
    assert [json.loads(one["json"])["url"] for one in samples] == [urls[n] for n in alive]
    assert [one["jpg"] for one in samples] == [(site / f"{n}.jpg").read_bytes() for n in alive]
