"""Measures one session that many client threads share: `python -m benches.throughput [CASE ...]`.

Each client sends its next request as soon as it has the last answer. The engines take turns, and their rounds are
pooled.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from . import cases, report, store
from .engines import ENGINES, OURS, REFERENCE, TITLES
from .samples import Feed

# OpenVINO's engine here has one request, which threads cannot share.
COMPARED = (OURS, REFERENCE)


def serve(run: cases.Run, feed: Feed, clients: int, seconds: float) -> tuple[list[float], float]:
    """Returns the latency of each request, and the time until the last was answered."""

    def client(_: int) -> list[float]:
        latencies = []
        while (start := time.perf_counter()) < end:
            run(feed)
            latencies.append(time.perf_counter() - start)
        return latencies

    with ThreadPoolExecutor(clients) as threads:
        began = time.perf_counter()
        end = began + seconds
        latencies = [latency for own in threads.map(client, range(clients)) for latency in own]
        return latencies, time.perf_counter() - began


def measure(case: cases.Case, options: argparse.Namespace) -> list[list[str]]:
    feed = case.feeds()[0]
    runs = {engine: case.bind(ENGINES[engine](options.threads)(store.model_path(case.model))) for engine in COMPARED}
    for found, expected in zip(runs[OURS](feed), runs[REFERENCE](feed), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=case.tolerance * np.abs(expected).max())
    rounds: dict[str, list[tuple[list[float], float]]] = {engine: [] for engine in COMPARED}
    for engine, run in [*runs.items()] * (1 + options.rounds):
        # Each engine's first round only warms it up.
        rounds[engine].append(serve(run, feed, options.clients, options.seconds if rounds[engine] else 0.3))
    latencies = {engine: np.concatenate([own for own, _ in rounds[engine][1:]]) for engine in COMPARED}
    rates = {engine: len(latencies[engine]) / sum(own for _, own in rounds[engine][1:]) for engine in COMPARED}
    rows = []
    for engine, rate in rates.items():
        percentiles = map(report.number, np.percentile(latencies[engine], [50, 99]) * 1e3)
        rows.append(
            [case.title, TITLES[engine], report.number(rate), report.times(rate / rates[REFERENCE]), *percentiles]
        )
    return rows


def main() -> None:
    known = {case.name: case for suite in cases.SUITES.values() for case in suite}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["dlrm", "resnet18"], metavar="CASE")
    parser.add_argument("-c", "--clients", type=int, default=16)
    parser.add_argument("-t", "--threads", type=int, default=0, help="for each engine; by default, all cores")
    parser.add_argument("-s", "--seconds", type=float, default=2, help="of each round")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"no case is called {unknown[0]}")
    store.ensure([known[name].model for name in options.cases])
    rows = [row for name in options.cases for row in measure(known[name], options)]
    print(report.setting(list(COMPARED)))
    print(report.table(["Model", "Engine", "Requests/s", "Ratio", "Median ms", "99th percentile ms"], rows))


if __name__ == "__main__":
    main()
