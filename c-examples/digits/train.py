"""Trains the demo's digit classifier, and writes it and two held-out samples beside this file.

Needs torch, onnxscript and scikit-learn.
"""

from pathlib import Path

import onnx
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

FOLDER = Path(__file__).parent
# The data set counts ink from 0 to 16 in each cell.
FULL_INK = 16
HELD_OUT = 360
EPOCHS = 30
BATCH = 64
SAMPLE_DIGITS = (3, 7)


def network() -> nn.Module:
    def convolution(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *convolution(1, 16),
        *convolution(16, 32),
        nn.MaxPool2d(2),
        *convolution(32, 32),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    model.eval()


def export(model: nn.Module, example: Tensor) -> None:
    path = FOLDER / "digits.onnx"
    torch.onnx.export(
        nn.Sequential(model, nn.Softmax(dim=1)).eval(),
        (example,),
        path,
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    # The exporter attaches stack traces, which hold the paths of the machine that it ran on.
    exported = onnx.load(path)
    graph = exported.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    onnx.save(exported, path)


def write_pgm(path: Path, image: Tensor) -> None:
    height, width = image.shape
    pixels = (image * 255).round().to(torch.uint8).numpy().tobytes()
    path.write_bytes(f"P5\n{width} {height}\n255\n".encode() + pixels)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / FULL_INK
    labels = torch.tensor(digits.target)

    model = network()
    train(model, images[:-HELD_OUT], labels[:-HELD_OUT])
    images, labels = images[-HELD_OUT:], labels[-HELD_OUT:]
    correct = int((model(images).argmax(dim=1) == labels).sum())
    print(f"{correct} of {HELD_OUT} held-out digits are right")

    export(model, images[:2])
    for digit in SAMPLE_DIGITS:
        write_pgm(FOLDER / f"sample-{digit}.pgm", images[labels == digit][0, 0])


if __name__ == "__main__":
    main()
