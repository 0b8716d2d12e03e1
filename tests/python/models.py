"""Small models for the tests, written in ONNX's text format."""

import onnx.parser

from onnx_suite import ROOT

DIGITS = ROOT / "c-examples" / "digits" / "digits.onnx"


def parse(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "test" : 1]> {graph}')


def serialized(graph, opset=21):
    return parse(graph, opset).SerializeToString()


AFFINE = serialized("""
    affine (float[batch, 3] x, float[3] shift) => (float[batch, 3] y, float[batch, 3] scaled)
    <float[3] scale = {1, 2, 3}> {
        scaled = Mul(x, scale)
        y = Add(scaled, shift)
    }
""")

LOOKUP = serialized("""
    lookup (int64[n] indices) => (float[n] y) <float[3] table = {10, 20, 30}> { y = Gather(table, indices) }
""")


def identity(type_name, shape="n"):
    return serialized(f"identity ({type_name}[{shape}] x) => ({type_name}[{shape}] y) {{ y = Identity(x) }}", opset=25)
