"""The optional dependencies."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """Says what to install if any of `modules` is missing."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        message = f"glow_onnxifi needs {' and '.join(missing)} for this: pip install 'glow-onnxifi[{extra}]'"
        raise ModuleNotFoundError(message, name=missing[0])
