"""Engines called from C or Rust. Python only sets the calls up; the timed loop is in `benches/c` or `benches/rust`."""

import ctypes
import os
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from . import reference, store
from .cases import Case
from .engines import OURS, REFERENCE
from .samples import Array, Feed


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("onnx_type", c_int32),
        ("rank", c_uint32),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


def describe(name: str, array: Array) -> Tensor:
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    shape = (c_int64 * array.ndim)(*array.shape)
    return Tensor(name.encode(), onnx_type, array.ndim, shape, array.ctypes.data, array.nbytes)


def engine_library(engine: str) -> Path:
    if engine == OURS:
        return Path(os.environ.get("ONNXIFI_LIBRARY", store.ROOT / "target/release/libonnxifi.so")).resolve()
    package = find_spec(REFERENCE)
    assert package and package.origin, "ONNX Runtime is not installed"
    return next(Path(package.origin).parent.glob("capi/libonnxruntime.so*"))


def compile_rust_caller() -> ctypes.CDLL:
    command = ["cargo", "build", "--quiet", "--release", "--workspace", "--example", "bench_caller"]
    subprocess.run(command, cwd=store.ROOT, check=True)
    return ctypes.CDLL(str(engine_library(OURS).parent / "examples/libbench_caller.so"))


def compile_c_caller(engine: str) -> ctypes.CDLL:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Loaded first, so that the caller finds its symbols without a search path.
    ctypes.CDLL(str(engine_library(engine)), ctypes.RTLD_GLOBAL)
    source = store.ROOT / "benches/c" / f"{engine}.c"
    with tempfile.TemporaryDirectory() as scratch:
        output = f"{scratch}/caller.so"
        flags = ["-O2", "-Wall", "-shared", "-fPIC", f"-I{store.ROOT}/include"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", output], check=True)
        return ctypes.CDLL(output)


class Caller:
    """Runs the feeds of one case. A C program allocates the outputs itself, so their shapes come from the reference."""

    def __init__(self, engine: str, threads: int, case: Case, feeds: list[Feed]) -> None:
        is_rust = engine == OURS and case.caller == "Rust"
        self.library = compile_rust_caller() if is_rust else compile_c_caller(engine)
        self.names = reference.output_names(case)
        self.templates = {id(feed): outputs for feed, outputs in zip(feeds, reference.outputs(case), strict=True)}
        self.bound: object = None
        self.call("caller_start", threads)

    def call(self, name: str, *arguments: object) -> None:
        function = getattr(self.library, name)
        function.restype = c_char_p
        if (message := function(*arguments)) is not None:
            raise RuntimeError(message.decode())

    def load(self, path: Path) -> "Caller":
        self.call("caller_load", bytes(path))
        return self

    def __call__(self, feed: Feed) -> list[Array]:
        outputs = [np.zeros_like(template) for template in self.templates[id(feed)]]
        tensors = [describe(*named) for named in (*feed.items(), *zip(self.names, outputs, strict=True))]
        self.bound = (tensors, outputs)
        self.call("caller_bind", (Tensor * len(tensors))(*tensors), c_size_t(len(feed)), c_size_t(len(outputs)))
        self.repeat(1)
        return outputs

    def repeat(self, count: int) -> None:
        """Runs the last feed again."""
        self.call("caller_run", c_size_t(count))
