"""A small ONNXIFI host in ctypes. Its layouts come from the interface's specification, not from our header."""

import contextlib
import ctypes
import functools
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p

import numpy as np
import onnx

DESCRIPTOR_TAG = 0x43DFBF69
FENCE_TAG = 0x23E08AAB
FALLBACK = 1
UNSUPPORTED = range(0x201, 0x20A)
# ID 0 serves Caffe2; ID 1 takes standard ONNX.
ONNX_ID = 1
# ONNX's codes for all numbers of a byte or more, except the 8-bit floats.
DATA_TYPES = {*range(1, 8), *range(9, 17)}
MESSAGE_CAPACITY = 2048


class Descriptor(ctypes.Structure):
    _fields_ = [
        ("tag", c_int32),
        ("name", c_char_p),
        ("data_type", c_uint64),
        ("memory_type", c_uint64),
        ("dimensions", c_uint32),
        ("shape", POINTER(c_uint64)),
        ("quantization_axis", c_uint32),
        ("quantization_params", c_uint64),
        ("scales", c_void_p),
        ("biases", c_void_p),
        ("is_offline", c_uint8),
        ("buffer", c_uint64),
    ]


class Fence(ctypes.Structure):
    _fields_ = [("tag", c_int32), ("type", c_uint64), ("event", c_void_p)]


class StatusError(Exception):
    def __init__(self, status, message):
        super().__init__(f"status {status:#x}: {message}")
        self.status = status


@functools.cache
def library():
    assert "ONNXIFI_LIBRARY" in os.environ, "set ONNXIFI_LIBRARY to the path of libonnxifi.so, as `make test` does"
    return ctypes.CDLL(os.environ["ONNXIFI_LIBRARY"])


def call(function, *arguments):
    if status := getattr(library(), function)(*arguments):
        message = ctypes.create_string_buffer(MESSAGE_CAPACITY)
        library().onnxGlowGetLastError(message, byref(c_size_t(MESSAGE_CAPACITY)))
        raise StatusError(status, message.value.decode(errors="replace"))


def descriptors(arrays):
    described = [
        Descriptor(
            tag=DESCRIPTOR_TAG,
            name=name.encode(),
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            dimensions=array.ndim,
            shape=(c_uint64 * array.ndim)(*array.shape),
            buffer=array.ctypes.data,
        )
        for name, array in arrays.items()
    ]
    return len(described), (Descriptor * len(described))(*described)


class Graph:
    def __init__(self, handle):
        self.handle = handle

    def run(self, feed, expected):
        """Returns the outputs. `expected` gives their names, types and shapes, which a C host must know."""
        inputs = {name: np.require(array, requirements="CA") for name, array in feed.items()}
        # No byte starts out right, so that an element which is never written cannot pass.
        outputs = {
            name: (~np.frombuffer(array.tobytes(), np.uint8)).view(array.dtype).reshape(array.shape)
            for name, array in expected.items()
        }
        finish(self.start(inputs, outputs))
        return list(outputs.values())

    def start(self, inputs, outputs):
        """Returns the event of a run on these arrays."""
        fence = Fence(tag=FENCE_TAG)
        call("onnxSetIOAndRunGraph", self.handle, *descriptors(inputs), *descriptors(outputs), byref(fence), None)
        return c_void_p(fence.event)


def finish(event):
    """Waits for a run, releases its event and raises its failure."""
    state, status, message = c_int32(), c_int32(), ctypes.create_string_buffer(MESSAGE_CAPACITY)
    call("onnxWaitEventFor", event, 0, byref(state), byref(status), message, byref(c_size_t(MESSAGE_CAPACITY)))
    call("onnxReleaseEvent", event)
    if status.value:
        raise StatusError(status.value, message.value.decode(errors="replace"))


@contextlib.contextmanager
def load(model, device_kind, weights=None, properties=()):
    """Yields a `Graph` of the serialized `model`, and releases every handle afterwards."""
    with contextlib.ExitStack() as releases:
        call("onnxSetOption", b"glow_onnxifi_backend", device_kind.encode())
        count = c_size_t()
        assert library().onnxGetBackendIDs(None, byref(count)) == FALLBACK
        ids = (c_void_p * count.value)()
        call("onnxGetBackendIDs", ids, byref(count))
        for each in ids:
            releases.callback(call, "onnxReleaseBackendID", c_void_p(each))

        backend, graph = c_void_p(), c_void_p()
        call("onnxInitBackend", c_void_p(ids[ONNX_ID]), None, byref(backend))
        releases.callback(call, "onnxReleaseBackend", backend)
        listed, given = (c_uint64 * (len(properties) + 1))(*properties), descriptors(weights or {})
        call("onnxInitGraph", backend, listed, c_size_t(len(model)), model, *given, byref(graph), 0, None)
        releases.callback(call, "onnxReleaseGraph", graph)
        yield Graph(graph)
