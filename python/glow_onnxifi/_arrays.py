"""The conversions that the native module leaves to NumPy. A contiguous array of the right type needs none.

The native module reports a `TypeError`, `ValueError` or `OverflowError` from here under the input's name.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (importing it teaches NumPy the names)
    return np.dtype(name)


def dense(value: Any, declared: str) -> NDArray[Any]:
    """Returns `value` as an aligned, row-major array in the machine's byte order.

    Python numbers and lists take the declared type. Anything with a type of its own keeps it, so that a
    mismatch is reported rather than rounded away.
    """
    array = np.asarray(value)
    if not hasattr(value, "dtype"):
        if array.dtype.kind in "OSU":
            raise TypeError(f"found a {type(value).__name__} that is not made of numbers")
        converted = array.astype(dtype_named(declared))
        if ("int" in declared or declared == "bool") and not np.array_equal(converted, array):
            raise ValueError("the values do not fit")
        array = converted
    return np.require(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), ["C", "A"])


def strings(value: Any, declared: str) -> tuple[tuple[int, ...], list[str]]:
    """Returns the shape and the elements."""

    def text(item: object) -> str:
        if not isinstance(item, str | bytes):
            raise TypeError(f"found {type(item).__name__}, which is no {declared}")
        # Encoding refuses lone surrogates, which have no UTF-8 form.
        return (item.encode() if isinstance(item, str) else item).decode()

    array = np.asarray(value, dtype=object)
    return array.shape, [text(item) for item in array.flat]


def from_strings(shape: list[int], items: list[str]) -> NDArray[Any]:
    return np.array(items, dtype=object).reshape(shape)
