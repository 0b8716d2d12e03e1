"""The routes of pip and Cargo, each into a clean place outside the checkout."""

import re
import shutil
import sys

import pytest

from commands import DIGITS, PROFILE, ROOT, TARGET, run

CLASSIFY = """
import numpy as np, glow_onnxifi
pixels = np.frombuffer(open("sample-7.pgm", "rb").read()[-64:], np.uint8).reshape(1, 1, 8, 8)
print(glow_onnxifi.InferenceSession("digits.onnx").run(None, {"image": pixels / np.float32(255)})[0].argmax())
"""
LOAD_EXTRAS = """
import importlib, importlib.metadata
(backend,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="glow_onnxifi")
for load in backend.load, lambda: importlib.import_module("glow_onnxifi.ray"):
    try:
        load()
    except ModuleNotFoundError as error:
        print(error)
"""
PIP = (sys.executable, "-m", "pip")
# In the checkout's target directory, Cargo would take what it builds from these copies for the checkout's own.
APART = TARGET / "installs"


def install(folder, requirement, **variables):
    """Installs into a new environment, checks the package and the command, and returns the interpreter."""
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(*PIP, "--python", python, "install", "--no-compile", requirement, cwd=folder, **variables)
    shutil.copytree(DIGITS, folder, dirs_exist_ok=True)
    assert run(python, "-c", CLASSIFY, cwd=folder) == "7\n"
    check_program(folder / "env/bin/glow-onnxifi")
    return python


def check_program(program):
    assert run(program, "classify", "--model", "digits.onnx", "sample-7.pgm", cwd=DIGITS).split()[1] == "7"


def test_wheel(tmp_path):
    run(*PIP, "wheel", "--no-deps", ROOT / "python", cwd=tmp_path)
    (wheel,) = tmp_path.glob("glow_onnxifi-*-cp310-abi3-*.whl")
    python = install(tmp_path, wheel)
    assert re.findall(r"pip install '(.*)'", run(python, "-c", LOAD_EXTRAS, cwd=tmp_path)) == [
        "glow-onnxifi[torch]",
        "glow-onnxifi[ray]",
    ]


def test_pip_from_git(repository, tmp_path):
    # The clone holds the sources that were just compiled. Old dates let Cargo see that, and reuse the library.
    run("cargo", "build", "--workspace", "--profile", PROFILE, cwd=ROOT)
    hook = tmp_path / "templates/hooks/post-checkout"
    hook.parent.mkdir(parents=True)
    hook.write_text("#!/bin/sh\nfind . -path ./.git -prune -o -exec touch -d 2001-01-01 {} +\n")
    hook.chmod(0o755)
    install(tmp_path, f"git+file://{repository}#subdirectory=python", GIT_TEMPLATE_DIR=tmp_path / "templates")


@pytest.mark.slow
def test_source_distribution(tmp_path):
    run(sys.executable, "-m", "maturin", "sdist", "--out", tmp_path, cwd=ROOT / "python")
    (archive,) = tmp_path.glob("glow_onnxifi-*.tar.gz")
    install(tmp_path, archive, CARGO_TARGET_DIR=APART)


@pytest.mark.slow
def test_cargo_from_git(repository, tmp_path):
    source = ("--git", f"file://{repository}", "glow-onnxifi")
    run(
        "cargo",
        "install",
        "--locked",
        "--profile",
        "dev",
        "--root",
        tmp_path,
        *source,
        cwd=tmp_path,
        CARGO_TARGET_DIR=APART,
    )
    check_program(tmp_path / "bin/glow-onnxifi")


@pytest.mark.slow
def test_cargo_package(repository):
    run("cargo", "package", "--locked", cwd=repository, CARGO_TARGET_DIR=APART)
