"""The cores that a scheduler has given this process without confining it to them."""

import os
import sys


def granted_options() -> dict[str, int]:
    """In a Ray task or actor, one thread for each of its CPUs, unless the environment names a number."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or os.environ.get("GLOW_NUM_THREADS"):
        return {}
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return {}
    return {"num_threads": max(1, int(context.get_assigned_resources().get("CPU", 0)))}
