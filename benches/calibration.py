"""Real inputs for quantizing, in two sets that share no photograph and no sentence."""

import re
from collections.abc import Callable
from importlib import resources

import numpy as np

from . import samples, store
from .cases import bert_feed
from .samples import Feed

COUNT = 32


class Reader:
    """Feeds in the form that ONNX Runtime's quantizer reads."""

    def __init__(self, feeds: list[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def crops(name: str) -> list[Feed]:
    """Returns squares of 224 pixels from random places of a photograph, at random scales."""
    random, feeds = np.random.default_rng(0), []
    for height in random.integers(224, 560, COUNT):
        whole = samples.photograph(int(height), int(height) * 3 // 2, name)
        top, left = (random.integers(size - 223) for size in whole.shape[2:])
        feeds.append({"image": np.ascontiguousarray(whole[..., top : top + 224, left : left + 224])})
    return feeds


def sentences(text: str) -> list[Feed]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    prose = [own for own in re.split(r"(?<=[.;])\s", " ".join(text.split())) if re.fullmatch(r"[^:=*_]{40,600}", own)]
    return [bert_feed(np.array([tokenizer.encode(own).ids])) for own in prose[:: max(1, len(prose) // COUNT)][:COUNT]]


def dataset_descriptions() -> str:
    files = sorted(resources.files("sklearn.datasets.descr").iterdir(), key=lambda file: file.name)
    return " ".join(file.read_text(encoding="utf-8") for file in files if file.name.endswith(".rst"))


SEEN: dict[str, Callable[[], list[Feed]]] = {
    "resnet50": lambda: crops(samples.PHOTOGRAPHS[0]),
    "minilm": lambda: sentences(dataset_descriptions()),
}
UNSEEN: dict[str, Callable[[], list[Feed]]] = {
    "resnet50": lambda: crops(samples.PHOTOGRAPHS[1]),
    "minilm": lambda: sentences(f"{samples.TEXT} {(store.ROOT / 'LICENSE').read_text()}"),
}
