"""`classify` and `detect`."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from command import PROGRAM, SEVEN, THREE, glow, json_lines, save, scene
from models import DIGITS

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NAMES = ["zero", "one", "two", "drei, three", "four", "five", "six", "séptimo día", "eight", "nine"]


def classes(*arguments, model=DIGITS, **keywords):
    return [line["top"][0]["class"] for line in json_lines("classify", "-m", model, *arguments, **keywords)]


def test_top_k_matches_onnx_runtime():
    image = np.asarray(Image.open(THREE), np.float32)[None, None] / 255
    expected = onnxruntime.InferenceSession(DIGITS).run(None, {"image": image})[0][0]
    [line] = json_lines("classify", "-m", DIGITS, THREE, "-k", 3)
    assert [entry["class"] for entry in line["top"]] == list(np.argsort(-expected)[:3])
    np.testing.assert_allclose([entry["score"] for entry in line["top"]], np.sort(expected)[:-4:-1], rtol=1e-3)


@pytest.mark.parametrize("rows", ["n", "1", "4"])
@pytest.mark.parametrize("flags", ["", "-j 1 -b 5", "-j 7 -b 3"])
def test_results_keep_their_order(rows, flags):
    model = save(f"flat (float[{rows},1,1,64] x) => (float[{rows},64] y) {{ y = Flatten(x) }}")
    Path("images").mkdir()
    for index in range(43):
        Image.fromarray(np.eye(1, 64, index, np.uint8) * 255).save(f"images/{index:02}.png")
    assert classes("images", *flags.split(), model=model) == list(range(43))


def test_folders():
    Path("photos/inner").mkdir(parents=True)
    shutil.copy(SEVEN, "photos/A.PGM")
    shutil.copy(THREE, "photos/inner/b.pgm")
    Path("photos/inner/up").symlink_to("..")
    Path("photos/._A.PGM").write_text("metadata")
    Path("photos/notes.md").write_text("text")
    assert classes("photos") == [7, 3]
    Path("empty").mkdir()
    assert "no images in empty" in glow("classify", "-m", DIGITS, "empty", status=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_lists_and_labels_as_people_save_them(encoding, newline):
    shutil.copy(THREE, "my three.pgm")
    Path("list.txt").write_bytes(newline.join(["my three.pgm", f'"{SEVEN}"', ""]).encode(encoding))
    Path("labels.txt").write_bytes(newline.join(NAMES).encode(encoding))
    rows = [
        line.split("\t") for line in glow("classify", "-m", DIGITS, "list.txt", "-l", "labels.txt").stdout.splitlines()
    ]
    assert [(row[0], row[3]) for row in rows] == [("my three.pgm", NAMES[3]), (str(SEVEN), NAMES[7])]


@pytest.mark.parametrize("document", [NAMES, {"id2label": dict(enumerate(NAMES))}])
def test_labels_as_json(document):
    Path("labels.json").write_text(json.dumps(document))
    assert json_lines("classify", "-m", DIGITS, THREE, "-l", "labels.json")[0]["top"][0]["label"] == NAMES[3]


def test_labels_that_would_be_shifted_are_refused():
    Path("labels.txt").write_text("\n".join(["name", *NAMES]))
    assert (
        "10 classes, and labels.txt has 11"
        in glow("classify", "-m", DIGITS, THREE, "-l", "labels.txt", status=1).stderr
    )
    Path("labels.txt").write_text("\n".join(NAMES[1:]))
    done = glow("classify", "-m", DIGITS, THREE, "-l", "labels.txt", "--label-offset", 1)
    assert done.stdout.endswith(f"{NAMES[3]}\n")


def test_accuracy_counts_by_position_among_all_files():
    Path("labels.txt").write_text("\n".join(NAMES))
    Path("truth.txt").write_text(f"{NAMES[3]}\n0\n7\n5\n")
    flags = ["-l", "labels.txt", "--expected-file", "truth.txt", "-k", 10, "-b", 2]
    lines = json_lines("classify", "-m", DIGITS, THREE, "gone.png", SEVEN, SEVEN, *flags, status=1)
    assert [line.get("correct") for line in lines[:4]] == [True, None, True, False]
    assert "gone.png" in lines[1]["error"]
    assert lines[4] == {"accuracy": {"images": 3, "top_1": 2 / 3, "top_k": 1, "k": 10}}
    assert "1 images and 2 expected" in glow("classify", "-m", DIGITS, THREE, "--expected", "3,7", status=1).stderr


def test_streaming_answers_each_line_and_ends_quietly_on_a_closed_pipe():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([PROGRAM, "classify", "-m", DIGITS, "-"], text=True, bufsize=1, **pipes) as process:
        for path, digit in [(THREE, "3"), (SEVEN, "7")]:
            print(path, file=process.stdin)
            assert process.stdout.readline().split("\t")[1] == digit
        process.stdout.close()
        print(THREE, file=process.stdin)
        process.stdin.close()
        assert [line.split(":")[0] for line in process.stderr] == ["Preprocessing"]
    assert process.returncode == 0


def test_other_inputs_and_outputs():
    model = save("""two (float[1,1,1,2] x, float[2] bias) => (float[1,2] flat, float[1,2] y) {
        flat = Flatten(x)
        y = Add(flat, bias)
    }""")
    Image.new("L", (2, 1)).save("a.png")
    np.save("bias.npy", np.log(np.float32([1, 3])))
    assert "--input bias=FILE" in glow("classify", "-m", model, "a.png", status=1).stderr
    command = ["classify", "-m", model, "a.png", "--input", "bias=bias.npy"]
    assert "--output-name" in glow(*command, status=1).stderr
    assert glow(*command, "--output-name", "y").stdout == "a.png\t1\t0.7500\n"


def constants(**outputs):
    def type_of(value):
        return f"float[{','.join(map(str, np.shape(value)))}]"

    ports = ", ".join(f"{type_of(value)} {name}" for name, value in outputs.items())
    nodes = (
        f"{name} = Constant<value = {type_of(value)} {{{', '.join(map(str, np.ravel(value)))}}}>()"
        for name, value in outputs.items()
    )
    return save(f"detector (float[1,3,50,50] x) => ({ports}) {{ {' '.join(nodes)} }}")


@pytest.mark.parametrize(
    "outputs",
    [
        {"boxes": [[0, 0, 9, 9], [10, 20, 30, 45]], "labels": [0, 1], "scores": [0.1, 0.8]},
        {
            "detection_boxes": [[[0.4, 0.2, 0.9, 0.6], [0, 0, 1, 1]]],
            "detection_classes": [[1, 0]],
            "detection_scores": [[0.8, 0.9]],
            "num_detections": [1],
        },
        {"logits": [[[0, np.log(8), 0], [0, 0, 9]]], "pred_boxes": [[[0.4, 0.65, 0.4, 0.5], [0.5, 0.5, 1, 1]]]},
        {"output0": [[[10, 20, 30, 45, 0.8, 1], [0, 0, 9, 9, 0.1, 0]]]},
        {"dets": [[[10, 20, 30, 45, 0.8]]], "labels": [[1]]},
    ],
    ids=["torchvision", "tensorflow", "detr", "yolo", "mmdeploy"],
)
def test_boxes_are_found_and_drawn(outputs):
    Image.new("RGB", (200, 100)).save("street.png")
    Path("labels.txt").write_text("cat\ndog\n")
    [line] = json_lines("detect", "-m", constants(**outputs), "street.png", "-l", "labels.txt")
    [found] = line["detections"]
    assert found["label"] == "dog"
    np.testing.assert_allclose([*found["box"], found["score"]], [40, 40, 120, 90, 0.8], atol=1e-3)
    for name, value in outputs.items():
        np.testing.assert_allclose(np.load(f"detections/street_{name}.npy"), value, rtol=1e-6)
    drawn = np.asarray(Image.open("detections/street_detections.png")).any(axis=2)
    assert drawn[40:90, 40].all() and drawn[89, 40:120].all() and not drawn[45:85, 45:115].any()


def test_images_with_one_name_do_not_overwrite_each_other():
    for width, name in enumerate(["a.png", "a.jpg", "A.bmp"], 1):
        scene(width, 4).save(name)
    model = save("echo (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Identity(x) }")
    lines = json_lines("detect", "-m", model, "a.png", "a.jpg", "A.bmp", "-b", 3)
    assert [np.load(line["written"][0]).shape[3] for line in lines] == [1, 2, 3]
