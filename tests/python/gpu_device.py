"""The GPU that the tests use, and what tells that a model ran on it."""

import os

# OpenCL, which PoCL provides on any machine, or CUDA.
KIND = os.environ.get("GLOW_TEST_GPU", "OpenCL")


def steps_on_the_host(session, feed):
    """The operators of one run that ran anywhere but on the GPU."""
    return [step.operator for step in session.profile(feed, runs=1) if not step.device.startswith(KIND)]
