"""Serves the digit classifier on Ray Serve, and gathers concurrent requests into batches.

From the root of the repository: `serve run --app-dir python/examples serve_digits:application`. POST a JSON list of
64 numbers between 0 and 1 to http://127.0.0.1:8000/.
"""

import asyncio
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from glow_onnxifi import InferenceSession


@serve.deployment(ray_actor_options={"num_cpus": 1}, max_ongoing_requests=64)
class Digits:
    def __init__(self, model: Path) -> None:
        # It takes one thread for each CPU of the replica.
        self.session = InferenceSession(model)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def classify(self, images: list[NDArray[np.float32]]) -> list[dict[str, Any]]:
        # A run releases the GIL, so the next batch gathers meanwhile.
        (probabilities,) = await asyncio.to_thread(self.session.run, None, {"image": np.stack(images)})
        return [{"digit": int(row.argmax()), "batch": len(images)} for row in probabilities]

    async def __call__(self, request: Request) -> JSONResponse:
        # Checked before batching, so that a bad request fails alone.
        try:
            image = np.array(await request.json(), np.float32).reshape(1, 8, 8)
        except (TypeError, ValueError) as cause:
            return JSONResponse({"error": f"expected a JSON list of 64 numbers: {cause}"}, status_code=400)
        return JSONResponse(await self.classify(image))


application = Digits.bind(Path(__file__).parents[2] / "c-examples/digits/digits.onnx")  # type: ignore[attr-defined]
