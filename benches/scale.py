"""How loading and running grow with a graph's size: `python -m benches.scale [SHAPE ...] [--nodes N ...]`.

Each row is measured in a process of its own, in CPU seconds, so a busy machine disturbs it little.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

import glow_onnxifi

node = helper.make_node


def port(name: str, rows: str = "n") -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, 8])


def weight(name: str, seed: int, *shape: int) -> TensorProto:
    return numpy_helper.from_array(np.random.default_rng(seed).random(shape, np.float32) / 8, name)


def series(steps: list[NodeProto], weights: list[TensorProto]) -> GraphProto:
    """A graph from `v0` to the last node's result."""
    return helper.make_graph(steps, "series", [port("v0")], [port(steps[-1].output[0])], weights)


def chain(count: int) -> GraphProto:
    return series([node(["Sin", "Tanh", "Neg"][i % 3], [f"v{i}"], [f"v{i + 1}"]) for i in range(count)], [])


def layers(count: int) -> GraphProto:
    steps = []
    for i in range(count // 3):
        steps += [node("MatMul", [f"v{i}", f"w{i}"], [f"p{i}"]), node("Add", [f"p{i}", f"v{i}"], [f"s{i}"])]
        steps += [node("Tanh", [f"s{i}"], [f"v{i + 1}"])]
    return series(steps, [weight(f"w{i}", i, 8, 8) for i in range(count // 3)])


def fan(count: int, branch: str, join: str, **attributes: int) -> GraphProto:
    steps = [node(branch, ["v0", f"w{i}"], [f"b{i}"]) for i in range(count)]
    steps.append(node(join, [f"b{i}" for i in range(count)], ["y"], **attributes))  # type: ignore[arg-type]
    return series(steps, [weight(f"w{i}", i, 8 if branch == "MatMul" else 1, 8) for i in range(count)])


def ports(count: int, rows: Callable[[int], str]) -> GraphProto:
    steps = [node("Relu", [f"x{i}"], [f"y{i}"]) for i in range(count)]
    inputs, outputs = ([port(f"{side}{i}", rows(i)) for i in range(count)] for side in "xy")
    return helper.make_graph(steps, "ports", inputs, outputs)


def stages(count: int) -> GraphProto:
    """Each node's size depends on data."""
    keep = numpy_helper.from_array(np.array(0, np.float32), "zero")
    steps = [node("ReduceMax", ["v0"], ["top"], axes=[1], keepdims=0), node("Greater", ["top", "zero"], ["keep0"])]
    for i in range(count // 2):
        steps += [node("Compress", [f"keep{i}", f"keep{i}"], [f"keep{i + 1}"], axis=0)]
    return series([*steps, node("Compress", ["v0", f"keep{count // 2}"], ["y"], axis=0)], [keep])


SHAPES: dict[str, Callable[[int], GraphProto]] = {
    "chain": chain,
    "layers": layers,
    "fan-sum": lambda count: fan(count, "Mul", "Sum"),
    "fan-concat": lambda count: fan(count, "MatMul", "Concat", axis=0),
    "ports": lambda count: ports(count, lambda _: "n"),
    "symbols": lambda count: ports(count, lambda i: f"n{i}"),
    "stages": stages,
}


def resident_mib() -> float:
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * resource.getpagesize() / 2**20


def measure(shape: str, nodes: int, copies: int) -> str:
    model = helper.make_model(SHAPES[shape](nodes), opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    before, start = resident_mib(), time.process_time()
    sessions = [glow_onnxifi.InferenceSession(model, num_threads=1) for _ in range(copies)]
    load, memory = time.process_time() - start, resident_mib() - before
    feed = {declared.name: np.ones((2, 8), np.float32) for declared in sessions[0].get_inputs()}
    start = time.process_time()
    for session in sessions:
        session.run(None, feed)
    run, start = time.process_time() - start, time.process_time()
    sessions[0].describe()
    text = time.process_time() - start
    return f"| {shape} | {nodes} | {copies} | {load:.3f} | {memory:.0f} | {run:.3f} | {text:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--nodes", type=int, nargs="+", default=[5000, 50000])
    parser.add_argument("--copies", type=int, default=1, help="how many graphs are loaded at once")
    arguments = parser.parse_args()
    print("| Shape | Nodes | Graphs | Load, s | Resident, MiB | First run, s | describe, s |\n" + "| --- " * 7 + "|")
    for shape in arguments.shapes:
        for nodes in arguments.nodes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                print(process.submit(measure, shape, nodes, arguments.copies).result(), flush=True)


if __name__ == "__main__":
    main()
