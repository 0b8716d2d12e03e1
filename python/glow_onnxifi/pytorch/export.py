"""Translates ATen graphs with PyTorch's ONNX exporter. All uses of its internal modules are here.

`torch.onnx.export` would trace the graph again, which takes seconds and forgets which sizes Dynamo knows to be equal.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass
from onnxscript.version_converter import convert_version
from torch.fx import Graph, GraphModule, Node
from torch.onnx._internal.exporter import _core, _fx_passes, _ir_passes, _registration

from .tensors import inverse, memory_order

aten = torch.ops.aten
# The first with Attention.
OPSET = 23


@cache
def registry() -> Any:
    return _registration.ONNXRegistry.from_torchlib(OPSET)


def has_translation(target: Any) -> bool:
    return bool(registry().is_registered(target))


def element_type(dtype: torch.dtype) -> int:
    return int(_core.torch_dtype_to_onnx_dtype(dtype))


def to_onnx(nodes: Iterable[Node], inputs: dict[Node, Any], outputs: Sequence[Node]) -> onnx.ModelProto:
    """A model of `nodes`, with ports `input_N` and `output_N`. `inputs` gives each input's fake value.

    Each port has its axes in the order that PyTorch's tensor has them in memory, so that none needs a copy. A size
    that can be read from a tensor has no port, which tells the library that the two are equal.
    """
    graph, copies = Graph(), {}
    for position, (node, value) in enumerate(inputs.items()):
        if isinstance(value, torch.Tensor):
            copies[node] = placeholder(graph, position, value.permute(memory_order(value)))
    sizes = {str(size): (port, axis) for port in copies.values() for axis, size in enumerate(port.meta["val"].shape)}
    for position, (node, value) in enumerate(inputs.items()):
        if isinstance(value, torch.Tensor):
            copies[node] = permuted(graph, copies[node], inverse(memory_order(value)))
        elif str(value) in sizes:
            copies[node] = call(graph, aten.sym_size.int, sizes[str(value)], value)
        else:
            copies[node] = placeholder(graph, position, value)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([permuted(graph, copies[node], memory_order(node.meta["val"])) for node in outputs])
    return translate(GraphModule({}, graph))


def placeholder(graph: Graph, position: int, value: Any) -> Node:
    with graph.inserting_before():
        node = graph.placeholder(f"input_{position}")
    node.meta["val"] = value
    return node


def call(graph: Graph, target: Any, arguments: tuple[Any, ...], value: Any) -> Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = value
    return node


def permuted(graph: Graph, node: Node, order: list[int]) -> Node:
    if order == sorted(order):
        return node
    return call(graph, aten.permute.default, (node, order), node.meta["val"].permute(order))


def translate(module: GraphModule) -> onnx.ModelProto:
    if any(isinstance(node.meta["val"], torch.Tensor) for node in module.graph.find_nodes(op="placeholder")):
        _fx_passes.insert_type_promotion_nodes(module)
    for node in module.graph.nodes:
        # The exporter warns of each node that names no module.
        node.meta["nn_module_stack"] = node.meta.get("nn_module_stack") or {}
    model = ir.Model(ir.Graph([], [], nodes=[], name="region"), ir_version=11, producer_name="pytorch")
    graph = model.graph
    _core._translate_fx_graph(
        module.graph, model, graph_like=graph, owned_graphs={}, lower="at_conversion", registry=registry()
    )
    # An operator that changes nothing gives back its input and renames it.
    for port, node in zip(graph.inputs, module.graph.find_nodes(op="placeholder"), strict=True):
        port.name = node.name
    for position, result in enumerate(list(graph.outputs)):
        graph.outputs[position] = ir.Value(name=f"output_{position}", type=result.type)
        graph.append(ir.node("Identity", [result], outputs=[graph.outputs[position]]))
    _ir_passes.add_opset_imports(model)
    for step in (InlinePass(), RemoveUnusedNodesPass(), NameFixPass()):
        step(model)
    convert_version(model, OPSET)
    return ir.to_proto(model)  # type: ignore[no-any-return]
