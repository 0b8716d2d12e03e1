"""PyTorch's tensors as NumPy's arrays and back, on the same memory."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.experimental.symbolic_shapes import optimization_hint


def memory_order(value: Any) -> list[int]:
    """The axes, from the longest stride to the shortest. Any order would be correct; this one saves a copy."""
    if not isinstance(value, torch.Tensor):
        return []
    sizes, strides = ([optimization_hint(number) for number in numbers] for numbers in (value.shape, value.stride()))
    # Axes of one element, and broadcast ones, keep their places.
    moving = [axis for axis in range(value.dim()) if sizes[axis] > 1 and strides[axis] > 0]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(value.dim())]


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Unlike `Tensor.numpy`, DLPack leaves the caller's tensor resizable."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return np.asarray(np.from_dlpack(tensor.view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.from_dlpack(tensor)


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
