import pytest

import aioloader as al
from tests.support.fixtures import server  # noqa: F401
from tests.support.stores import Bucket, no_cloud  # noqa: F401

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}


@pytest.mark.usefixtures("no_cloud")
def test_remote_images_are_downloaded_once_and_many_at_a_time(server, tmp_path):  # noqa: F811
    bucket, names = Bucket(server), [f"pets/{n % 2}/{n}.jpg" for n in range(24)]
    for name in names:
        bucket.put(name, name.encode())
    cache = al.Cache(tmp_path / "cache", 1 << 30)
    data = al.read_image_folder("s3://b/pets", cache=cache, storage_options=KEYS)
    assert data.classes == ["0", "1"]
    server.requests.clear()
    server.latency = 0.2
    with al.DataLoader(data, 8, shuffle=True, num_workers=0) as loader:
        for _ in range(2):
            images = [image.decode() for batch in loader for image in batch["image"]]
            assert sorted(images) == sorted(names)
    assert len(server.requests) == len(names)
    assert server.peak_in_flight >= 8
