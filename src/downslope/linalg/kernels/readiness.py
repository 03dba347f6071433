"""A plain fit never waits for the compiler: another process fills Numba's cache, and NumPy works meanwhile."""

import atexit
import os
import subprocess
import sys
import threading
from contextlib import suppress

_COMPILE = "import sys; sys.path[:] = sys.argv[1:]; from downslope.linalg.kernels.readiness import build; build()"


class _Compiler:
    def __init__(self) -> None:
        self._is_done = False
        self.forget()

    def forget(self) -> None:
        """A forked process cannot watch its parent's child."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def is_done(self) -> bool:
        if not self._is_done:
            with self._lock:
                if self._process is not None:
                    self._is_done = self._process.poll() is not None
                else:
                    self._is_done = _is_built() or not self._start()
        return self._is_done

    def _start(self) -> bool:
        if getattr(sys, "frozen", False) or not sys.executable:  # that would start the user's whole program again
            return False
        quiet = subprocess.DEVNULL
        with suppress(OSError):
            command = [sys.executable, "-P", "-c", _COMPILE, *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        return self._process is not None

    def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.wait()


def _is_built() -> bool:
    from downslope.linalg.kernels import compiled, compiling, residuals

    return not any(
        map(compiling.needs_compiling, (compiled.load_runs, residuals.add_residuals, compiled.cross_products))
    )


def build() -> None:
    """Compile the kernels of the pass over the rows now, or load them."""
    import numpy as np

    from downslope.linalg.kernels import compiled, residuals

    cell, none = np.zeros(1), np.empty(0)
    layout, tile = np.array([[cell.ctypes.data, 8, 8]], np.intp), np.zeros((3, compiled.RUN))
    compiled.load_runs(layout, cell, none, 0, 1, tile)
    residuals.residual_products(layout, none, 1, np.zeros(2), np.ones(2), (np.zeros((2, 1)),) * 2)
    compiled.cross_products(layout, cell, none, 1, np.empty((0, 3)), tile, np.zeros((3, 3)))


_compiler = _Compiler()
kernels_are_ready = _compiler.is_done
atexit.register(_compiler.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_compiler.forget)
