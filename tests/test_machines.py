"""What differs from one machine to the next: BLAS, signals, Windows, devices."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracles import FLATS, assert_close, parameters, planted

import downslope as ds
from downslope.linalg.moments import moments_of
from downslope.linalg.rows import Block
from downslope.linalg.threads import thread_map, workers
from downslope.torch import LinearModule, predict


class PerThreadBlas:
    """As MKL behaves: a limit holds only in the thread that set it."""

    def __init__(self, internal_api, threading_layer):
        self.internal_api, self.threading_layer, self._own = internal_api, threading_layer, threading.local()

    def get_num_threads(self):
        return getattr(self._own, "limit", 4)

    def set_num_threads(self, limit):
        self._own.limit = limit

    def clear_controlling_thread(self):
        pass


@pytest.mark.parametrize("kind", [("mkl", "intel"), ("openblas", "openmp")])
def test_a_limit_that_belongs_to_a_thread_is_set_and_restored_there(kind, monkeypatch):
    blas = PerThreadBlas(*kind)
    found = SimpleNamespace(select=lambda user_api: SimpleNamespace(lib_controllers=[blas]))
    monkeypatch.setattr("threadpoolctl.ThreadpoolController", lambda: found)

    def task(seconds):
        time.sleep(seconds)
        return blas.get_num_threads()

    def user(seconds):
        return list(thread_map(task, seconds)), blas.get_num_threads()

    workers.reset()
    try:
        with ThreadPoolExecutor(2) as users:  # tasks overlap, and end in either order
            assert list(users.map(user, [[0.05, 0.0, 0.01], [0.0, 0.01, 0.08]])) == [([1, 1, 1], 4)] * 2
    finally:
        workers.reset()


def test_a_quoted_glob_reaches_us_on_windows(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(FLATS.read_text())
    code = """
import os, types, click.core, downslope.cli
click.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
downslope.cli.main()
"""
    command = [sys.executable, "-c", code, "fit", "*.csv", "price ~ area"]
    assert "80 rows used" in subprocess.check_output(command, cwd=tmp_path, text=True)


WRITER = """
import time, downslope.output
with downslope.output.atomic("out.csv"):
    time.sleep(60)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot catch its termination there")
@pytest.mark.parametrize("arguments", [["-c", WRITER], ["-m", "downslope", "fit", "-", "y ~ x"]], ids=["draft", "pipe"])
def test_termination_leaves_no_file_behind(arguments, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=tmp_path, env=environment, stdin=subprocess.PIPE
    ) as process:
        while not [*tmp_path.glob("*.csv"), *tmp_path.glob("*/table")] and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16])
def test_the_device_path_takes_any_tensor_beside_reversed_arrays(dtype):
    X, Y = planted(200, 3, targets=2)
    w = np.linspace(1, 2, 200)
    found = moments_of(Block(torch.tensor(X > 0).to(dtype), Y[::-1, ::-1], w[::-1], range(200)))
    assert_close(found.cov, np.cov(np.hstack([X > 0, Y[::-1, ::-1]]).T, aweights=w[::-1], bias=True), 1e-9)


class AppleTensor(torch.Tensor):
    """A tensor on a GPU that has no float64."""

    device = torch.device("mps")

    def double(self):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_a_gpu_without_float64():
    X, y = (values.astype(np.float32) for values in planted(50, 2))
    fit = ds.fit(torch.tensor(X).as_subclass(AppleTensor), torch.tensor(y).as_subclass(AppleTensor))
    assert_close(parameters(fit), parameters(ds.fit(X, y)))


@pytest.mark.parametrize("engine", ["autograd", "torch"])
def test_reversed_arrays_reach_pytorch(engine):
    X, y = planted(30, 1)
    settings = {"learning_rate": 0.05, "epochs": 3, "batch_size": 7}
    fit = ds.fit(X[:, ::-1], y[:, None][:, ::-1], solver=ds.Descent(engine=engine, **settings))
    assert_close(fit.coef[0], ds.fit(X, y, solver=ds.Descent(**settings)).coef)
    assert predict(LinearModule(1), X[::-1, ::-1].astype(">f8")).tolist() == [0] * 30
