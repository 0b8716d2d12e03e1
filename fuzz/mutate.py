"""Puts extreme values into the attributes, shapes and constants of valid ONNX models, then loads and runs them.

Changing bytes at random seldom leaves a model that gets past its parser. Usage: `mutate.py SECONDS [FIRST_TRIAL]`.
Findings are printed, and saved in `artifacts/mutate/`.
"""

import collections
import contextlib
import multiprocessing
import random
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import glow_onnxifi

HERE = Path(__file__).parent
INTEGERS = [0, 0, 1, -1, 2, -2, 3, 7, 65, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-30, 1e9, 1e30, float("inf"), float("-inf"), float("nan")]
SIZES = [0, 0, 0, 1, 1, 2, 5, 2**40]
MAX_ELEMENTS = 1 << 16
SECONDS_PER_TRIAL = 3


def change_list(values: Any, choices: list[Any], rng: random.Random) -> None:
    if values and rng.random() < 0.8:
        values[rng.randrange(len(values))] = rng.choice(choices)
    elif values and rng.random() < 0.5:
        del values[-1]
    else:
        values.append(rng.choice(choices))


def change_attribute(attribute: onnx.AttributeProto, rng: random.Random) -> None:
    if attribute.type == attribute.INT:
        attribute.i = rng.choice(INTEGERS)
    elif attribute.type == attribute.FLOAT:
        attribute.f = rng.choice(FLOATS)
    elif attribute.type == attribute.INTS:
        change_list(attribute.ints, INTEGERS, rng)
    elif attribute.type == attribute.FLOATS:
        change_list(attribute.floats, FLOATS, rng)
    elif attribute.type == attribute.GRAPH:
        change_graph(attribute.g, rng)


def spoil(array: Any, rng: random.Random) -> None:
    if array.size and array.dtype.kind in "iuf":
        extreme = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
        array.flat[rng.randrange(array.size)] = extreme.astype(array.dtype)


def change_constant(tensor: onnx.TensorProto, rng: random.Random) -> None:
    array = numpy_helper.to_array(tensor).copy()
    if array.ndim and rng.random() < 0.3:
        array = array.take(range(min(rng.randrange(2), min(array.shape))), rng.randrange(array.ndim))
    else:
        spoil(array, rng)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_port(port: onnx.ValueInfoProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    dims = port.type.tensor_type.shape.dim
    if not dims or rng.random() < 0.1:
        dims.add(dim_value=1) if rng.random() < 0.5 else dims.clear()
        return
    # Equal sizes change together, so that they still agree.
    old, new = rng.choice(dims).dim_value, rng.choice(SIZES)
    for other in graph.input if rng.random() < 0.7 else [port]:
        for dim in other.type.tensor_type.shape.dim:
            if dim.dim_value == old:
                dim.dim_value = new


def change_graph(graph: onnx.GraphProto, rng: random.Random) -> None:
    parts = [*graph.input, *graph.initializer, *(attribute for node in graph.node for attribute in node.attribute)]
    part = rng.choice(parts) if parts else None
    if isinstance(part, onnx.AttributeProto):
        change_attribute(part, rng)
    elif isinstance(part, onnx.TensorProto):
        change_constant(part, rng)
    elif isinstance(part, onnx.ValueInfoProto):
        change_port(part, graph, rng)


def mutant(seeds: list[list[bytes]], rng: random.Random) -> onnx.ModelProto:
    model = onnx.load_from_string(rng.choice(rng.choice(seeds)))
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        change_graph(model.graph, rng)
    return model


def load_and_run(model: onnx.ModelProto, rng: random.Random) -> None:
    feed, open_size = {}, rng.randrange(4)
    for port in model.graph.input:
        tensor = port.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else open_size for dim in tensor.shape.dim]
        # numpy refuses some shapes, and the model is then only loaded.
        with contextlib.suppress(ValueError, KeyError):
            if (count := int(np.prod(shape, dtype=object))) <= MAX_ELEMENTS:
                values = (np.arange(count) % 2).reshape(shape).astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
                feed[port.name] = values.astype(str) if values.dtype == object else values
                if rng.random() < 0.3:
                    spoil(feed[port.name], rng)
    for backend in ("CPU", "Interpreter"):
        session = glow_onnxifi.InferenceSession(model.SerializeToString(), backend=backend, max_memory=16 << 10)
        # numpy has no array for some empty results with huge sizes.
        with contextlib.suppress(ValueError, TypeError):
            session.run(None, feed)


def save(seeds: list[list[bytes]], trial: int, finding: str) -> None:
    model, folder = mutant(seeds, random.Random(trial)), HERE / "artifacts" / "mutate"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{trial}.onnx").write_bytes(model.SerializeToString())
    print(trial, operators(model), finding, flush=True)


def operators(model: onnx.ModelProto) -> str:
    return "+".join(sorted({node.op_type for node in model.graph.node}))


def work(seeds: list[list[bytes]], trial: Any, deadline: float) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    while time.monotonic() < deadline:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_TRIAL)
        rng = random.Random(trial.value)
        try:
            load_and_run(mutant(seeds, rng), rng)
        except glow_onnxifi.InternalError as error:
            save(seeds, trial.value, str(error))
        except glow_onnxifi.Error:
            pass
        trial.value += 1


def main(seconds: int, first_trial: int = 0) -> None:
    np.seterr(all="ignore")
    # Each operator gets the same share, however many seeds it has.
    by_operators = collections.defaultdict(list)
    for path in sorted((HERE / "corpus" / "onnx").glob("*.onnx")):
        by_operators[operators(onnx.load_from_string(path.read_bytes()))].append(path.read_bytes())
    seeds, context = list(by_operators.values()), multiprocessing.get_context("fork")
    trial, deadline = context.RawValue("q", first_trial), time.monotonic() + seconds
    while time.monotonic() < deadline:
        worker = context.Process(target=work, args=(seeds, trial, deadline))
        worker.start()
        worker.join()
        if worker.exitcode:
            save(seeds, trial.value, "too slow" if worker.exitcode == -signal.SIGPROF else f"exit {worker.exitcode}")
            trial.value += 1
    print(f"{trial.value - first_trial} trials on {len(seeds)} kinds of seed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
