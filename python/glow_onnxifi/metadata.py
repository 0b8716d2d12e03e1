"""What a session tells about its model, in ONNX Runtime's terms."""

from dataclasses import dataclass

# Where ONNX's name for an element type is not NumPy's without the underscore.
ONNX_NAMES = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1", "float8_e8m0fnu": "float8e8m0"}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output."""

    name: str
    # Such as "tensor(float)" or "seq(tensor(int64))".
    type: str
    # Each size is a number, a symbol's name or None. Empty for a sequence, and where the rank is not known.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(name: str, containers: list[str], dtype: str, shape: list[int | str | None] | None) -> NodeArg:
    element = ONNX_NAMES.get(dtype, dtype.replace("_", ""))
    opened = "".join(containers) + "tensor("
    return NodeArg(name, opened + element + ")" * opened.count("("), shape or [])
