"""How Python values become inputs, and outputs become Python values."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

from glow_onnxifi import InferenceSession, InvalidArgumentError
from models import identity, serialized

NUMERIC_TYPES = """
    bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float double complex64 complex128 bfloat16
    float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz float8e8m0 float4e2m1 uint4 int4 uint2 int2
""".split()  # noqa: SIM905


def through(type_name, value, shape="n"):
    return InferenceSession(identity(type_name, shape)).run(None, {"x": value})[0]


@pytest.mark.parametrize("type_name", NUMERIC_TYPES)
def test_every_type_comes_back_as_it_went(type_name):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(type_name.upper()))
    value = np.array([1, -1, 2, -2]).astype(dtype)
    result = through(type_name, value)
    assert (result.dtype, result.tobytes()) == (dtype, value.tobytes())


def test_narrow_integers_keep_their_sign():
    session = InferenceSession(serialized("g (int4[n] x) => (int32[n] y) { y = Cast<to = 6>(x) }"))
    assert session.run(None, {"x": np.array([-8, -1, 7], ml_dtypes.int4)})[0].tolist() == [-8, -1, 7]


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(GRID.T, id="transposed"),
        pytest.param(GRID[::-2, 1::2], id="strided"),
        pytest.param(np.broadcast_to(GRID[:1], (3, 6)), id="broadcast"),
        pytest.param(GRID.astype(">f4"), id="big-endian"),
        pytest.param(np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(4, 6), id="misaligned"),
        pytest.param(np.frombuffer(GRID.tobytes(), np.float32).reshape(4, 6), id="read-only"),
        pytest.param(GRID[:0], id="empty"),
        pytest.param(GRID.tolist(), id="list"),
    ],
)
def test_any_layout_gives_the_same_values(value):
    result = through("float", value, "rows, columns")
    np.testing.assert_array_equal(result, np.asarray(value, np.float32), strict=True)
    assert result.flags.writeable


@pytest.mark.parametrize("value", [7, np.int64(7), np.longlong(7), np.array(7)])
def test_scalars(value):
    session = InferenceSession(serialized("g (int64 x) => (int64 y) { y = Neg(x) }"))
    np.testing.assert_array_equal(session.run(None, {"x": value})[0], np.array(-7), strict=True)


@pytest.mark.parametrize(("type_name", "value"), [("int64", [1.5]), ("uint8", [256]), ("uint8", [-1]), ("bool", [2])])
def test_a_list_is_never_truncated(type_name, value):
    with pytest.raises(InvalidArgumentError, match="do not fit"):
        through(type_name, value)


def test_a_contiguous_input_is_not_copied():
    session = InferenceSession(serialized("g (float[n] x) => (int64 size) { size = Size(x) }"))
    x = np.zeros(1 << 20, np.float32)
    tracemalloc.start()
    try:
        assert session.run(None, {"x": x})[0] == x.size
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    finally:
        tracemalloc.stop()


WORDS = ["", "naïve", "日本語", "a\0b"]


@pytest.mark.parametrize(
    "value", [WORDS, np.array(WORDS), np.array(WORDS, object), np.array([word.encode() for word in WORDS], object)]
)
def test_strings(value):
    np.testing.assert_array_equal(through("string", value), np.array(WORDS, object), strict=True)


def test_a_list_of_strings_keeps_trailing_nulls():
    assert through("string", ["a\0"]).tolist() == ["a\0"]


@pytest.mark.parametrize("item", [b"\xff", "\ud800", 5, None])
def test_other_objects_are_no_strings(item):
    with pytest.raises(InvalidArgumentError, match='"x"'):
        through("string", np.array([item], object))


@pytest.mark.parametrize("lengths", [[], [2], [1, 0, 3]])
def test_sequences(lengths):
    session = InferenceSession(
        serialized("g (seq(float[n]) s, float[1] x) => (seq(float[m]) t) { t = SequenceInsert(s, x) }")
    )
    items = [np.ones(length, np.float32) for length in lengths]
    (result,) = session.run(None, {"s": items, "x": [5]})
    assert [item.tolist() for item in result] == [*(item.tolist() for item in items), [5]]


@pytest.mark.parametrize("feed", [{}, {"x": None}, {"x": np.float32([1, 2])}])
def test_an_optional_may_be_none_or_left_out(feed):
    session = InferenceSession(
        serialized("""
            g (optional(float[2]) x) => (bool present, optional(float[2]) y) {
                present = OptionalHasElement(x)
                y = Identity(x)
            }
        """)
    )
    present, y = session.run(None, feed)
    assert present == (feed.get("x") is not None)
    np.testing.assert_equal(y, feed.get("x"))
