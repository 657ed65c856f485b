import asyncio
import contextlib
import json
import runpy
import socket
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn

import aioloader as al
from tests.service.datasets import Resident, until


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fastapi_service.py"))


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


async def test_a_full_queue_answers_503_and_loses_no_accepted_request(example):
    release = threading.Event()

    def held(features):
        release.wait(20)
        return total(features)

    async with serving(example["create_app"]([], held, batch_size=2, queue_size=2)) as client:
        asked = [ask(client, number) for number in range(30)]
        refused, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        release.set()
        answers = await asyncio.gather(*asked)
    assert {task.result().status_code for task in refused} == {503}
    accepted = {n: one.json()["score"] for n, one in enumerate(answers) if one.status_code != 503}
    assert len(accepted) >= 2
    assert list(accepted) == list(accepted.values())
