"""Time and peak memory of `downslope fit` on long files: `python -m benchmarks.memory [--write]`. Linux only."""

import json
import subprocess
import sys
import time
from itertools import chain

import polars as pl

import downslope as ds
from benchmarks.harness import difference
from benchmarks.page import write_table
from benchmarks.panel_work import REGRESSORS, workers_and_firms
from benchmarks.processes import FORMULA, csv_of, folder

RUN = """
import atexit, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({} << 20,) * 2)
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
from downslope.cli import main
main()
"""


def measure(title, path, formula, cap, **options):
    """`cap` is in MB, on the process's heap and other private memory, touched or only reserved."""
    flags, start = [f"--{name}={value}" for name, value in options.items()], time.perf_counter()
    printed = subprocess.run(
        [sys.executable, "-c", RUN.format(cap), "fit", path, formula, "--json", *flags], capture_output=True
    )
    if printed.returncode:
        sys.exit(printed.stderr.decode())
    seconds, streamed = time.perf_counter() - start, pl.DataFrame(json.loads(printed.stdout)["terms"])[:, 1:3]
    in_memory = ds.fit(formula, pl.read_csv(path), **options).table()[:, 1:3]
    gap = difference(*(table.cast(pl.Float64).fill_null(0).to_numpy() for table in (in_memory, streamed)))
    peak = f"{int(printed.stderr) / 1e3:.0f} MB of {cap:,}"
    return f"| {title} | {path.stat().st_size / 1e6:,.0f} MB | {seconds:.1f} s | {peak} | {gap:.0e} |"


def plain():
    for n in (10**6, 10**7, 3 * 10**7):
        yield measure(f"{n:,} rows", path := csv_of(n), FORMULA, 1500)
        for name, value in (("l1", "auto"), ("loss", "huber"), ("loss", "median")) if n == 10**7 else ():
            yield measure(f'{n:,} rows, `{name}="{value}"`', path, FORMULA, 1500, **{name: value})
        path.unlink()


def panels():
    with (path := folder() / "panel.csv").open("wb") as file:
        for first in range(0, 3 * 10**6, 10**5):
            table = pl.DataFrame(workers_and_firms(10**5, 10**5, "movers", first)).drop("cost", "tax", "price")
            table.write_csv(file, include_header=not first, float_precision=4)
    for factors in ("worker + firm", "worker + firm + year"):
        formula = f"y ~ {' + '.join(REGRESSORS)} | {factors}"
        yield measure(f"30,000,000 rows, `{factors}` absorbed", path, formula, 2000, cluster="worker")


lines = ["| Work | File | Time | Peak memory | Difference from in memory |", "|---|--:|--:|--:|--:|"]
print(*lines, sep="\n")
for line in chain(plain(), panels()):
    print(line, flush=True)
    lines.append(line)
if "--write" in sys.argv:
    write_table("memory", lines)
