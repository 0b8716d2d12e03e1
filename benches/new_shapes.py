"""Measures what a shape costs the first time that it is seen: `python -m benches.new_shapes`."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from . import cases, report, store
from .engines import ENGINES, TITLES
from .samples import Feed, indices

THREADS = 2
REPEATS = 3


def minilm_feeds() -> Iterator[Feed]:
    return (cases.bert_feed(indices(30_000, 1, length)) for length in range(100, 4, -1))


def distilgpt2_feeds() -> Iterator[Feed]:
    for past in range(100, 4, -1):
        cache = [np.zeros((1, 12, past, 64), dtype=np.float32)] * len(cases.CACHE_SLOTS)
        yield cases.decoder_feed(indices(50_000, 1, 1), cache)


def first_over_repeated(run: cases.Run, feed: Feed) -> float:
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return times[0] / statistics.median(times[1:])


def main() -> None:
    models = {"minilm": minilm_feeds, "distilgpt2": distilgpt2_feeds}
    store.ensure(list(models))
    rows = []
    for model, feeds in models.items():
        rows.append([model])
        for engine in ENGINES.values():
            run = engine(THREADS)(store.model_path(model))
            rows[-1].append(report.times(statistics.median(first_over_repeated(run, feed) for feed in feeds())))
    print(report.table(["First call over repeated call", *TITLES.values()], rows))


if __name__ == "__main__":
    main()
