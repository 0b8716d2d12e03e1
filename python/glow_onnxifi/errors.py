"""The exceptions. Each is an `Error`, and also the built-in exception that a Python programmer would expect."""


class Error(Exception):
    """Anything that the library reports."""


class InvalidModelError(Error, ValueError):
    """The model cannot be parsed, or breaks the rules of its format."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but needs an operator, attribute, type or version that the library lacks."""


class InvalidArgumentError(Error, ValueError):
    """An option, or an input's name, type or shape, is wrong."""


class InvalidDataError(InvalidArgumentError):
    """An operator cannot work on the values that it was given, such as an index out of range."""


class FileError(Error, OSError):
    """A model or its external data cannot be read."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the device has too little memory."""


class BusyError(Error, RuntimeError):
    """The request queue is full, or a thread cannot be started. A later call may succeed."""


class StoppedError(Error, RuntimeError):
    """A run was ended by `stop_runs`, or at its limit on time or iterations."""


class DeviceUnavailableError(Error, RuntimeError):
    """The chosen kind of device has no driver or no device on this machine."""


class InternalError(Error, RuntimeError):
    """A fault of the library or of a driver."""
