"""Timing a race between downslope and its peers, and checking that they agree."""

import gc
import io
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

RACES, SECTIONS = {}, {}  # by name: how to build it, and the module that it is in
R_TIMING = """
best <- spent <- system.time(found <- run())[["elapsed"]]
while (best < 8 && spent < 3 + best) {
  repeats <- ceiling(0.05 / max(best, 1e-3))
  took <- system.time(for (k in seq_len(repeats)) run())[["elapsed"]]
  spent <- spent + took
  best <- min(best, took / repeats)
}
cat("\n", format(c(best, answer(found)), digits = 17))
"""


@dataclass
class Race:
    """Each runner returns its answer as numbers, or None where there is nothing to compare."""

    ours: Callable
    peers: dict[str, Callable]
    targets: dict[str, float] = field(default_factory=dict)  # by peer; "*" is the fastest. By default, 1.
    tolerance: float = 1e-6
    shape: tuple[int, int] | None = None  # rows and columns, for the machine's limit
    remark: Callable | None = None  # from the answers by name to a line of text, in place of comparing them
    with_memory: bool = False
    may_differ: bool = False  # where every peer is known to lose digits


def race(name, *arguments, **options):
    """Register a function that builds a Race from these arguments."""

    def register(build):
        RACES[name], SECTIONS[name] = lambda: build(*arguments, **options), build.__module__.split(".")[-1]
        return build

    return register


class Timed(NamedTuple):
    """In place of a runner: its answer and time, from another process or shared by several races."""

    answer: object
    seconds: float
    megabytes: float | None = None  # that it added to its process, if measured


def timed(run):
    if isinstance(run, Timed):
        return run
    start = time.perf_counter()
    return Timed(run(), time.perf_counter() - start)


def best_times(runners, rounds=2):
    """The best of several rounds, taken in turn. A runner that takes seconds is run fewer times.

    Within a round it runs back to back, since the first call after a pause has to get its memory anew.
    """
    answers, times = {}, {}
    for name, run in runners.items():
        answers[name], times[name], _ = timed(run)
    for number in range(rounds):
        for name, run in runners.items():
            if isinstance(run, Timed) or (times[name] > (8 if number == 0 else 3) and (name != "ours" or number)):
                continue
            gc.collect()
            time.sleep(0.15)  # the last runner's threads spin for a while
            for _ in range(1 if times[name] > 3 else max(2, min(300, int(0.3 / times[name])))):
                times[name] = min(times[name], timed(run).seconds)
    return answers, times


def within(seconds, runners):
    """Those that finish in time, tried in a forked process. A peer a hundred times slower need not be waited for."""
    quick = {}
    for name, run in runners.items():
        (trial := multiprocessing.get_context("fork").Process(target=run)).start()
        trial.join(seconds)
        quick |= {} if trial.is_alive() else {name: run}
        trial.kill()
    return quick


@cache
def find_interpreter(environment):
    """The Python of an environment that the Makefile builds, or None if it could not be built."""
    directory = Path(__file__).parents[1] / f".venv-{environment}"
    if (directory / "ready").exists():
        return directory / "bin" / "python"
    print(f"Skipping {environment}: run `make {directory.name}/ready` to install it.", file=sys.stderr)
    return None


def time_in_environment(environment, prepare, *arguments, with_memory=False):
    """{environment: its Timed}, or nothing where that environment is not installed.

    `prepare` is a function of `benchmarks.outside`, which runs there on copies of `arguments`. Pass NumPy or SciPy
    arrays and plain values: the pickles of data frames are specific to a library's version.
    """
    if not (interpreter := find_interpreter(environment)):
        return {}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        output_path = Path(directory, "result")
        command = [interpreter, "-W", "ignore", "-m", "benchmarks.harness", output_path]
        options = {"cwd": Path(__file__).parents[1], "stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with suppress(BrokenPipeError), subprocess.Popen(command, **options) as process:
            write_request((prepare, arguments, with_memory), process.stdin)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{environment} failed:\n{log.read().decode(errors='replace')}")
        return {environment: Timed(*pickle.loads(output_path.read_bytes()))}


def write_request(request, pipe):
    """Arrays follow the pickle in the .npy format, which every NumPy version reads and which needs no copy."""
    arrays, pickled = [], io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, np.ndarray):
                arrays.append(value)
                return len(arrays) - 1
            return None

    Pickler(pickled, 5).dump(request)
    pickle.dump((pickled.getvalue(), len(arrays)), pipe, 5)
    for array in arrays:
        np.lib.format.write_array(SimpleNamespace(write=pipe.write), array)  # NumPy would seek in a real file


def read_request(pipe):
    pickled, array_count = pickle.load(pipe)
    arrays = [np.lib.format.read_array(SimpleNamespace(read=pipe.read)) for _ in range(array_count)]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index):
            return arrays[index]

    return Unpickler(io.BytesIO(pickled)).load()


def run_requested_timing(output_path):
    """The other side of `time_in_environment`."""
    prepare, arguments, with_memory = read_request(sys.stdin.buffer)
    run, convert_result = prepare(*arguments)
    answers, times = best_times({"peer": run})
    result = convert_result(answers["peer"]), times["peer"], added_memory(run) if with_memory else None
    Path(output_path).write_bytes(pickle.dumps(result))


def in_r(package, script, **arrays):
    """{package: its time and answer}, or nothing where R or that package is not installed.

    The script finds each array as a vector of that name, and defines `run()` and `answer(result)`.
    """
    if (
        not shutil.which("Rscript")
        or subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode
    ):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            np.asarray(values, np.float64).tofile(Path(folder, name))
        reading = "".join(f'{name} <- readBin("{name}", "double", {np.size(a)})\n' for name, a in arrays.items())
        Path(folder, "race.R").write_text(reading + script + R_TIMING)
        printed = subprocess.check_output(["Rscript", "race.R"], cwd=folder, stderr=subprocess.DEVNULL)
    seconds, *answer = map(float, printed.splitlines()[-1].split())
    return {package: Timed(answer, seconds)}


def added_memory(run):
    """The most megabytes that it adds to the process. Linux only."""
    if isinstance(run, Timed):
        return run.megabytes

    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
    before = peak()
    run()
    return peak() - before


def difference(ours, theirs):
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(ours) if ours.shape == theirs.shape else np.inf


@cache
def machine_rates():
    """Bytes read a second, and float64 operations a second, by BLAS on every core."""
    tall, square = np.ones((2_000_000, 64)), np.ones((3000, 3000))
    times = best_times({"read": lambda: tall @ tall[0], "multiply": lambda: square @ square.copy()}, 3)[1]
    return tall.nbytes / times["read"], 2 * 3000**3 / times["multiply"]


def machine_limit(rows, columns):
    """Seconds to read [X, y] once, or to form its cross products, whichever is longer."""
    bandwidth, arithmetic = machine_rates()
    return max(8 * rows * (columns + 1) / bandwidth, rows * (columns + 1) ** 2 / arithmetic)


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def run_race(name):
    """The cells of its row in the table, and whether the answers agreed. None if no peer is installed."""
    race = RACES[name]()
    if not race.peers:
        return None
    answers, times = best_times({"ours": race.ours} | race.peers)
    ours, notes, wrong = times.pop("ours"), [], {}
    if race.remark:
        notes.append(race.remark(answers))
    elif answers["ours"] is not None:
        gaps = {peer: difference(answers["ours"], answers[peer]) for peer in race.peers}
        wrong = {peer: gap for peer, gap in gaps.items() if not gap <= race.tolerance}
        notes += [f"{peer} differs by {gap:.0e}" for peer, gap in wrong.items()]
    if race.shape:
        notes.append(f"limit {duration(machine_limit(*race.shape))}")
    if race.with_memory and sys.platform == "linux":
        sizes = {who: f"{added_memory(run):,.0f} MB" for who, run in ({"ours": race.ours} | race.peers).items()}
        notes.append(f"adds {sizes.pop('ours')}; {', '.join(f'{who} {added}' for who, added in sizes.items())}")
    if os.environ.get("EVERY_PEER"):
        notes += [f"{peer} {duration(seconds)}" for peer, seconds in times.items()]
    fastest = min(times, key=times.get)
    goals = {fastest: 1.0} | {fastest if peer == "*" else peer: goal for peer, goal in race.targets.items()}
    for peer, goal in goals.items():
        if peer != fastest:
            notes.append(f"{times[peer] / ours:.1f}x {peer}")
        if times[peer] / ours < goal:
            notes.append(f"**below {goal:g}x**")
    cells = [
        name,
        duration(ours),
        f"{duration(times[fastest])}, {fastest}",
        f"{times[fastest] / ours:.2f}x",
        "; ".join(notes),
    ]
    return cells, len(wrong) < len(race.peers) or race.may_differ


def problem(n, p, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    X += 1
    return X, X @ rng.normal(size=p) + 2 + noise * rng.normal(size=n)


def size(n):
    return f"{n // 10**6}M" if n >= 10**6 else f"{n // 1000}k" if n >= 1000 else str(n)


if __name__ == "__main__":
    run_requested_timing(sys.argv[1])
