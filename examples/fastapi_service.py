"""A service that streams batches to its clients, and answers predictions in micro-batches.

pip install fastapi uvicorn
python examples/fastapi_service.py
curl localhost:8000/batches?size=4
curl localhost:8000/predict -H 'content-type: application/json' -d '{"features": [1, 2, 3]}'
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

import aioloader as al

SHAPES = Path(__file__).parent / "data" / "shapes.mindrecord0"
WEIGHTS = np.array([0.5, -1.0, 2.0])

Model = Callable[[np.ndarray], np.ndarray]


class Question(BaseModel):
    features: Annotated[list[float], Field(min_length=3, max_length=3)]


class Pending(NamedTuple):
    features: list[float]
    answer: asyncio.Future[dict[str, Any]]


class Predictor:
    """A stream of requests, which a loader cuts into batches for the model."""

    def __init__(self, model: Model, queue_size: int) -> None:
        self._model = model
        self._queue: asyncio.Queue[Pending] = asyncio.Queue(queue_size)

    async def ask(self, features: list[float]) -> dict[str, Any]:
        """Wait for a prediction, or raise ``asyncio.QueueFull`` at once."""
        answer = asyncio.get_running_loop().create_future()
        self._queue.put_nowait(Pending(features, answer))
        return await answer

    async def __aiter__(self) -> AsyncIterator[Pending]:
        while True:
            yield await self._queue.get()

    async def serve(self, batch_size: int, max_wait: float) -> None:
        # Futures cannot leave this process, so there are no workers.
        loader = al.DataLoader(self, batch_size, max_wait=max_wait, collate_fn=list, num_workers=0)
        async with loader:
            async for batch in loader:
                await self._answer(batch)

    async def _answer(self, batch: list[Pending]) -> None:
        try:
            scores = await asyncio.to_thread(self._model, np.array([one.features for one in batch]))
        except Exception as error:  # It fails this batch's requests, and the service goes on.
            for one in batch:
                if not one.answer.done():
                    one.answer.set_exception(error)
            return
        for one, score in zip(batch, scores.tolist(), strict=True):
            if not one.answer.done():
                one.answer.set_result({"score": score, "batch_size": len(batch)})


class BatchResponse(StreamingResponse):
    """A line of JSON for each batch. The loader closes however the response ends."""

    def __init__(self, loader: al.DataLoader) -> None:
        super().__init__((as_line(batch) async for batch in loader), media_type="application/jsonl")
        self._loader = loader

    async def __call__(self, *arguments: Any) -> None:
        # After a disconnect the generator is only dropped, so the loader is not closed in there.
        async with self._loader:
            await super().__call__(*arguments)


def as_line(batch: dict[str, np.ndarray]) -> str:
    return json.dumps({name: column.tolist() for name, column in batch.items()}) + "\n"


def create_app(
    data: Any, model: Model, *, batch_size: int = 32, max_wait: float = 0.005, queue_size: int = 256
) -> FastAPI:
    predictor = Predictor(model, queue_size)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            serving = group.create_task(predictor.serve(batch_size, max_wait))
            yield
            serving.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.get("/batches")
    async def batches(size: Annotated[int, Query(ge=1, le=4096)] = 32, seed: int = 0):
        # Without workers, a loader costs two threads. A slow client slows only its own.
        return BatchResponse(al.DataLoader(data, size, shuffle=True, seed=seed, num_workers=0))

    @app.post("/predict")
    async def predict(question: Question):
        try:
            return await predictor.ask(question.features)
        except asyncio.QueueFull:
            raise HTTPException(
                503, "Too many requests are waiting.", {"Retry-After": "1"}
            ) from None

    return app


if __name__ == "__main__":
    labels = al.read_mindrecord(SHAPES, columns=["label"])
    uvicorn.run(create_app(labels, lambda features: features @ WEIGHTS), host="127.0.0.1")
