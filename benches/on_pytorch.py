"""Times `torch.compile` with this library beside eager PyTorch and Inductor: `make bench-pytorch`."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from glow_onnxifi.pytorch import backend

# Long enough for one engine's threads to stop spinning before the next is timed.
PAUSE_SECONDS = 0.03


def bert_inputs(batch: int, length: int) -> tuple[Tensor, Tensor]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return torch.randint(1000, 20000, (batch, length)), mask


def resnet18(batch: int) -> tuple[Any, tuple[Tensor, ...]]:
    import torchvision

    return torchvision.models.resnet18(), (torch.randn(batch, 3, 224, 224),)


def bert(name: str, batch: int, length: int) -> tuple[Any, tuple[Tensor, ...]]:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name), bert_inputs(batch, length)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "resnet18": partial(resnet18, 1),
    "resnet18-batch-8": partial(resnet18, 8),
    "minilm-16": partial(bert, MINILM, 1, 16),
    "minilm-128": partial(bert, MINILM, 1, 128),
    "bert-base-128": partial(bert, "google-bert/bert-base-uncased", 1, 128),
}
ENGINES: dict[str, Callable[[Any], Any]] = {
    "glow_onnxifi": partial(torch.compile, backend=backend, dynamic=False),
    "eager": lambda model: model,
    "inductor": partial(torch.compile, dynamic=False),
    "frozen": partial(torch.compile, dynamic=False, options={"freezing": True}),
}


def prepare(case: str, engines: list[str]) -> dict[str, Callable[[], Any]]:
    """Compiles the case for each engine, and checks the results against eager's."""
    torch.manual_seed(0)
    model, inputs = CASES[case]()
    expected = model.eval()(*inputs)
    calls: dict[str, Callable[[], Any]] = {}
    for engine in engines:
        start = time.perf_counter()
        calls[engine] = partial(ENGINES[engine](model), *inputs)
        torch.testing.assert_close(calls[engine]()[0], expected[0], atol=1e-3, rtol=1e-3)
        print(f"{case}: the first call of {engine} took {time.perf_counter() - start:.1f} s", flush=True)
    return calls


def compare(case: str, calls: dict[str, Callable[[], Any]], rounds: int) -> None:
    """The engines take turns, so that a busy moment harms all alike."""
    seconds: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(rounds):
        for engine, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            call()
            for _ in range(5):
                start = time.perf_counter()
                call()
                seconds[engine].append(time.perf_counter() - start)
    medians = {engine: statistics.median(own) for engine, own in seconds.items()}
    first = next(iter(medians.values()))
    print(case, *(f"{engine} {own * 1e3:.2f} ms ({own / first:.2f}x)" for engine, own in medians.items()), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("-e", "--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("-r", "--rounds", type=int, default=10)
    arguments = parser.parse_args()
    with torch.no_grad():
        for case in arguments.cases:
            torch.compiler.reset()
            compare(case, prepare(case, arguments.engines), arguments.rounds)


if __name__ == "__main__":
    main()
