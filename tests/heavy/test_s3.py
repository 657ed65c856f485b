"""Storage against an S3 server on loopback, with dummy keys."""

import logging
import pickle
import uuid

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

import aioloader
from aioloader._storage.storage import Storage, publish
from tests.storage.helpers import BLOCK, spans

CONTENT = np.random.default_rng(0).bytes(2 * BLOCK + BLOCK // 2)


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.options = {"endpoint": endpoint, "access_key_id": "dummy", "region": "us-east-1"}
        self.options["secret_access_key"] = "dummy-secret"
        self.client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy-secret",
            region_name="us-east-1",
        )
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data=b"x"):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def url(self, key):
        return f"s3://{self.name}/{key}"

    async def find(self, key):
        return await Storage(options=self.options).find(self.url(key))


@pytest.fixture
def bucket(endpoint):
    bucket = Bucket(endpoint)
    yield bucket
    bucket.client.close()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("set/*.tar", ["set/0.tar", "set/1.tar", "set/a b+c%[1].tar"]),
        ("set/{1..0}.tar", ["set/1.tar", "set/0.tar"]),
        ("**/2.tar", ["set/deep/2.tar"]),
        ("*/?.tar", ["set/0.tar", "set/1.tar"]),
        ("*", ["top"]),
        ("set/a b+c%[1].tar", ["set/a b+c%[1].tar"]),
    ],
)
async def test_patterns_find_objects_that_then_read(bucket, pattern, expected):
    for key in ("set/1.tar", "set/0.tar", "set/deep/2.tar", "set/a b+c%[1].tar", "top"):
        bucket.put(key, key.encode())
    files = await bucket.find(pattern)
    assert [file.name for file in files] == list(map(bucket.url, expected))
    assert [(await file.aread(0, file.size)).decode() for file in files] == expected


async def test_ranges_read_exactly_and_a_new_version_is_refused(bucket):
    bucket.put("a", CONTENT)
    files = pickle.loads(pickle.dumps(Storage().fileset(await bucket.find("a"))))
    async with files.hold(wanted := spans((0, BLOCK - 5, 10))):
        assert files.read(wanted) == [CONTENT[BLOCK - 5 : BLOCK + 5]]
    bucket.put("a", CONTENT[::-1])
    with pytest.raises(aioloader.DataError, match="/a has changed"):
        files.read(spans((0, 2 * BLOCK, 10)))


@pytest.mark.parametrize(
    ("key", "kind", "words"),
    [
        ("absent", FileNotFoundError, "no object at"),
        ("set", IsADirectoryError, "is a folder"),
        ("set/*.zip", FileNotFoundError, "No object matches"),
    ],
)
async def test_each_bad_key_has_its_own_message(bucket, key, kind, words):
    bucket.put("set/a")
    with pytest.raises(kind, match=words) as caught:
        await bucket.find(key)
    assert bucket.url(key) in str(caught.value)


async def test_a_key_that_obstore_rejects_is_an_error_only_if_the_pattern_names_it(bucket):
    for key in ("set/", "set/a b+c", "set//odd", "set/deep/d"):
        bucket.put(key, b"" if key.endswith("/") else b"x")
    with pytest.raises(OSError, match="set//odd"):
        await bucket.find("set/**")
    files = await bucket.find("set/**/[ad]*")
    assert [file.name for file in files] == [bucket.url("set/a b+c"), bucket.url("set/deep/d")]
    assert [await file.aread(0, 1) for file in files] == [b"x", b"x"]


async def test_a_sidecar_is_published_beside_its_object(bucket):
    bucket.put("set/a")
    (file,) = await bucket.find("set/a")
    await publish(file, "a.index", b"index")
    assert await (await file.sibling("a.index")).aread(0, 5) == b"index"


async def test_a_presigned_url_needs_no_keys(bucket):
    bucket.put("a b", CONTENT)
    url = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "a b"})
    (file,) = await Storage().find(url)
    assert await file.aread(0, file.size) == CONTENT
    assert "?" not in file.name


async def test_a_mindrecord_set_trains_from_a_bucket(bucket, tmp_path):
    with aioloader.MindRecordWriter(tmp_path / "train.mindrecord", shards=2) as writer:
        for number in range(100):
            writer.write({"id": number, "blob": bytes([number]) * 1000})
    for path in tmp_path.glob("train.mindrecord?"):
        bucket.put(path.name, path.read_bytes())
    data = aioloader.read_mindrecord(
        bucket.url("train.mindrecord0"), storage_options=bucket.options
    )
    async with aioloader.DataLoader(data, 10, shuffle=True, num_workers=2) as loader:
        rows = [row async for b in loader for row in zip(b["id"], b["blob"], strict=True)]
    assert sorted(rows) == [(number, bytes([number]) * 1000) for number in range(100)]
