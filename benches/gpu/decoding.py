"""Times greedy decoding with 4-bit weights on a GPU, beside compiled PyTorch in float16, and checks our logits.

Both keep their caches on the GPU, and hand each token to the host.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import StaticCache

from glow_onnxifi import InferenceSession, State

from ..language.loops import CAPACITY, Greedy, Loop
from ..language.timing import CONTEXTS, STEPS, seconds_of
from ..reference import relative_error
from ..report import table
from ..samples import Array, Feed
from .decoder import Decoder
from .lock import HELP, TimingLock
from .pytorch import DEVICE, allow_tf32

TINY = Decoder(layers=2, heads=4, kv_heads=2, width=32, inner=192, vocabulary=512)
TOLERANCE, REPEATS = 1e-4, 5


class Ours(Greedy):
    def __init__(self, session: InferenceSession) -> None:
        self.state = State(session, {"batch_size": 1, "past_sequence_length": CAPACITY})

    def reset(self) -> None:
        self.length = 0

    def run(self, feed: Feed) -> Array:
        logits: Array = self.state.run(None, feed)[0]
        return logits


class Compiled:
    def __init__(self, module: Any) -> None:
        self.module, self.cache = module, StaticCache(module.config, CAPACITY)
        self.compiled = torch.compile(self.choose, mode="reduce-overhead") if DEVICE == "cuda" else self.choose

    def choose(self, tokens: Any) -> Any:
        return self.module(tokens, past_key_values=self.cache, logits_to_keep=1).logits.argmax(-1)

    def reset(self) -> None:
        self.cache.reset()

    def prompt(self, tokens: list[int]) -> None:
        self.token = self.choose(torch.tensor([tokens], device=DEVICE))

    def step(self) -> None:
        self.token = self.compiled(self.token).clone()
        self.token.item()


def error_of(ours: Ours, module: Any, tokens: list[int]) -> float:
    """Of the logits after a prompt and a few steps, against PyTorch's in float32."""
    ours.reset()
    ours.prompt(tokens)
    for _ in range(5):
        tokens = [*tokens, ours.token]
        ours.step()
    return relative_error(ours.logits, module(torch.tensor([tokens], device=DEVICE)).logits[0, -1].cpu().numpy())


def tokens_per_second(loop: Loop, tokens: list[int]) -> float:
    loop.reset()
    loop.prompt(tokens)
    return STEPS / seconds_of(loop.step, STEPS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu.decoding", description=__doc__)
    parser.add_argument("--backend", default="CUDA", help="the kind of device")
    parser.add_argument("--no-peer", action="store_true", help="leave out PyTorch, which takes minutes to compile")
    parser.add_argument("--lock", type=Path, help=HELP)
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try the benchmark on a CPU")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    lock, decoder = TimingLock(arguments.lock), TINY if arguments.tiny else Decoder()
    tokens = np.random.default_rng(0).integers(decoder.vocabulary, size=max(CONTEXTS)).tolist()
    ours = Ours(InferenceSession(decoder.as_onnx(), backend=arguments.backend))
    module = decoder.as_module().to(DEVICE)
    allow_tf32(False)
    error = max(error_of(ours, module, tokens[:context]) for context in CONTEXTS)

    loops: dict[str, Loop] = {"Ours": ours}
    if not arguments.no_peer:
        loops["torch.compile"] = Compiled(module.half())
        tokens_per_second(loops["torch.compile"], tokens[: min(CONTEXTS)])
    lock.wait_for_the_others()
    rows = []
    for name, loop in loops.items():
        rates = [max(tokens_per_second(loop, tokens[:context]) for _ in range(REPEATS)) for context in CONTEXTS]
        rows.append([name, *(f"{rate:.0f}" for rate in rates)])
    print(table(["Tokens per second", *(f"After {context:,}" for context in CONTEXTS)], rows))
    print(f"Our logits are off by {error:.1e} of the largest.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
