"""Times nets natively and offloaded. The host's own operators run on one thread, as they do in serving."""

import statistics
import sys
import time

from isolation import check_library_is_loaded
from models import FLOAT_TABLES, FUSED_TABLES, dlrm, resnet
from nets import Instance

SECONDS = 1.5
REQUESTS = 8


def large_dlrm(tables):
    return dlrm(tables * 2, max_batch=128, max_seq=40, rows=50000, width=64, hidden=512)


NETS = {
    "dlrm-float": (lambda: large_dlrm(FLOAT_TABLES), [128, 16, 1]),
    "dlrm-fused": (lambda: large_dlrm(FUSED_TABLES), [128, 16, 1]),
    "resnet": (lambda: resnet(4, size=112, widths=(64, 128, 256, 512), blocks=2), [4, 1]),
}


def median_times(instances, requests):
    """The instances take turns, so that they share any noise."""
    times = [[] for _ in instances]
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline or len(times[0]) < 2 * len(requests):
        for instance, own in zip(instances, times):
            for request in requests:
                instance.feed(request)
                start = time.perf_counter()
                instance.net.run()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def main(names):
    print("| Net | Batch | Native, ms | Offloaded, ms | Speed-up |\n| --- | --- | --- | --- | --- |")
    for name in names:
        build, batches = NETS[name]
        m = build()
        native, offloaded = Instance(m, m.net()), Instance(m, m.offload())
        check_library_is_loaded()
        for batch in batches:
            requests = [m.request(batch) for _ in range(REQUESTS)]
            for request in requests[:2]:
                m.compare(f"batch {batch}", offloaded.run(request), native.run(request))
            theirs, ours = median_times([native, offloaded], requests)
            print(f"| {name} | {batch} | {theirs * 1e3:.3f} | {ours * 1e3:.3f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or NETS)
