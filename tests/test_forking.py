"""Polars deadlocks in a process that is forked after its threads have started."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads in /proc")

SOURCE = """
import multiprocessing, sys, numpy as np, polars, downslope as ds
rng = np.random.default_rng(0)
table = {"x": rng.normal(size=3000), "y": rng.normal(size=3000), "g": rng.integers(0, 40, 3000)}
def evaluate_call(call):
    try:
        eval(call)
    except ds.DownslopeError as error:
        return "error" if "'spawn'" in str(error) else repr(error)
    return "result"
eval(sys.argv[1])
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(evaluate_call, sys.argv[2:]).get(timeout=60), evaluate_call(sys.argv[2]))
"""
PANEL_FIT = "ds.fit('y ~ x | g', table)"
CHILD_CALLS = [
    PANEL_FIT,
    "ds.fit_by('y ~ x', table, by='g')",
    "ds.fit(table['x'], table['y'], cluster=table['g'])",
    "ds.fit(table['x'], table['y']).table()",
]


def run_fork(parent_call):
    """The outcome of each call in the child, and then of the first one in the parent."""
    command = [sys.executable, "-W", "ignore", "-c", SOURCE, parent_call, *CHILD_CALLS]
    return subprocess.check_output(command, text=True, timeout=100).split()


@pytest.mark.parametrize("parent_call", [PANEL_FIT, "polars.DataFrame(table).group_by('g').len()"])
def test_formula_fit_after_fork_terminates(parent_call):
    assert run_fork(parent_call) == ["error", "error", "error", "result", "result"]


def test_fork_before_polars_starts_its_threads_raises_no_error():
    assert run_fork("ds.fit('y ~ x', table)") == ["result"] * 5
