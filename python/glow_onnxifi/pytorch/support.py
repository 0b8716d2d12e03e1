"""Which nodes of an ATen graph the library takes."""

import logging
import operator
from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto, helper
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ..session import InferenceSession
from . import export
from .tensors import memory_order

log = logging.getLogger(__name__)
aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
DTYPES = FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
# Their results depend on where elements lie in memory, of which ONNX knows nothing.
READS_STRIDES = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.empty_strided}

# By operator and arguments, since a network repeats a few kinds of node many times.
Verdicts = dict[str, bool]


def check_options(options: Mapping[str, Any]) -> None:
    """Raises for a wrong option or a missing device, which must not pass for an unsupported model."""
    port = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph = helper.make_graph([], "empty", [port], [port])
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", export.OPSET)])
    InferenceSession(model.SerializeToString(), **options)


def choose(graph: Graph) -> set[Node]:
    verdicts: Verdicts = {}
    chosen = set()
    for node in graph.nodes:
        if node.target is operator.getitem:
            if node.args[0] in chosen:
                chosen.add(node)
        elif is_candidate(node) and loads(node, verdicts):
            chosen.add(node)
    # A view that PyTorch goes on to use stays there, where it is free and keeps its strides and its aliasing.
    for node in reversed(graph.nodes):
        if node in chosen and is_view(node) and not chosen.issuperset(node.users):
            chosen.remove(node)
            chosen.difference_update(user for user in node.users if user.target is operator.getitem)
    return chosen


def is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_candidate(node: Node) -> bool:
    if node.op != "call_function" or not export.has_translation(node.target):
        return False
    if is_random(node.target) and not (node.target is ATTENTION and node.kwargs.get("dropout_p") == 0):
        return False
    if getattr(node.target, "overloadpacket", None) in READS_STRIDES or node.is_impure(impure_random=False):
        return False
    if not all(map(is_plain, tree_leaves([own.meta.get("val") for own in (node, *node.all_input_nodes)]))):
        return False
    if node.target in (operator.floordiv, operator.mod):
        # The exporter rounds these toward zero, and Python rounds them down.
        return all(statically_known_true(value >= 0) for value in map_arg(node.args, lambda own: own.meta["val"]))
    return True


def is_plain(value: Any) -> bool:
    """Whether it is a size or a dense tensor on the CPU, with no size that depends on data."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_neg())
        return is_dense and value.device.type == "cpu" and value.dtype in DTYPES and not free_unbacked_symbols(value)
    return type(value) is int or (isinstance(value, torch.SymInt) and not free_unbacked_symbols(value))


def loads(node: Node, verdicts: Verdicts) -> bool:
    """Whether the node, alone, exports and then loads with the types and fixed sizes that PyTorch expects."""
    items = [user for user in node.users if user.target is operator.getitem]
    inputs = {own: own.meta["val"] for own in node.all_input_nodes}
    key = repr((node.target, map_arg((node.args, node.kwargs), inputs.get), [item.args[1] for item in items]))
    if key not in verdicts:
        try:
            model = export.to_onnx([node, *items], inputs, items or [node])
            ports = InferenceSession(model.SerializeToString(), num_threads=1, backend="CPU").get_outputs()
            for port, result in zip(ports, items or [node], strict=True):
                check_result(port.type, port.shape, result.meta["val"])
            verdicts[key] = True
        # The exporter fails in many ways, and each means the same here.
        except Exception as cause:
            log.info("%s stays in PyTorch: %s", node.target, cause.__cause__ or cause)
            verdicts[key] = False
    return verdicts[key]


def check_result(type_name: str, shape: list[int | str | None], value: Any) -> None:
    is_tensor = isinstance(value, torch.Tensor)
    name = TensorProto.DataType.Name(export.element_type(value.dtype if is_tensor else torch.int64)).lower()
    sizes = [value.shape[axis] for axis in memory_order(value)] if is_tensor else []
    pairs = zip(shape, sizes, strict=False)
    differs = any(isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in pairs)
    if type_name != f"tensor({name})" or differs or (shape and len(shape) != len(sizes)):
        raise ValueError(f"its export gives {type_name}{shape} in place of {name}{sizes}")
