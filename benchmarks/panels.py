"""Absorbed effects and instruments, with clustered errors, from a frame."""

import numpy as np
import pandas as pd
import pyfixest

import downslope as ds
from benchmarks.harness import Race, in_r, race, size
from benchmarks.panel_work import REGRESSORS, workers_and_firms

FIXEST = """
library(fixest)
setFixest_notes(FALSE)
setFixest_nthreads(parallel::detectCores())
data <- data.frame({columns})
for (name in c("worker", "firm", "year")) data[[name]] <- as.integer(data[[name]])
run <- function() feols({formula}, data, cluster = ~worker)
answer <- function(fit) c(coef(fit)[paste0("x", 0:4)], se(fit)[paste0("x", 0:4)])
"""


@race("instruments and three factors, 2M rows", "mixed", "worker + year + firm | price ~ cost + tax", 2)
@race("instruments, 2M rows", "mixed", "price ~ cost + tax", 2)
@race("panel, 2M rows, firms in a ring", "ring", "worker + year + firm", 4)
@race("panel, 2M rows, few movers", "movers", "worker + year + firm", 4)
@race("panel, 2M rows, three factors, shuffled", "shuffled", "worker + year + firm", 2)
@race("panel, 2M rows, three factors", "mixed", "worker + year + firm", 2)
@race("panel, 2M rows, two factors", "mixed", "worker + year", 2)
@race("panel, 2M rows, one factor", "mixed", "worker", 2)
@race(f"panel, {size(5000)} rows, three factors", "mixed", "worker + year + firm", 1, 500)
def panel(kind, parts, goal, workers=200_000):
    frame = pd.DataFrame(workers_and_firms(workers, workers // 23, kind))
    formula = f"y ~ {' + '.join(REGRESSORS)} | {parts}"

    def ours():
        fit = ds.fit(formula, frame, cluster="worker")
        return [fit.coef[name] for name in REGRESSORS] + [fit.std_errors[name] for name in REGRESSORS]

    def by_pyfixest(**options):
        fit = pyfixest.feols(
            formula, frame, {"CRV1": "worker"}, copy_data=False, store_data=False, lean=True, **options
        )
        return np.append(fit.coef()[REGRESSORS], fit.se()[REGRESSORS])

    peers = (
        {"pyfixest, LSMR": lambda: by_pyfixest(demeaner=pyfixest.LsmrDemeaner())} if "+" in parts.split("~")[0] else {}
    )
    peers |= {"pyfixest": by_pyfixest} if kind in ("mixed", "shuffled") else {}  # elsewhere it takes minutes
    peers |= in_r("fixest", FIXEST.format(columns=", ".join(frame), formula=formula), **frame)
    return Race(ours, peers, {"*": goal}, tolerance=1e-5)
