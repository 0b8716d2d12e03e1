"""Times glow-onnxifi on a GPU beside PyTorch, from host memory to host memory, and checks its results.

Exports and PyTorch's warm-ups run side by side; timings run one at a time. Models and PyTorch's times are kept in the
folder that `BENCH_MODELS` names, and are reused while they are there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import glow_onnxifi

from .. import store
from ..reference import relative_error
from ..turn import median_ms
from .cases import MODELS, PRECISIONS, Case, Model
from .lock import HELP, TimingLock

Times = dict[str, dict[str, float]]
Child = subprocess.Popen[str]
START = time.perf_counter()
HEADINGS = ("ours ms", "eager ms", "compiled ms", "x eager", "x compiled", "error")


def report(stage: str) -> None:
    print(f"[{time.perf_counter() - START:4.0f} s] {stage}", file=sys.stderr, flush=True)


def start(job: str, model: Model, *arguments: object) -> Child:
    size = "tiny" if model.tiny else "full"
    command = [sys.executable, "-m", "benches.gpu.pytorch", job, model.name, size, *map(str, arguments)]
    # The processes already fill the cores, so each compiles on its own thread.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "HF_HUB_OFFLINE": "1", **os.environ}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=store.ROOT, env=environment, stdin=pipe, stdout=pipe, text=True)


def is_ready(child: Child) -> bool:
    return "ready\n" in (child.stdout or [])


def time_peers(children: dict[Case, Child], times: Times, path: Path) -> None:
    for case, child in children.items():
        answer, _ = child.communicate("go\n")
        if child.returncode == 0:
            times[case.label] = json.loads(answer.splitlines()[-1])
            path.write_text(json.dumps(times, indent=1))


def time_ours(cases: list[Case], peers: Times, arguments: argparse.Namespace) -> tuple[list[str], bool]:
    """Returns a row for each of `cases`, which share a model and a precision, and whether all results were right."""
    model, (options, tolerance) = cases[0].model, PRECISIONS[cases[0].precision]
    session = glow_onnxifi.InferenceSession(str(model.path), None, None, None, backend=arguments.backend, **options)
    run = partial(session.run, None)
    rows, all_right = [], True
    for case in cases:
        feed, expected = model.sample(case.batch)
        # Later runs of a shape take other paths than the first.
        error = max(relative_error(run(feed)[0], expected) for _ in range(4))
        all_right &= error <= tolerance
        rows.append(row(case, median_ms(run, feed, arguments.seconds), error, peers) + " WRONG" * (error > tolerance))
        report(rows[-1])
        if arguments.profile:
            print(f"\n{case.label}\n{session.profile(feed).table(by_node=arguments.profile == 'nodes')}", flush=True)
    return rows, all_right


def row(case: Case, ours: float, error: float, peers: Times) -> str:
    theirs = [peers.get(case.label, {}).get(engine, float("nan")) for engine in ("eager", "compiled")]
    cells = [*(f"{ms:.3f}" for ms in [ours, *theirs]), *(f"{ms / ours:.2f}" for ms in theirs), f"{error:.1e}"]
    return f"{case.label:26}" + "".join(f"{cell:>12}" for cell in cells).replace("nan", "  -")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu", description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("-b", "--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("-p", "--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--backend", default="CUDA", help="the kind of device")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each timing lasts")
    parser.add_argument("--profile", nargs="?", const="operators", choices=["operators", "nodes"], help="print ours")
    parser.add_argument("--peers", type=Path, help="the file of PyTorch's times on this machine, read and added to")
    parser.add_argument("--no-new-peers", action="store_true", help="leave out the times that this file lacks")
    parser.add_argument("--lock", type=Path, help=HELP)
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the benchmark on a CPU")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    lock = TimingLock(arguments.lock)
    models = [Model(name, arguments.tiny) for name in arguments.models]
    groups = [
        [Case(model, batch, precision) for batch in arguments.batches]
        for precision, model in product(arguments.precisions, models)
    ]
    peers_path = arguments.peers or store.folder() / "pytorch-gpu.json"
    peers: Times = json.loads(peers_path.read_text()) if peers_path.exists() else {}

    missing = [model for model in models if not all(model.sample_path(batch).exists() for batch in arguments.batches)]
    exports = [start("export", model, *arguments.batches) for model in missing]
    untimed = [case for group in groups for case in group if case.label not in peers and not arguments.no_new_peers]
    children = {case: start("time", case.model, case.batch, case.precision, arguments.seconds) for case in untimed}
    for export in exports:
        export.communicate()
    report("exported")
    ready = {case: child for case, child in children.items() if is_ready(child)}
    report(f"{len(ready)} of {len(children)} PyTorch cases warmed up")

    table = [f"{'model, batch, precision':26}" + "".join(f"{heading:>12}" for heading in HEADINGS)]
    lock.wait_for_the_others()
    time_peers(ready, peers, peers_path)
    passed = all(case.label in peers for case in untimed)
    for group in groups:
        try:
            rows, all_right = time_ours(group, peers, arguments)
        except (glow_onnxifi.Error, OSError) as error:
            rows, all_right = [f"{row(case, float('nan'), float('nan'), peers)} {error}" for case in group], False
        table += rows
        passed &= all_right
    print("", *table, sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
