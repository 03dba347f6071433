"""Run every race, or those whose names match the arguments: `python -m benchmarks 'fit 1M' descent`.

With `--write`, the rows also replace those on the performance page.
"""

import logging
import os
import re
import sys
import warnings

from benchmarks import arrays, descent, files, groups, lasso, losses, page, panels, pictures, processes, scale, tables  # noqa: F401  (they register races)
from benchmarks.harness import RACES, SECTIONS, machine_rates, run_race
from downslope.linalg.kernels.readiness import build

warnings.simplefilter("ignore")
logging.disable(logging.INFO)  # one peer turns on the logs of another, which slow it
build()
bandwidth, arithmetic = machine_rates()
print(f"{os.cpu_count()} cores, {bandwidth / 1e9:.0f} GB/s, {arithmetic / 1e9:.0f} GFLOP/s in float64\n")
print(page.table([]), end="")
patterns, disagreed = [argument for argument in sys.argv[1:] if argument != "--write"], []
for name in RACES:
    if re.search("|".join(patterns), name) and (result := run_race(name)):
        cells, agreed = result
        print(page.line(cells), end="", flush=True)
        disagreed += [] if agreed else [name]
        if agreed and "--write" in sys.argv:
            page.PAGE.write_text(page.with_row(page.PAGE.read_text(), cells, SECTIONS))
if disagreed:
    sys.exit(f"No peer agreed with downslope on: {', '.join(disagreed)}")
