"""ONNX Runtime's execution providers, as names for our kinds of device."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native
from .errors import UnsupportedError

Provider = str | tuple[str, Mapping[str, Any]]

SUFFIX = "ExecutionProvider"
CPU = f"CPU{SUFFIX}"
# The best first, as scripts that pass on `get_available_providers()` expect.
KINDS = ("CUDA", "OpenCL", "CPU")


def get_available_providers() -> list[str]:
    return [kind + SUFFIX for kind in KINDS if _native.has_device(kind)]


def get_device() -> str:
    return "GPU" if _native.has_device("CUDA") else "CPU"


def choose_kind(providers: Sequence[Provider], provider_options: Sequence[Mapping[str, Any]] | None) -> str:
    """Returns the kind of the first provider that is available. Like ONNX Runtime, it warns of those before it."""
    for position, provider in enumerate([providers] if isinstance(providers, str) else providers):
        name, options = (provider, {}) if isinstance(provider, str) else provider
        options = provider_options[position] if provider_options else options
        kind = name.removesuffix(SUFFIX)
        if name.endswith(SUFFIX) and _native.has_device(kind):
            if kind != "CPU" and int(options.get("device_id", 0)) != 0:
                raise UnsupportedError(f"{name}: device_id must be 0; choose a GPU with CUDA_VISIBLE_DEVICES")
            return kind
        warnings.warn(f"{name} is not available; there are {get_available_providers()}", stacklevel=4)
    return "CPU"
