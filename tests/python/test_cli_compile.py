"""`profile` and `compile`, and Glow's programs for the same jobs."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from command import SEVEN, THREE, glow, json_lines, save
from models import DIGITS

pytestmark = pytest.mark.usefixtures("in_tmp_path")

IMAGES = [np.asarray(Image.open(path), np.float32)[None, None] / 255 for path in [THREE, SEVEN]]


def classes(*model):
    return [line["top"][0]["class"] for line in json_lines("classify", THREE, SEVEN, "--allow-compiled", "-m", *model)]


def ranges(path):
    lines = Path(path).read_text().splitlines()
    found = [float(line.split(":")[1]) for line in lines if line.strip().startswith(("Min:", "Max:"))]
    assert found
    return found


@pytest.mark.parametrize("place", ["inside", "beside", "omitted"])
def test_compile(place):
    glow("compile", "-m", DIGITS, "-o", "compiled.onnx", "--weights", place)
    assert Path("compiled.onnx.data").exists() == (place == "beside")
    assert classes("compiled.onnx", *(["--deferred-weights", DIGITS] if place == "omitted" else [])) == [3, 7]


def test_a_compiled_file_needs_its_flag():
    glow("compile", "-m", DIGITS, "-o", "compiled.onnx")
    assert "--allow-compiled" in glow("classify", THREE, "-m", "compiled.onnx", status=1).stderr


def test_the_source_is_never_overwritten():
    shutil.copy(DIGITS, "model.onnx")
    assert "the model itself" in glow("compile", "-m", "model.onnx", "-o", "./model.onnx", status=1).stderr
    assert Path("model.onnx").read_bytes() == DIGITS.read_bytes()


def test_every_way_to_profile_gives_the_same_ranges():
    for folder in ["npy", "raw", "text"]:
        Path(folder).mkdir()
    for index, image in enumerate(IMAGES):
        np.save(f"npy/{index}.npy", image)
        image.tofile(f"raw/{index}.bin")
        image.tofile(f"text/{index}.txt", sep=",")
    Path("list").write_text("0.txt,3\n1.txt 7\n")
    glow("profile", "-m", DIGITS, THREE, SEVEN, "-o", "images.yaml")
    for command in [
        ["profile", "npy", "-o", "other.yaml"],
        ["model-profiler", "-input-dataset=image,rawbin,dir,raw", "-dump-profile=other.yaml"],
        ["model-profiler", "-input-dataset=image,rawtxt,file,list,text", "-dump-profile=other.yaml"],
        ["image-classifier", THREE, SEVEN, "-image-mode=0to1", "-dump-profile=other.yaml"],
    ]:
        assert "Label" not in glow(*command, "-m", DIGITS).stdout
        np.testing.assert_allclose(ranges("other.yaml"), ranges("images.yaml"), atol=1e-4)
        Path("other.yaml").unlink()


def test_quantized_models():
    glow("profile", "-m", DIGITS, DIGITS.parent, "-o", "profile.yaml")
    quantize = ["compile", "-m", DIGITS, "--load-profile", "profile.yaml"]
    assert "Conv" in glow(*quantize, "-o", "int8.onnx", "--compare", THREE, SEVEN).stdout
    assert Path("int8.onnx").stat().st_size < DIGITS.stat().st_size / 2
    assert classes("int8.onnx") == [3, 7]
    glow(*quantize, "-o", "qdq.onnx", "--qdq")
    peer = onnxruntime.InferenceSession("qdq.onnx")
    assert [peer.run(None, {"image": image})[0].argmax() for image in IMAGES] == [3, 7]
    assert "--load-profile" in glow("compile", "-m", DIGITS, "-o", "x.onnx", "--qdq", status=1).stderr


def test_model_compiler():
    glow("model-compiler", f"-model={DIGITS}", "-backend=CPU", "-o=compiled.onnx")
    assert classes("compiled.onnx") == [3, 7]
    assert "compile -o" in glow("model-compiler", f"-model={DIGITS}", "-emit-bundle=out", status=1).stderr


def test_a_layer_that_stays_in_float_is_noted():
    model = save("""
        pair (float[1, 1, 2] x) => (float[1, 1, 2] y) <float[1, 1, 1] w = {2}> {
            h = Conv(x, w)
            y = ConvTranspose(h, w)
        }""")
    np.save("x.npy", np.float32([[[1, 2]]]))
    glow("profile", "-m", model, "x.npy", "-o", "profile.yaml")
    for command in (["run", "x.npy"], ["compile", "-o", "int8.onnx"]):
        assert (
            'ConvTranspose "y" stays in float' in glow(*command, "-m", model, "--load-profile", "profile.yaml").stderr
        )
