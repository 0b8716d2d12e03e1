"""The place of a run in the queue."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from glow_onnxifi import InferenceSession, InvalidArgumentError, RunOptions
from models import serialized

# The n-th run gives the n-th number of a fixed series, and takes as long as `rounds` says.
TICKETS = serialized("""
    tickets (int64 rounds, float start) => (float[1] ticket, float end) {
        ticket = RandomUniform<shape = [1], seed = 1.0>()
        end = Loop(rounds, , start) <body = body (int64 i, bool go, float x) => (bool on, float y) {
            on = Identity(go)
            y = Cos(x)
        }>
    }
""")


def open_counter():
    return InferenceSession(TICKETS, backend="Interpreter", max_active_requests=1)


def draw(session, rounds=0, priority=0):
    feed = {"rounds": np.array(rounds), "start": np.array(0, np.float32)}
    return session.run(["ticket"], feed, RunOptions(priority=priority))[0].item()


def tickets_behind_a_long_run(priorities, rounds):
    """`None` if the long run was not the first, or ended before all the others had arrived."""
    session = open_counter()
    with ThreadPoolExecutor(1 + len(priorities)) as threads:
        obstacle, runs = threads.submit(draw, session, rounds), []
        for priority in priorities:
            runs.append(threads.submit(draw, session, 0, priority))
            while session.statistics()["glow.queue.current.size"] < len(runs):
                if obstacle.done():
                    return None
    return [run.result() for run in runs]


def test_the_smallest_priority_goes_first_and_ties_keep_their_order():
    session = open_counter()
    series = [draw(session) for _ in range(5)]
    attempts = (tickets_behind_a_long_run([7, 7, 1, 3], 1000 << doublings) for doublings in range(14))
    assert [series.index(ticket) for ticket in next(filter(None, attempts))] == [3, 4, 1, 2]


@pytest.mark.parametrize("priority", [-1, 0.5, "high"])
def test_a_priority_is_a_whole_number(priority):
    with pytest.raises(InvalidArgumentError, match="priority: expected a whole number"):
        draw(open_counter(), priority=priority)
