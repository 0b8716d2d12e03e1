"""Runs a test in a process of its own, so that it meets a library that nothing has used and a crash at exit shows."""

import functools
import importlib
import os
import subprocess
import sys

SECONDS = 300


def check_library_is_loaded():
    with open("/proc/self/maps") as maps:
        assert os.path.realpath(os.environ["ONNXIFI_LIBRARY"]) in maps.read(), "the host loaded another library"


def run_alone(test, **environment):
    """Runs a function of a test module, which must succeed, and returns what it wrote to standard error."""
    command = [sys.executable, "-B", __file__, test.__module__, test.__name__]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, timeout=SECONDS)
    errors = done.stderr.decode(errors="replace")
    assert done.returncode == 0, errors
    return errors


def in_own_process(test):
    @functools.wraps(test)
    def run():
        run_alone(test)

    return run


if __name__ == "__main__":
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    getattr(function, "__wrapped__", function)()
    check_library_is_loaded()
