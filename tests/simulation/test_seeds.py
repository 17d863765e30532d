import os
import subprocess
import sys

import pytest

from tests.simulation.run import simulate

# Each of these found a fault once.
REGRESSIONS = [
    2,  # One event gets "busy" beside halves that get 413, which must not pass for an overload for ever.
    345,  # A run stores given-up writes again, both copies land, and it is killed before its lease says so.
    6951,  # Two nodes start in an outage, pass events through, and are killed before they can write a lease.
    8096,  # A run moves blocked events and is killed. Its adopter moves both copies again, and delivers both.
    9966,  # A write that was given up and made again lands after its node has stopped.
    13596,  # A move of blocked events fails in part, so some are delivered from both places.
]


@pytest.mark.parametrize("first", range(0, 150, 25))
def test_nothing_is_lost(first):
    outcomes = [simulate(seed) for seed in range(first, first + 25)]
    assert sum(outcome.acknowledged for outcome in outcomes) > 1000
    assert any(outcome.loans for outcome in outcomes)


@pytest.mark.parametrize("seed", REGRESSIONS)
def test_a_seed_that_once_found_a_fault(seed):
    assert simulate(seed).trace


def test_a_seed_replays_exactly_even_in_another_process():
    code = "from tests.simulation.run import simulate; print(*(simulate(seed).trace for seed in range(12)))"
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", code], cwd=root, env=environment, stderr=subprocess.DEVNULL
    )
    traces = [simulate(seed).trace for seed in range(12)]
    assert elsewhere.decode().split() == traces
    assert len(set(traces)) == len(traces)
