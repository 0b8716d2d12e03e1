"""The benchmark's child processes, which alone import PyTorch: one exports each model, and one times each case."""

import copy
import fcntl
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import store
from ..exports.recipe import traced
from ..samples import Array, Feed
from ..turn import median_ms
from . import networks
from .cases import Case, Model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def export(model: Model, batches: list[int]) -> None:
    network = networks.build(model)
    if not model.path.exists():
        unfinished = model.path.with_suffix(".part")
        traced(lambda: network, opset=17)(unfinished)
        unfinished.replace(model.path)
    allow_tf32(False)
    run = from_host_to_host(network.module.eval().to(DEVICE), torch.float32)
    for batch in batches:
        feed = feed_of(model, batch)
        np.savez(model.sample_path(batch), allow_pickle=False, expected=run(feed), **feed)


def feed_of(model: Model, batch: int) -> Feed:
    return {name: tensor.numpy() for name, tensor in networks.inputs(model, batch).items()}


def from_host_to_host(module: Any, dtype: Any) -> Callable[[Feed], Array]:
    """Like our `run`, this takes and gives float32 NumPy arrays."""

    def place(array: Array) -> Any:
        tensor = torch.from_numpy(array).to(DEVICE, non_blocking=True)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def run(feed: Feed) -> Array:
        with torch.inference_mode():
            result: Array = module(*map(place, feed.values())).float().cpu().numpy()
        return result

    return run


def time_peers(case: Case, seconds: float) -> None:
    """Warms up beside the other processes, says so, and measures when it is given a line."""
    allow_tf32(case.precision != "float32")
    torch.backends.cudnn.benchmark = True
    dtype = torch.float16 if case.precision == "float16" else torch.float32
    module = networks.build(case.model).module.to(DEVICE, dtype)
    feed = feed_of(case.model, case.batch)
    layouts = [module]
    if case.model.name == "resnet50":
        layouts.append(copy.deepcopy(module).to(memory_format=torch.channels_last))
    eager = [from_host_to_host(layout, dtype) for layout in layouts]
    # cuDNN chooses its algorithms by timing them, so one process at a time does that.
    with (store.folder() / "tuning.lock").open("w") as lock:
        if len(layouts) > 1:
            fcntl.flock(lock, fcntl.LOCK_EX)
        for run in eager:
            run(feed)
    engines = {"eager": eager}
    if DEVICE == "cuda":
        engines["compiled"] = [from_host_to_host(torch.compile(module, mode="reduce-overhead"), dtype)]
        # The first calls compile, warm up and record the CUDA graph.
        for _ in range(4):
            engines["compiled"][0](feed)
    print("ready", flush=True)
    if input() == "go":
        times = {name: min(median_ms(run, feed, seconds) for run in runs) for name, runs in engines.items()}
        print(json.dumps(times), flush=True)
    # The next case waits for this process to end, and PyTorch takes seconds to shut down.
    os._exit(0)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    job, name, size, *rest = sys.argv[1:]
    model = Model(name, tiny=size == "tiny")
    if job == "export":
        export(model, [int(batch) for batch in rest])
    else:
        time_peers(Case(model, int(rest[0]), rest[1]), float(rest[2]))


if __name__ == "__main__":
    main()
