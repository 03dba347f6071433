import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from downslope.linalg.kernels.readiness import build

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
build()  # or on a new machine, NumPy would stand in for the kernels that the first tests are about


@pytest.fixture
def shell(tmp_path):
    """Run the real command in a process of its own."""

    def run(*arguments, status=0, stdin=None):
        command = [sys.executable, "-m", "downslope", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, input=stdin, check=False)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout if status == 0 else done.stderr

    return run


@pytest.fixture(scope="session")
def survey():
    rng = np.random.default_rng(5)
    n = 240
    table = pd.DataFrame({"x": rng.normal(size=n), "z": rng.uniform(1, 9, n), "w": rng.uniform(0.2, 3, n)})
    table["g"], table["h"] = rng.choice(list("abc"), n), rng.choice(["u", "v"], n)
    table["k"], table["site"] = rng.choice([4, 6, 10], n), rng.integers(0, 25, n)
    table["y"] = 9 + table.x - 0.4 * table.z + (table.g == "b") + rng.normal(size=n) * (0.3 + table.z / 9)
    return table


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
