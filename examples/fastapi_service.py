"""A service that answers predictions in batches, and streams a dataset to its clients.

pip install fastapi uvicorn
python examples/fastapi_service.py
curl localhost:8000/batches?size=4
curl localhost:8000/predict -H 'content-type: application/json' -d '{"features": [1, 2, 3]}'
curl localhost:8000/stats
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any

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
    data: Any, model: Model, *, batch_size: int = 32, max_wait: float = 0.0, queue_size: int = 256
) -> FastAPI:
    def score(requests: list[list[float]]) -> list[dict[str, Any]]:
        scores = model(np.array(requests)).tolist()
        return [{"score": score, "batch_size": len(requests)} for score in scores]

    batcher = al.Batcher(score, batch_size, max_wait=max_wait, max_pending=queue_size)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with batcher:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/batches")
    async def batches(size: Annotated[int, Query(ge=1, le=4096)] = 32, seed: int = 0):
        # Without workers, a loader costs two threads. A slow client slows only its own.
        return BatchResponse(al.DataLoader(data, size, shuffle=True, seed=seed, num_workers=0))

    @app.post("/predict")
    async def predict(question: Question):
        try:
            return await batcher.submit(question.features)
        except asyncio.QueueFull:
            raise HTTPException(
                503, "Too many requests are waiting.", {"Retry-After": "1"}
            ) from None

    @app.get("/stats")
    async def stats():
        return batcher.stats()

    return app


if __name__ == "__main__":
    labels = al.read_mindrecord(SHAPES, columns=["label"])
    uvicorn.run(create_app(labels, lambda features: features @ WEIGHTS), host="127.0.0.1")
