"""From Dynamo's graph to a callable in which the supported parts run on the library."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from functorch.compile import make_boxed_func, nop
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.utils._pytree import tree_leaves

from . import export, support
from .region import Options, Region

log = logging.getLogger(__name__)
aten = torch.ops.aten
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, str | int | float | bool] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `options` are the library's; `mode` is Inductor's and has no effect."""
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    # Dynamo guards on the gradient mode, so calls without gradients get a graph of their own.
    if torch.is_grad_enabled() and any(getattr(result, "requires_grad", False) for result in tree_leaves(results)):
        return module.forward  # type: ignore[no-any-return]
    settings = {"num_threads": torch.get_num_threads(), **(options or {})}
    support.check_options(settings)
    compiler = aot_autograd(
        fw_compiler=nop, inference_compiler=partial(compile_aten, options=settings), decompositions=decompositions()
    )
    return compiler(module, example_inputs)  # type: ignore[no-any-return]


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For the operators that the exporter lacks. Random ones stay whole, so that a seed gives eager's numbers."""
    return {
        target: function
        for target, function in core_aten_decompositions().items()
        if not (export.has_translation(target) or support.is_random(target) or target is CPU_ATTENTION)
    }


def compile_aten(module: GraphModule, example_inputs: Sequence[Any], options: Options) -> Any:
    graph = module.graph
    # Tracing has checked these, and each would cut the graph in two.
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=CPU_ATTENTION):
        restore_attention(node)
    graph.eliminate_dead_code()

    inputs = graph.find_nodes(op="placeholder")
    weights = {inputs[position].name for position in TracingContext.get().fw_metadata.static_input_indices}
    weights.update(node.name for node in graph.find_nodes(op="get_attr"))
    chosen = support.choose(graph)
    is_chosen = create_op_support(lambda _, node: node in chosen)
    CapabilityBasedPartitioner(module, is_chosen, allows_single_node_partition=True).partition_and_fuse()

    for call in calls(module):
        positions = [position for position, argument in enumerate(call.args) if argument.name in weights]
        region = Region(module.get_submodule(call.target), [node.meta["val"] for node in call.args], positions, options)
        # A plain attribute, since calling a module costs microseconds.
        module.delete_submodule(call.target)
        setattr(module, call.target, region)
    module.recompile()
    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    left = [str(target) for target in targets if target is not operator.getitem]
    log.info("%d operators in %d regions; left to PyTorch: %s", len(chosen), len(calls(module)), left)
    return make_boxed_func(module.forward)


def calls(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "call_module"]


def restore_attention(node: Node) -> None:
    """Tracing picks PyTorch's CPU kernel for attention, and the exporter knows only the general operator."""
    arguments = node.normalized_arguments(node.graph.owning_module, normalize_to_only_use_kwargs=True).kwargs
    if any(user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users):
        return
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    keywords = {name: arguments[name] for name in ("attn_mask", "dropout_p", "is_causal", "scale")}
    keywords["enable_gqa"] = bool(query.meta["val"].shape[1] != key.meta["val"].shape[1])
    for user in [user for user in node.users if user.args[1] == 0]:
        user.target, user.args, user.kwargs = support.ATTENTION, (query, key, value), keywords
    for user in list(node.users):
        node.graph.erase_node(user)
    node.graph.erase_node(node)
