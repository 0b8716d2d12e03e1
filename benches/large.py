"""Loads a DLRM that fits on no single device: `python -m benches.large FOLDER`.

The folder gets eight tables in safetensors shards, unless it has them, and two models that use them: one with
offline inputs, and one whose external data are those same files. Each measurement runs in a new process, and
reads from the disk rather than the page cache.
"""

import argparse
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors.numpy import save_file

from . import cases, report, store
from .samples import Array

TABLES, WIDTH = 8, 64
# Of the tables' total, as 2.5 GB is of 8 GB.
DEVICE_SHARE = 2.5 / 8


def write_models(folder: Path, rows: int) -> None:
    store.ensure(["dlrm"])
    external = onnx.load(store.model_path("dlrm"))
    tables = [tensor for tensor in external.graph.initializer if tensor.dims[0] > 10_000]
    assert len(tables) == TABLES
    del external.graph.value_info[:]
    for index, tensor in enumerate(tables):
        shard, length = folder / f"table{index}.safetensors", rows * WIDTH * 4
        if not shard.exists():
            save_file({tensor.name: np.resize(onnx.numpy_helper.to_array(tensor), (rows, WIDTH))}, shard)
        onnx.external_data_helper.set_external_data(tensor, shard.name, shard.stat().st_size - length, length)
        tensor.ClearField("raw_data")
        tensor.dims[0] = rows
    (folder / "external.onnx").write_bytes(external.SerializeToString())
    for tensor in tables:
        declared = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims), "offline")
        external.graph.input.append(declared)
        external.graph.initializer.remove(tensor)
    (folder / "offline.onnx").write_bytes(external.SerializeToString())


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def read_files(folder: Path) -> tuple[float, int, Array | None]:
    start = time.perf_counter()
    contents = [np.fromfile(shard, np.uint8) for shard in folder.glob("*.safetensors")]
    assert len(contents) == TABLES
    return time.perf_counter() - start, peak_bytes(), None


def load(model: Path, rows: int, **options: Any) -> tuple[float, int, Array | None]:
    import glow_onnxifi

    start = time.perf_counter()
    session = glow_onnxifi.InferenceSession(model, **options)
    seconds = time.perf_counter() - start
    devices = {device for partition in session.layout() for device in partition.devices}
    assert len(devices) == options.get("num_devices", 1)
    (score,) = session.run(None, cases.clicks(rows)[0])
    return seconds, peak_bytes(), score


def apart(work: Callable[[], Any], folder: Path) -> Any:
    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-g", "--gigabytes", type=float, default=8)
    parser.add_argument("--prepare", action="store_true", help="only write the files")
    options = parser.parse_args()
    folder, rows = options.folder, int(options.gigabytes * 1e9) // (TABLES * WIDTH * 4)
    folder.mkdir(parents=True, exist_ok=True)
    apart(partial(write_models, folder, rows), folder)
    if options.prepare:
        return
    four = {"num_devices": 4, "cpu_memory": int(options.gigabytes * 1e9 * DEVICE_SHARE) // 1024}
    ways = {
        "One device": partial(load, folder / "external.onnx", rows),
        "Reading the files": partial(read_files, folder),
        "Four devices, safetensors": partial(load, folder / "offline.onnx", rows, weights=folder, **four),
        "Four devices, external data": partial(load, folder / "external.onnx", rows, **four),
    }
    results = {title: apart(work, folder) for title, work in ways.items()}
    (_, _, expected), (reading, _, _) = list(results.values())[:2]
    table = []
    for title, (seconds, peak, score) in results.items():
        difference = report.MISSING if score is None else f"{np.abs(score - expected).max():.0e}"
        table.append([title, report.number(seconds), report.times(seconds / reading), f"{peak / 1e9:.2f}", difference])
    print(report.table(["", "Seconds", "Of reading", "Peak GB", "Largest difference"], table))


if __name__ == "__main__":
    main()
