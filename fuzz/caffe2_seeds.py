"""Saves the net of each Caffe2 operator test as a seed, with its weights as inputs. It needs the Caffe2 host."""

from pathlib import Path

from caffe2.proto import caffe2_pb2

from operator_cases import CASES
from single_operator import Trial, declare

FOLDER = Path(__file__).parent / "corpus" / "caffe2"

FOLDER.mkdir(parents=True, exist_ok=True)
for index, case in enumerate(CASES):
    trial = Trial(case)
    blobs = {**trial.requests[0], **{name: trial.m.space.fetch_blob(name) for name in trial.m.weights}}
    net = caffe2_pb2.NetDef(op=trial.m.ops, external_input=list(blobs), external_output=trial.m.outputs)
    for name, blob in blobs.items():
        # Packed weights have no type that a net can declare.
        if hasattr(blob, "shape") and blob.dtype.name in {"float32", "float16", "int32", "int64", "uint8"}:
            declare(net, "input", name, blob, [])
    (FOLDER / f"{case.kind}-{index}").write_bytes(net.SerializeToString())
