"""Puts extreme values into the attributes, shapes and constants of valid models, then loads and runs them.

Changing bytes at random seldom leaves a model that gets past its parser.
Usage: `mutate.py onnx|caffe2 SECONDS [FIRST_TRIAL]`. Findings are printed, and saved in `artifacts/mutate/`.
"""

import collections
import contextlib
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import descriptor_pool, message_factory
from onnx import helper, numpy_helper

import glow_onnxifi

HERE = Path(__file__).parent
INTEGERS = [0, 0, 1, -1, 2, -2, 3, 7, 65, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-30, 1e9, 1e30, float("inf"), float("-inf"), float("nan")]
SIZES = [0, 0, 0, 1, 1, 2, 5, 2**40]
MAX_ELEMENTS = 1 << 16
SECONDS_PER_TRIAL = 3
MAX_MEMORY_KIB = 16 << 10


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


def change_net(net: Any, rng: random.Random) -> None:
    arguments = [argument for op in net.op for argument in op.arg]
    shapes = [tensor.dims for argument in net.arg for tensor in argument.tensors]
    if arguments and rng.random() < 0.6:
        argument = rng.choice(arguments)
        if argument.HasField("i"):
            argument.i = rng.choice(INTEGERS)
        elif argument.HasField("f"):
            argument.f = rng.choice(FLOATS)
        else:
            change_list(*((argument.floats, FLOATS) if argument.floats else (argument.ints, INTEGERS)), rng)
    elif shapes:
        change_list(rng.choice(shapes), SIZES, rng)


class Onnx:
    decode = staticmethod(onnx.load_from_string)

    def operators(self, model: Any) -> str:
        return "+".join(sorted({node.op_type for node in model.graph.node}))

    def change(self, model: Any, rng: random.Random) -> None:
        change_graph(model.graph, rng)

    def load(self, model: Any, **options: Any) -> glow_onnxifi.InferenceSession:
        return glow_onnxifi.InferenceSession(model.SerializeToString(), **options)


class Caffe2:
    def __init__(self) -> None:
        schemas = descriptor_pool.DescriptorPool()
        schemas.AddSerializedFile((HERE / "corpus" / "caffe2.schema").read_bytes())
        self.decode = message_factory.GetMessageClass(schemas.FindMessageTypeByName("caffe2.NetDef")).FromString

    def operators(self, net: Any) -> str:
        return "+".join(sorted({op.type for op in net.op}))

    def change(self, net: Any, rng: random.Random) -> None:
        change_net(net, rng)

    def load(self, net: Any, **options: Any) -> glow_onnxifi.InferenceSession:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "predict_net.pb").write_bytes(net.SerializeToString())
            return glow_onnxifi.InferenceSession(folder, **options)


Format = Onnx | Caffe2


def mutant(form: Format, seeds: list[list[bytes]], rng: random.Random) -> Any:
    model = form.decode(rng.choice(rng.choice(seeds)))
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        form.change(model, rng)
    return model


def run(session: glow_onnxifi.InferenceSession, rng: random.Random) -> bool:
    """Whether inputs could be made."""
    feed, open_size = {}, rng.randrange(4)
    for port in session.get_inputs():
        shape = [size if isinstance(size, int) else open_size for size in port.shape or []]
        if (count := int(np.prod(shape, dtype=object))) > MAX_ELEMENTS or not port.type.startswith("tensor("):
            return False
        dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(port.type[7:-1].upper()))
        values = (np.arange(count) % 2).reshape(shape).astype(dtype)
        feed[port.name] = values.astype(str) if values.dtype == object else values
        if rng.random() < 0.3:
            spoil(feed[port.name], rng)
    session.run(None, feed)
    return True


def save(form: Format, seeds: list[list[bytes]], trial: int, finding: str) -> None:
    model, folder = mutant(form, seeds, random.Random(trial)), HERE / "artifacts" / "mutate"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{type(form).__name__}-{trial}").write_bytes(model.SerializeToString())
    print(trial, form.operators(model), finding, flush=True)


def work(form: Format, seeds: list[list[bytes]], trial: Any, runs: Any, deadline: float) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    while time.monotonic() < deadline:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_TRIAL)
        rng = random.Random(trial.value)
        try:
            model = mutant(form, seeds, rng)
            for backend in ("CPU", "Interpreter"):
                session = form.load(model, backend=backend, max_memory=MAX_MEMORY_KIB)
                # Wrong inputs, and shapes for which NumPy has no array.
                with contextlib.suppress(ValueError):
                    runs.value += run(session, rng)
        except glow_onnxifi.InternalError as error:
            save(form, seeds, trial.value, str(error))
        except glow_onnxifi.Error:
            pass
        trial.value += 1


def main(name: str, seconds: int, first_trial: int = 0) -> None:
    np.seterr(all="ignore")
    # Each operator gets the same share, however many seeds it has.
    form, by_operators = {"onnx": Onnx, "caffe2": Caffe2}[name](), collections.defaultdict(list)
    for path in sorted((HERE / "corpus" / name).iterdir()):
        by_operators[form.operators(form.decode(path.read_bytes()))].append(path.read_bytes())
    seeds, context = list(by_operators.values()), multiprocessing.get_context("fork")
    trial, runs, deadline = context.RawValue("q", first_trial), context.RawValue("q", 0), time.monotonic() + seconds
    while time.monotonic() < deadline:
        worker = context.Process(target=work, args=(form, seeds, trial, runs, deadline))
        worker.start()
        worker.join()
        if worker.exitcode:
            finding = "too slow" if worker.exitcode == -signal.SIGPROF else f"exit {worker.exitcode}"
            save(form, seeds, trial.value, finding)
            trial.value += 1
    print(f"{trial.value - first_trial} trials on {len(seeds)} kinds of seed; {runs.value} runs gave results")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
