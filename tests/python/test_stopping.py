"""No model keeps a thread for longer than its host allows."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import c_host
from glow_onnxifi import AssignedPartition, InferenceSession, OutOfMemoryError, StoppedError
from models import serialized

FOREVER = {"trips": np.array(2**63 - 1)}
NO_SYSTEM_RESOURCES = 0x0403


def loop(result, step="Add(so_far, one)"):
    """Counts to `trips`. Nested, it gives the square."""
    return f"""[{result}] {result} = Loop(trips, "", zero) <body = body (int64 i, bool c, int64 so_far)
        => (bool d, int64 next) {{ d = Identity(c) next = {step} }}>"""


def model(nodes):
    return serialized(f"count (int64 trips) => (int64 y) <int64 zero = {{0}}, int64 one = {{1}}> {{ {nodes} }}")


COUNTER = model(loop("y"))
INNER = """Loop(trips, "", so_far) <body = inner (int64 j, bool e, int64 part) => (bool f, int64 more) {
    f = Identity(e) more = Add(part, one) }>"""


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_each_run_has_its_iterations_for_all_its_loops(backend):
    session = InferenceSession(model(loop("y", INNER)), backend=backend, max_loop_iterations=110)
    for _ in range(2):
        assert session.run(None, {"trips": np.array(10)}) == [100]
        with pytest.raises(StoppedError, match="max_loop_iterations, 110"):
            session.run(None, {"trips": np.array(11)})


def test_partitions_on_other_threads_share_the_limit():
    both = model(loop("a") + loop("b", "Sub(so_far, one)") + "y = Mul(a, b)")
    partitions = [AssignedPartition("a", ["a"]), AssignedPartition("b", ["b"]), AssignedPartition("rest")]
    session = InferenceSession(both, partitions=partitions, num_threads=2, max_loop_iterations=4000)
    assert session.run(None, {"trips": np.array(2000)}) == [-(2000**2)]
    with pytest.raises(StoppedError, match="max_loop_iterations"):
        session.run(None, {"trips": np.array(2001)})


def test_a_loop_ends_at_the_limit_on_time():
    with pytest.raises(StoppedError, match="max_run_milliseconds, 20"):
        InferenceSession(COUNTER, max_loop_iterations=0, max_run_milliseconds=20).run(None, FOREVER)


def test_so_does_one_slow_operator_of_the_interpreter():
    square = serialized("square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    session = InferenceSession(square, backend="Interpreter", max_run_milliseconds=20)
    with pytest.raises(StoppedError, match="max_run_milliseconds, 20"):
        session.run(None, {"x": np.ones((2000, 2000), np.float32)})


def test_another_thread_stops_a_run_and_the_session_lives_on():
    session = InferenceSession(COUNTER, max_loop_iterations=0)
    with ThreadPoolExecutor() as threads:
        run = threads.submit(session.run, None, FOREVER)
        while wait([run], timeout=0.01).not_done:
            session.stop_runs()
    with pytest.raises(StoppedError, match="on request"):
        run.result()
    assert session.run(None, {"trips": np.array(3)}) == [3]


def test_a_runs_memory_counts_only_while_it_is_held():
    """Each iteration makes and drops 8 bytes for each trip."""
    step = "Add(so_far, sum)"
    nodes = loop("y", step).replace("next =", "all = Range(i, trips, one) sum = ReduceMax<keepdims = 0>(all) next =")
    session = InferenceSession(model(nodes), backend="Interpreter", max_run_memory=64)
    assert session.run(None, {"trips": np.array(300)}) == [300 * 299]
    with pytest.raises(OutOfMemoryError, match="max_run_memory"):
        session.run(None, {"trips": np.array(10_000)})


@pytest.mark.parametrize(("trips", "status"), [(50, 0), (2**63 - 1, NO_SYSTEM_RESOURCES)])
def test_releasing_a_graph_waits_for_a_short_loop_and_ends_an_endless_one(monkeypatch, trips, status):
    monkeypatch.setenv("GLOW_MAX_LOOP_ITERATIONS", "0")
    inputs, outputs = {"trips": np.array(trips)}, {"y": np.array(0)}
    with c_host.load(COUNTER, "CPU") as graph:
        event = graph.start(inputs, outputs)
    if status:
        with pytest.raises(c_host.StatusError, match="after its graph was released") as failure:
            c_host.finish(event)
        assert failure.value.status == status
    else:
        c_host.finish(event)
        assert outputs["y"] == trips
