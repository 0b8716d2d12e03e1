"""Test cases in the form of ONNX's backend suite: its own, and ours in `tests/cases/`."""

import functools
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.backend.test.runner import Runner

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Case:
    name: str
    # "node" (one operator), "simple" and "real" (whole networks) are the suite's; "regression" is ours.
    kind: str
    model: onnx.ModelProto
    # Pairs of inputs and expected outputs, both in the graph's order.
    data_sets: list
    rtol: float
    atol: float

    def has_only_tensors_of(self, codes):
        values = [*fed_inputs(self.model), *self.model.graph.output]
        return all(value.type.tensor_type.elem_type in codes for value in values)


def fed_inputs(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def as_value(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    if isinstance(item, list):
        return [as_value(element) for element in item]
    return None if item is None else np.asarray(item)


def read_value(path, declared):
    if declared.type.HasField("sequence_type"):
        return onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return as_value(onnx.load_tensor(path))


def read_folder(folder, kind, rtol, atol):
    model = onnx.load(folder / "model.onnx")
    data_sets = [
        tuple(
            [read_value(data / f"{role}_{index}.pb", value) for index, value in enumerate(values)]
            for role, values in (("input", fed_inputs(model)), ("output", model.graph.output))
        )
        for data in sorted(folder.glob("test_data_set_*"))
    ]
    assert data_sets, f"{folder} has no data"
    return Case(folder.name, kind, model, data_sets, rtol, atol)


def generate_node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    return [(test.name, test.model, test.data_sets, test.rtol, test.atol) for test in tests]


def node_cases():
    # The suite computes its expected values while it is imported, which takes longer than running them all.
    cache = ROOT / "build" / f"onnx-{onnx.__version__}-numpy-{np.__version__}-cases.pickle"
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        unfinished = cache.with_suffix(".part")
        unfinished.write_bytes(pickle.dumps(generate_node_cases()))
        unfinished.replace(cache)
    for name, model, data_sets, rtol, atol in pickle.loads(cache.read_bytes()):
        data_sets = [(as_value(list(inputs)), as_value(list(outputs))) for inputs, outputs in data_sets]
        yield Case(name, "node", model, data_sets, rtol, atol)


def real_cases():
    """The suite ships these networks with constant weights, so nothing is downloaded."""
    for test in load_model_tests(kind="real"):
        path = Path(DATA_DIR, "light", Path(test.url).name)
        model = onnx.load(path)
        inputs = [Runner.generate_dummy_data(value) for value in fed_inputs(model)]
        output = read_value(path.with_name(f"{path.stem}_output_0.pb"), model.graph.output[0])
        yield Case(test.name, "real", model, [(inputs, [output])], test.rtol, test.atol)


@functools.cache
def all_cases():
    simple = load_model_tests(kind="simple")
    regressions = [path.parent for path in (ROOT / "tests" / "cases").glob("*/model.onnx")]
    cases = [
        *node_cases(),
        *(read_folder(Path(test.model_dir), "simple", test.rtol, test.atol) for test in simple),
        *real_cases(),
        *(read_folder(folder, "regression", rtol=1e-3, atol=1e-5) for folder in regressions),
    ]
    return sorted(cases, key=lambda case: case.name)


def assert_matches(got, want, rtol, atol):
    """The suite's comparison, made strict where it is lax: on integers, and on the length of sequences."""
    if want is None:
        assert got is None, f"expected an empty optional, got {got!r}"
    elif isinstance(want, list):
        assert isinstance(got, list | tuple), f"expected a sequence, got {got!r}"
        assert len(got) == len(want), f"expected {len(want)} values, got {len(got)}"
        for got_element, want_element in zip(got, want, strict=True):
            assert_matches(got_element, want_element, rtol, atol)
    else:
        assert isinstance(got, np.ndarray), f"expected a tensor, got {got!r}"
        assert got.shape == want.shape, f"expected shape {want.shape}, got {got.shape}"
        Runner.assert_similar_outputs([want], [got], rtol, atol)
        if want.dtype.kind in "iu":
            np.testing.assert_array_less(np.abs(got.astype(object) - want.astype(object)), atol + 0.5)
