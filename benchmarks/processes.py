"""Whole processes, from a file to the printed result."""

import atexit
import compileall
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

import downslope
from benchmarks.harness import Race, find_interpreter, problem, race

PRINTED = 1e-3  # the error of a number in a summary
NUMBERS = [f"x{k}" for k in range(10)]
WITHOUT_GROUPS = f"y ~ {' + '.join(NUMBERS)}"
FORMULA = f"{WITHOUT_GROUPS} + g"
STATSMODELS = f"""
import sys, pandas, statsmodels.formula.api as smf
print(smf.ols({FORMULA!r}, pandas.read_csv(sys.argv[1])).fit().summary())
"""
POLARS_DS = """
import sys, polars as pl, polars_ds as pds
table = pl.read_csv(sys.argv[1]).to_dummies("g", drop_first=True)
columns = [pl.col(name).cast(pl.Float64) for name in table.columns if name != "y"]
print(table.select(pds.lin_reg_report(*columns, target="y", add_bias=True).alias("fit")).unnest("fit"))
"""
PREDICT = """
import sys, json, polars as pl
model = json.load(open(sys.argv[1]))
coef = model["coef"][0]
table = pl.scan_csv(sys.argv[2])
parts = [pl.col(f"x{k}") * coef[k] for k in range(10)] + [(pl.col("g") == f"g{k + 1}") * coef[10 + k] for k in range(4)]
table.with_columns(prediction=pl.sum_horizontal(parts) + model["intercept"][0]).sink_csv(sys.argv[3])
"""
ONE_FIT = "import numpy as np; X = np.random.default_rng(0).normal(size=({}, 10)); y = X[:, 0] ** 3; print('x0', {}[0])"
DESCRIBE = """
import sys, polars as pl
print("x0", pl.read_csv(sys.argv[1]).describe(percentiles=None)["x0"][-1])
"""
ROLLING = """
import sys, polars as pl, polars_ds as pds
fits = pds.rolling_lin_reg("x0", "x1", target="y", window_size=250, add_bias=True).struct.field("coeffs")
columns = {name: fits.list.get(k, null_on_oob=True) for k, name in enumerate(["x0", "x1", "Intercept"])}
pl.read_csv(sys.argv[1], columns=["x0", "x1", "y"]).select(**columns).write_csv(sys.argv[2])
"""
PATH = """
import sys, polars as pl
from sklearn.linear_model import lasso_path
table = pl.read_csv(sys.argv[1]).drop("g").select(pl.all() - pl.all().mean())
X = table.drop("y").select(pl.all() / pl.all().std(ddof=0)).to_numpy()
print("x0", lasso_path(X, table["y"].to_numpy(), eps=1e-4)[1][0, -1] / table["x0"].std(ddof=0))
"""
FIRST_INCREMENT = """
import pickle, sys, polars as pl
from sklearnex.linear_model import IncrementalLinearRegression
table = pl.read_csv(sys.argv[1]).drop("g")
model = IncrementalLinearRegression().partial_fit(table.drop("y").to_numpy(), table["y"].to_numpy())
pickle.dump(model, open(sys.argv[2], "wb"))
"""
UPDATE = """
import pickle, sys, polars as pl
model, table = pickle.load(open(sys.argv[1], "rb")), pl.read_csv(sys.argv[2]).drop("g")
print("x0", model.partial_fit(table.drop("y").to_numpy(), table["y"].to_numpy()).coef_[0])
pickle.dump(model, open(sys.argv[3], "wb"))
"""


@cache
def folder():
    """Bytecode is compiled first, for the peers too: without it, imports are three times slower."""
    for path in (sysconfig.get_path("purelib"), Path(downslope.__file__).parent):
        compileall.compile_dir(path, quiet=2)
    atexit.register(shutil.rmtree, made := tempfile.mkdtemp())
    return Path(made)


@cache
def csv_of(n):
    with (path := folder() / f"{n}.csv").open("wb") as file:
        for start in range(0, n, 10**6):
            X, _ = problem(count := min(10**6, n - start), 10, seed=start)
            rng = np.random.default_rng(start + 1)
            group = np.arange(count) % 5 if n < 100 else rng.integers(0, 5, count)
            table = pl.DataFrame(X, NUMBERS).with_columns(y=X.sum(axis=1) + group + rng.normal(size=count))
            table = table.with_columns(g=pl.Series([f"g{k}" for k in range(5)]).gather(group))
            table.write_csv(file, include_header=not start, float_precision=5)
    return path


def first_slope(printed):
    return float(re.search(r"\bx0[^\w\n-]+(-?\d+\.\d+(e[-+]\d+)?)", printed)[1])


def last_cell(path, column):
    with path.open("rb") as file:
        names = file.readline().decode().strip().split(",")
        file.seek(-1000, os.SEEK_END)
        return float(file.read().split()[-1].split(b",")[names.index(column)])


def process(*arguments, answer=first_slope, **environment):
    """`answer` takes what it printed."""
    command = list(map(str, arguments))
    return lambda: answer(subprocess.check_output(command, text=True, env=os.environ | environment))


python = partial(process, sys.executable)


@race("command, 3M-row CSV to summary", 3 * 10**6, "Polars and polars-ds", POLARS_DS, 1.5)
@race("command, 1M-row CSV to summary and checks", 10**6, "pandas and statsmodels", STATSMODELS, 1)
def summary(n, peer, script, goal):
    return Race(
        python("-m", "downslope", "fit", csv_of(n), FORMULA),
        {peer: python("-c", script, csv_of(n))},
        {"*": goal},
        PRINTED,
    )


@race("command, 250-row CSV to summary and checks")
def small_summary():
    path, peers = csv_of(250), {"pandas and statsmodels": python("-c", STATSMODELS, csv_of(250))}
    if shutil.which("Rscript"):
        peers = {"Rscript": process("Rscript", "-e", f"summary(lm({FORMULA}, read.csv({str(path)!r})))")}
    return Race(python("-m", "downslope", "fit", path, FORMULA), peers, {"*": 0.5}, PRINTED)


@race("command, predict 1M-row CSV")
def predictions():
    table, model, output = csv_of(10**6), folder() / "model.json", folder() / "out.csv"
    downslope.fit(FORMULA, table).save(model)
    writing = partial(python, answer=lambda _: last_cell(output, "prediction"))
    peers = {"Polars, coefficients typed in": writing("-c", PREDICT, model, table, output)}
    return Race(writing("-m", "downslope", "predict", model, table, "--output", output), peers)


@race("command, columns of a 1M-row CSV")
def columns():
    """Both give the first column's greatest value."""
    greatest = partial(python, answer=lambda printed: float(re.search(r"x0.* to (\S+)", printed)[1]))
    ours = greatest("-m", "downslope", "columns", csv_of(10**6))
    return Race(ours, {"Polars's describe": python("-c", DESCRIBE, csv_of(10**6))}, tolerance=PRINTED)


@race("command, update with a 1M-row CSV")
def update():
    old, new, model, output = csv_of(250), csv_of(10**6), folder() / "old.json", folder() / "new.json"
    downslope.fit(WITHOUT_GROUPS, old).save(model)
    saving, peers = partial(python, answer=lambda _: json.loads(output.read_text())["coef"][0][0]), {}
    if interpreter := find_interpreter("intelex"):
        subprocess.run([interpreter, "-c", FIRST_INCREMENT, old, state := folder() / "old.pickle"], check=True)
        peers["Polars and intelex"] = process(interpreter, "-c", UPDATE, state, new, folder() / "new.pickle")
    return Race(saving("-m", "downslope", "update", model, new, "--output", output), peers)


@race("command, rolling on a 1M-row CSV")
def rolling():
    table, output = csv_of(10**6), folder() / "out.csv"
    writing = partial(python, answer=lambda _: last_cell(output, "x0"))
    ours = writing("-m", "downslope", "rolling", table, "y ~ x0 + x1", "--output", output)
    return Race(ours, {"Polars and polars-ds": writing("-c", ROLLING, table, output)})


@race("command, path on a 1M-row CSV")
def path():
    last = partial(python, answer=lambda printed: json.loads(printed)["coef"][-1][0])
    ours = last("-m", "downslope", "path", csv_of(10**6), WITHOUT_GROUPS)
    return Race(ours, {"Polars and scikit-learn": python("-c", PATH, csv_of(10**6))}, tolerance=PRINTED)


@race("process, first fit ever, 1M x 10", 10**6, True)
@race("process, one fit, 1M x 10", 10**6, False)
@race("process, one fit, 30k x 10", 30_000, False)
@race("process, one fit, 100 x 10", 100, False)
def first_call(n, cold):
    ours = ("-c", "import downslope; " + ONE_FIT.format(n, "downslope.fit(X, y).coef"))
    theirs = "from sklearn.linear_model import LinearRegression; " + ONE_FIT.format(
        n, "LinearRegression().fit(X, y).coef_"
    )

    def compiling():
        return python(*ours, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder()))()

    folder()
    return Race(compiling if cold else python(*ours), {"scikit-learn": python("-c", theirs)}, {"*": 1.5})
