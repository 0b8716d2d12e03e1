"""Prints where glow-onnxifi spends its time on a benchmark model: `python -m benches.profile MODEL...`."""

import argparse

import glow_onnxifi

from . import cases, reference, store
from .samples import Array, Feed


def print_profile(case: cases.Case, arguments: argparse.Namespace) -> None:
    path = store.model_path(case.our_file or case.model)
    session = glow_onnxifi.InferenceSession(path, num_threads=arguments.threads)
    calls: list[Feed] = []

    def record(feed: Feed) -> list[Array]:
        calls.append(feed)
        return session.run(None, feed)

    # Of a case that takes many calls, the last one is shown.
    case.bind(record)(reference.feeds(case)[0])
    print(f"{case.title}\n{session.profile(calls[-1], arguments.runs).table(by_node=arguments.nodes)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.profile", description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=10, help="each step's best time of this many runs counts")
    parser.add_argument("-n", "--nodes", action="store_true", help="one line for each node, not for each operator")
    arguments = parser.parse_args()
    try:
        selected = cases.select(arguments.models)
    except ValueError as error:
        parser.error(str(error))
    reference.ensure(selected)
    for case in selected:
        print_profile(case, arguments)


if __name__ == "__main__":
    main()
