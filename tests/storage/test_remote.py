import asyncio
import contextlib
import gc
import logging
import math
import pickle
import time
import traceback

import psutil
import pytest
from blockbuster import blockbuster_ctx

from aioloader._base.context import update_io_context
from aioloader._base.errors import DataError, StorageFailure
from aioloader._storage.cache.api import Cache
from aioloader._storage.storage import Storage, publish
from tests.storage.helpers import BLOCK, QUICK, Holder, cached, put, python, spans

SECRET = "c2VjcmV0LXNpZ25hdHVyZQ"


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "cut", "stall"])
async def test_a_passing_fault_is_retried_counted_and_logged(server, io_counts, caplog, fault):
    data = put(server.root, "a", 500_000)
    options = QUICK | ({"read_timeout": "300ms"} if fault == "stall" else {})
    (file,) = await Storage(options=options).find(server.url(f"a?sig={SECRET}"))
    server.inject(fault, times=2)
    with caplog.at_level(logging.WARNING, "aioloader"):
        assert await file.aread(0, file.size) == data
    assert (io_counts.retries, io_counts.bytes_fetched) == (2, len(data))
    assert caplog.text.count(server.url("a")) == 2
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (404, FileNotFoundError, "no object"),
        (403, PermissionError, "denied"),
        (401, PermissionError, "denied"),
        (400, OSError, "400 Bad Request"),
        (503, OSError, "after 4 attempts"),
        ("drop", OSError, "after 4 attempts"),
    ],
)
async def test_a_lasting_fault_is_a_clear_error_with_no_secret(server, fault, kind, words):
    put(server.root, "a", 10)
    url = server.url(f"a?X-Amz-Signature={SECRET}").replace("//", f"//user:{SECRET}@")
    storage = Storage(options=QUICK)
    (file,) = await storage.find(url)
    server.inject(fault, times=math.inf)
    for call in (lambda: storage.find(url), lambda: file.aread(0, 5)):
        with pytest.raises(kind, match=words) as caught:
            await call()
        error = caught.value
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, StorageFailure)
        assert server.url("a") in str(copy)
        while error is not None:
            assert SECRET not in "".join(traceback.format_exception(error))
            error = error.__cause__ or error.__context__


@pytest.mark.parametrize("etags", ["strong", "weak", None])
@pytest.mark.parametrize("size", [10, 3 * BLOCK + 1])
async def test_an_object_that_changes_is_named(server, etags, size):
    server.etags = etags
    put(server.root, "a", 3 * BLOCK)
    (file,) = await Storage().find(server.url("a"))
    await file.aread(0, 10)
    put(server.root, "a", size)
    with pytest.raises(DataError, match="/a has changed") as caught:
        await file.aread(2 * BLOCK, 10)
    assert isinstance(caught.value, StorageFailure)


async def test_a_server_that_ignores_ranges_is_refused_unless_the_file_is_one_block(server):
    server.ranges = False
    small, _ = put(server.root, "small", 1000), put(server.root, "large", 2 * BLOCK)
    files = await Storage().find(server.url("{small,large}"))
    assert await files[0].aread(5, 5) == small[5:10]
    with pytest.raises(OSError, match="/large: the server ignores Range"):
        await files[1].aread(BLOCK, 5)


@pytest.mark.parametrize("size", [0, 100])
async def test_a_url_that_is_signed_for_get_alone_opens(server, size):
    data = put(server.root, "a b+c", size)
    server.signature = f"sig={SECRET}%2B"
    server.inject(403)  # The HEAD request.
    (file,) = await Storage().find(server.url(f"a%20b%2Bc?{server.signature}"))
    assert await file.aread(0, file.size) == data


async def test_the_cache_is_keyed_on_url_and_version_but_not_on_signature(server, tmp_path):
    async def downloads(query):
        before = server.bytes_sent
        (file,) = await Storage(cache).find(server.url(f"a?{query}"))
        assert await file.aread(0, 100) == data
        assert SECRET not in repr(file) + file.name + file.version
        return server.bytes_sent > before

    cache, data = Cache(tmp_path / "cache", BLOCK), put(server.root, "a", 100)
    assert await downloads(f"X-Amz-Date=1&X-Amz-Signature={SECRET}")
    assert not await downloads("X-Amz-Date=2&X-Amz-Signature=renewed")
    assert await downloads("sv=1&se=1&sig=a&id=1")
    assert not await downloads("sv=1&se=2&sig=b&id=1")
    for query in ("token=A", "token=B", "st=1", "st=2", "sig=1", "sig=2", "a=%FE", "a=%FF"):
        assert await downloads(query)
    assert await downloads("versionId=7")
    data = put(server.root, "a", 100, seed=1)
    assert await downloads("versionId=7")
    assert not [path for path in cached(cache) if SECRET in f"{path}{path.read_bytes()}"]


@pytest.mark.parametrize("status", [200, 404])
@pytest.mark.parametrize("ranges", [True, False])
async def test_a_head_that_denies_a_file_is_not_believed(server, status, ranges):
    data, server.ranges = put(server.root, "a", 100), ranges
    server.route = lambda request: (status, {}) if request.method == "HEAD" else None
    (file,) = await Storage().find(server.url("a"))
    assert await file.aread(0, file.size) == data


async def test_a_server_that_has_answered_is_retried_until_the_timeout(server):
    backoff = {"backoff": {"init_backoff": 0.001, "max_backoff": 0.001}}
    put(server.root, "a", 1)
    server.inject(503, times=30)
    assert await Storage(options={"retry_config": backoff}).find(server.url("a"))
    server.inject(429, times=math.inf)
    began = time.monotonic()
    with pytest.raises(OSError, match=r"429.*raise retry_timeout"):
        await Storage(options={"retry_config": backoff, "retry_timeout": 0.3}).find(server.url("a"))
    assert time.monotonic() - began >= 0.3


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
async def test_the_pause_that_a_server_asks_for_is_kept(server, header):
    def throttle(request):
        times.append(time.monotonic())
        return (429, header) if len(times) <= 5 else None

    options = {"retry_config": {"backoff": {"init_backoff": 0.001}}}
    times, server.route = [], throttle
    put(server.root, "a", 1)
    assert await Storage(options=options).find(server.url("a"))
    assert times[5] - times[4] >= 1
    server.route = lambda request: (503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with pytest.raises(OSError, match="asks for a pause of"):
        await Storage(options=options).find(server.url("a"))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("fault", [400, 405, 500, "drop"])
async def test_any_lasting_refusal_of_a_sidecar_is_its_absence(server, tmp_path, fault, given):
    options = {"retry_config": {"backoff": {"init_backoff": 0.001}}}
    storage = Storage(Cache(tmp_path / "cache", BLOCK) if given else None, options)
    put(server.root, "a", 1)
    index = put(server.root, "a.index", 5)
    (file,) = await storage.find(server.url("a"))
    server.inject(503, times=20)  # An outage of the whole server is waited for.
    assert await storage.read_small_beside(file, "a.index") == index
    server.inject(fault, times=math.inf, path="a.index")
    with pytest.raises(FileNotFoundError):
        await storage.read_small_beside(file, "a.index")
    with pytest.raises(FileNotFoundError):
        await storage.find_beside(file, "a.index")


async def test_a_pause_that_is_too_long_to_keep_delays_no_other_request(server):
    options = {"retry_config": {"backoff": {"init_backoff": 0.001}}}
    storage, content = Storage(options=options), put(server.root, "a", 1)
    server.route = lambda request: None if request.path == "a" else (429, {"Retry-After": 3600})
    (file,) = await storage.find(server.url("a"))
    async with asyncio.timeout(60):  # A request that waits does so for retry_timeout.
        with pytest.raises(FileNotFoundError):
            await storage.read_small_beside(file, "a.index")
        assert await file.aread(0, 1) == content


async def test_times_and_counts_may_be_text_as_on_a_command_line_and_are_checked_at_once(server):
    put(server.root, "a", 1)
    server.inject(503)
    options = {"timeout": "30", "read_timeout": "9s", "retry_timeout": "60", "max_retries": "3"}
    assert await Storage(options=options).find(server.url("a"))
    with pytest.raises(ValueError, match=r"max_backoff .* must be a number, not 'soon'"):
        Storage(options={"retry_config": {"backoff": {"max_backoff": "soon"}}})


async def test_a_bad_option_is_named_and_no_key_is(server):
    options = {"endpoint": server.url(), "key": "dummy", "secret": SECRET, "regoin": "here"}
    with pytest.raises(OSError, match="regoin") as caught:
        await Storage(options=options).find("s3://bucket/a")
    assert SECRET not in str(caught.value)
    assert not server.requests


async def test_only_used_bytes_are_downloaded(server):
    data = put(server.root, "a", 8 * BLOCK)
    storage = Storage()
    (file,) = await storage.find(server.url("a"))
    assert await file.aread(0, 65536) == data[:65536]
    assert server.bytes_sent == 65536
    files = storage.fileset([file.restricted([(BLOCK + 7, 1000), (5 * BLOCK, BLOCK + 9)])])
    wanted = spans((0, BLOCK + 10, 5), (0, 6 * BLOCK - 1, 2))
    async with files.hold(wanted):
        assert files.read(wanted) == [
            data[BLOCK + 10 : BLOCK + 15],
            data[6 * BLOCK - 1 : 6 * BLOCK + 1],
        ]
    assert server.bytes_sent == 65536 + 1000 + BLOCK + 9


async def test_holds_share_downloads_within_the_concurrency_and_in_order(server, io_counts):
    update_io_context(concurrency=3)
    put(server.root, "a", 12 * BLOCK)
    storage = Storage()
    files = storage.fileset(await storage.find(server.url("a")))
    server.latency = 0.1
    holders = [Holder(lambda n=n: files.hold(spans((0, n * BLOCK, 2 * BLOCK)))) for n in range(11)]
    for holder in holders:
        await holder.entered.wait()
    for holder in holders:
        await holder.leave()
    blocks = [request.start // BLOCK for request in server.requests if request.length]
    assert sorted(blocks) == list(range(12))
    assert all(block < place + 3 for place, block in enumerate(blocks))
    assert server.peak_in_flight == 3
    assert io_counts.bytes_fetched == 12 * BLOCK


@pytest.mark.parametrize("keep", [True, False])
async def test_chunks_are_kept_only_on_request(server, keep):
    data = put(server.root, "a", 3 * BLOCK + 5)
    (file,) = await Storage().find(server.url("a"))
    assert b"".join([chunk async for chunk in file.chunks(keep=keep)]) == data
    assert await file.aread(0, file.size) == data
    assert server.bytes_sent == len(data) * (1 if keep else 2)


@pytest.mark.slow
async def test_an_abandoned_stream_or_hold_leaves_no_task_and_no_claim(server, tmp_path):
    data = put(server.root, "a", 20 * BLOCK)
    storage = Storage(Cache(tmp_path / "cache", 50 * BLOCK))
    (file,) = await storage.find(server.url("a"))
    tasks = asyncio.all_tasks()
    async with contextlib.aclosing(file.chunks()) as chunks:
        await anext(chunks)
    assert asyncio.all_tasks() == tasks
    server.gate.clear()
    holder = Holder(lambda: storage.fileset([file]).hold(spans((0, 19 * BLOCK, 1))))
    await asyncio.to_thread(server.wait_for, lambda: server.requests[-1].start == 19 * BLOCK)
    holder.task.cancel()
    await asyncio.wait([holder.task])
    server.gate.set()
    assert await asyncio.wait_for(file.aread(0, file.size), 20) == data
    assert not [f for f in psutil.Process().open_files() if f.path.startswith(storage._cache.path)]


async def test_a_cancelled_hold_hangs_up_without_the_garbage_collector(server):
    def connected():
        return any(c.raddr and c.raddr.port == server.port for c in process.net_connections())

    put(server.root, "a", 2 * BLOCK)
    storage, process = Storage(), psutil.Process()
    files = storage.fileset(await storage.find(server.url("a")))
    server.inject("stall", times=math.inf)
    gc.disable()
    try:
        holder = Holder(lambda: files.hold(spans((0, 0, 2 * BLOCK))))
        await asyncio.to_thread(server.wait_for, lambda: server.bytes_sent == 2 * BLOCK)
        assert connected()
        holder.task.cancel()
        await asyncio.wait([holder.task])
        deadline = time.monotonic() + 4
        while connected():
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)
    finally:
        gc.enable()


@pytest.mark.parametrize("given", [False, True])
async def test_nothing_blocks_the_loop(server, tmp_path, given):
    data = put(server.root, "a", 3 * BLOCK)
    storage = Storage(Cache(tmp_path / "cache", 2 * BLOCK) if given else None)
    with blockbuster_ctx("aioloader"):
        files = await storage.find([server.url("a"), server.root / "a*"])
        for file in files:
            assert await file.aread(5, 5) == data[5:10]
            assert b"".join([chunk async for chunk in file.chunks()]) == data
            await storage.remember(file, "tag", b"note")
            async with (
                storage.fileset([file]).hold(spans((0, 0, BLOCK))),
                storage.decoded_entry(file, "tag", lambda output: output.write(b"x")).hold(),
            ):
                await storage.recall(file, "tag")


async def test_http_cannot_take_a_sidecar(server):
    put(server.root, "a", 1)
    (file,) = await Storage().find(server.url("a"))
    with pytest.raises(OSError, match=r"a\.index: HTTP is read-only"):
        await publish(file, "a.index", b"")


@pytest.mark.slow
def test_a_forked_process_reads_the_cache_and_downloads_what_it_misses(server, scratch):
    put(server.root, "a", 3 * BLOCK)
    script = """
(file,) = asyncio.run(Storage().find(sys.argv[1]))
data = file.read(0, BLOCK)
if not os.fork():
    print(file.read(0, BLOCK) == data, len(file.read(2 * BLOCK, BLOCK)), flush=True)
    os._exit(0)
os.wait()
"""
    with python(script, server.url("a")) as child:
        assert child.communicate()[0].split() == ["True", str(BLOCK)]
