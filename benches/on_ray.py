"""Times a hop between Ray actors, and a DLRM in shards beside the same in one process: `make bench-ray`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import ray
from numpy.typing import NDArray
from onnx import numpy_helper, parser

from glow_onnxifi import InferenceSession
from glow_onnxifi.ray import ShardedSession

from .ray_cluster import local_cluster

TABLES, WIDTH, LOOKUPS = 8, 64, 80


def write_dlrm(path: Path, rows: int) -> None:
    """Summed lookups, their pairwise products and two perceptrons, with the weights in external data."""
    tables = range(TABLES)
    ports = ", ".join(f"int64[batch, lookups_{table}] indices_{table}" for table in tables)
    sums = " ".join(f"rows_{t} = Gather(table_{t}, indices_{t}) sum_{t} = ReduceSum(rows_{t}, one)" for t in tables)
    model = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        dlrm (float[batch, 13] dense, {ports}) => (float[batch, 1] score) <int64[1] one = {{1}}> {{
            {sums}
            mixed = MatMul(dense, bottom) active = Relu(mixed) row = Unsqueeze(active, one)
            features = Concat<axis = 1>(row, {", ".join(f"sum_{table}" for table in tables)})
            columns = Transpose<perm = [0, 2, 1]>(features) products = MatMul(features, columns)
            pairs = Flatten(products) joined = Concat<axis = 1>(active, pairs)
            hidden = MatMul(joined, top) positive = Relu(hidden) logit = MatMul(positive, last) score = Sigmoid(logit)
        }}""")
    shapes = {"bottom": (13, WIDTH), "top": (WIDTH + (TABLES + 1) ** 2, 256), "last": (256, 1)}
    random = np.random.default_rng(0)
    for name, shape in (shapes | {f"table_{table}": (rows, WIDTH) for table in tables}).items():
        model.graph.initializer.append(numpy_helper.from_array((random.random(shape, np.float32) - 0.5) / 10, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def dlrm_inputs(batch: int, rows: int, lookups: int = LOOKUPS) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng(batch)
    bags = {f"indices_{table}": random.integers(rows, size=(batch, lookups)) for table in range(TABLES)}
    return {"dense": random.random((batch, 13), np.float32), **bags}


def median_ms(call: Callable[[], object], runs: int = 40) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def time_hops(session: ShardedSession) -> None:
    """One hop is what a further actor adds to a chain that goes back and forth between the nodes."""

    def chain(payload: NDArray[Any], hops: int) -> None:
        value = payload
        for hop in range(hops):
            value = session.actors[hop % 2].__ray_call__.remote(lambda _, own: own, value)
        ray.get(value)

    for kib in (1, 64, 1024):
        short, long = (median_ms(partial(chain, np.zeros(kib << 10, np.uint8), hops), 20) for hops in (1, 5))
        print(f"a hop of {kib} KiB: {(long - short) / 4:.2f} ms")


def time_model(session: ShardedSession, whole: InferenceSession, rows: int) -> None:
    for batch in (1, 64, 512):
        feed = dlrm_inputs(batch, rows)
        np.testing.assert_allclose(session.run(None, feed), whole.run(None, feed), atol=1e-5)
        alone, sharded = (median_ms(partial(own.run, None, feed)) for own in (whole, session))
        with ThreadPoolExecutor(4) as clients:
            start = time.perf_counter()
            list(clients.map(partial(session.run, None), [feed] * 100))
        rate = 100 / (time.perf_counter() - start)
        print(f"batch {batch}: {alone:.3f} ms in one process, {sharded:.2f} ms sharded, {rate:.0f}/s from 4 threads")


def main(rows: int = 200_000) -> None:
    with tempfile.TemporaryDirectory() as folder, local_cluster():
        path = Path(folder, "dlrm.onnx")
        write_dlrm(path, rows)
        with ShardedSession(path, 2) as session:
            print("MiB of weights on each actor:", [own >> 20 for own in session.weight_bytes()])
            time_hops(session)
            time_model(session, InferenceSession(path, num_threads=1), rows)


if __name__ == "__main__":
    main()
