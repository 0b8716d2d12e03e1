"""Runs commands as a user would: with nothing in the environment that leads to the checkout."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROFILE = os.environ.get("PROFILE", "release")
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
DIGITS = ROOT / "c-examples/digits"
HIDDEN = ("PYTHONPATH", "ONNXIFI_LIBRARY", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "MAKEFLAGS")


def run(*command, cwd, stdin=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in HIDDEN}
    environment |= {"CARGO_TARGET_DIR": TARGET, "MATURIN_PEP517_ARGS": f"--profile {PROFILE}", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()
