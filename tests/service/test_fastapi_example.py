import asyncio
import contextlib
import json
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn

import aioloader as al
from tests.service.datasets import Resident, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi_service.py"
HELD_SERVICE = """
import runpy, socket, sys, uvicorn

def model(features):
    sys.stdin.read()
    print(*features[:, 0].astype(int), flush=True)
    return features.sum(axis=1)

app = runpy.run_path(sys.argv[1])["create_app"]([], model, batch_size=2)
uvicorn.Server(uvicorn.Config(app, access_log=False)).run([socket.socket(fileno=int(sys.argv[2]))])
"""


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=20) as client:
                yield client
        finally:
            server.should_exit = True
            await task


def total(features):
    return features.sum(axis=1)


def ask(client, number):
    return asyncio.create_task(client.post("/predict", json={"features": [number, 0, 0]}))


async def until_counted(client, **counts):
    async with asyncio.timeout(20):
        while not counts.items() <= (await client.get("/stats")).json().items():
            await asyncio.sleep(0.01)


async def test_each_client_is_streamed_its_own_epoch(example):
    data = al.read_mindrecord(example["SHAPES"], columns=["label"])

    async def labels(seed):
        async with client.stream("GET", "/batches", params={"size": 100, "seed": seed}) as response:
            return [n async for line in response.aiter_lines() for n in json.loads(line)["label"]]

    async with serving(example["create_app"](data, total)) as client:
        first, again, other = await asyncio.gather(labels(0), labels(0), labels(1))
        assert (await client.get("/batches", params={"size": 0})).status_code == 422
    assert first == again != other
    assert sorted(first) == sorted(other) == sorted(data[at]["label"] for at in range(len(data)))


async def test_a_disconnect_closes_the_clients_loader(example):
    class Stalling(Resident):
        reads = 0

        async def pause(self, index):
            self.reads += 1
            await asyncio.sleep(3600 if self.reads > 2 else 0)

    rows = Stalling(1000)
    app = example["create_app"](rows.map(lambda value: {"id": value}), total)
    async with serving(app) as client:
        async with (
            client.stream("GET", "/batches", params={"size": 2}) as response,
            contextlib.aclosing(response.aiter_lines()) as lines,
        ):
            assert len(json.loads(await anext(lines))["id"]) == 2
            assert rows.events == ["enter"]
        await until(lambda: rows.events == ["enter", "exit"])


async def test_requests_are_answered_in_batches(example):
    async with serving(example["create_app"]([], total, batch_size=4, max_wait=3600)) as client:
        answers = await asyncio.gather(*(ask(client, number) for number in range(8)))
    assert [one.json() for one in answers] == [{"score": n, "batch_size": 4} for n in range(8)]


async def test_a_lone_request_is_answered_even_after_the_model_has_failed(example):
    def picky(features):
        return total(features) + 1 // int(features[0, 0])

    async with serving(example["create_app"]([], picky)) as client:
        failed = await client.post(
            "/predict", json={"features": [0, 0, 0]}, headers={"connection": "close"}
        )
        assert failed.status_code == 500
        assert (await ask(client, 5)).json() == {"score": 5, "batch_size": 1}


class Held:
    """A model that waits to be released, and lists the requests that it is given."""

    def __init__(self):
        self.release, self.seen = threading.Event(), []

    def __call__(self, features):
        self.release.wait(20)
        self.seen += features[:, 0].tolist()
        return total(features)


async def test_overload_answers_503_and_each_accepted_request_once(example):
    model = Held()
    async with serving(example["create_app"]([], model, batch_size=2, queue_size=5)) as client:
        asked = [ask(client, number) for number in range(30)]
        await until_counted(client, pending=5, refused=25)
        model.release.set()
        answers = await asyncio.gather(*asked)
    accepted = {n: one.json()["score"] for n, one in enumerate(answers) if one.status_code != 503}
    assert len(accepted) == 5
    assert list(accepted) == list(accepted.values()) == sorted(model.seen)


async def test_clients_that_disconnect_disturb_no_other_and_keep_no_place(example, caplog):
    model = Held()
    async with serving(example["create_app"]([], model, batch_size=3)) as client:
        asked = [ask(client, number) for number in range(8)]
        await until_counted(client, pending=8)
        for task in asked[::2]:
            task.cancel()
        await asyncio.wait(asked[::2])
        model.release.set()
        assert [(await one).json()["score"] for one in asked[1::2]] == [1, 3, 5, 7]
        await until_counted(client, pending=0, failed=0)
    assert len(model.seen) == len(set(model.seen))
    assert not caplog.records


@pytest.mark.slow
async def test_after_sigterm_each_accepted_request_is_answered_once():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HELD_SERVICE, EXAMPLE, str(fd), pass_fds=[fd], **pipes
        )
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
            await client.get("/stats")
            asked = [ask(client, number) for number in range(7)]
            await until_counted(client, pending=7)
            process.send_signal(signal.SIGTERM)
            await process.stderr.readuntil(b"Shutting down")
            process.stdin.close()
            assert [(await one).json()["score"] for one in asked] == list(range(7))
        seen, log = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    assert sorted(map(int, seen.split())) == list(range(7))
    assert b"Application shutdown complete" in log
    assert b"Traceback" not in log
