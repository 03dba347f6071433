"""Formulas on frames, and the statistics."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyfixest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_score
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats.diagnostic import het_breuschpagan

import downslope as ds
from benchmarks.harness import Race, in_r, problem, race, time_in_environment
from benchmarks.outside import WAGES, prepare_marginaleffects
from benchmarks.processes import folder


def frame_of(n, p=10, levels=8):
    X, y = problem(n, p)
    group = np.random.default_rng(1).integers(0, levels, n)
    frame = pd.DataFrame(X, columns=[f"x{k}" for k in range(p)])
    numbers = list(frame)
    frame["y"] = y + group / levels
    frame["g"] = pd.Categorical.from_codes(group, [f"level {k:03}" for k in range(levels)])
    return frame, numbers, "y ~ " + " + ".join(numbers)


def wages(n):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"exper": rng.uniform(0, 40, n), "educ": rng.normal(13, 2, n)})
    frame["region"], frame["sex"] = rng.choice(["north", "east", "south", "west"], n), rng.choice(["f", "m"], n)
    frame["y"] = 0.1 * frame.educ + np.sin(frame.exper / 15) + 0.2 * (frame.sex == "m") + rng.normal(size=n)
    return frame.astype({"region": "category", "sex": "category"})


def in_fixest(frame, call, terms="TRUE"):
    """The standard errors of these terms."""
    columns = dict(frame.assign(g=frame.g.cat.codes).items())
    script = f"""
library(fixest)
setFixest_nthreads(0)
data <- transform(data.frame({", ".join(columns)}), g = factor(g))
run <- function() se({call})
answer <- function(found) found[{terms}]"""
    return in_r("fixest", script, **columns)


@race("formula 3M rows, 10 numbers and a category", 3 * 10**6, {"statsmodels": 10, "pyfixest": 5})
@race("formula 200 rows, 10 numbers and a category", 200, {})
def formula(n, targets):
    frame, numbers, text = frame_of(n)
    peers = {
        "statsmodels": lambda: smf.ols(f"{text} + g", frame).fit().bse[numbers],
        "pyfixest": lambda: pyfixest.feols(f"{text} + g", frame).se()[numbers],
    }
    peers |= in_fixest(frame, f"feols({text} + g, data)", "2:11")
    return Race(lambda: ds.fit(f"{text} + g", frame).std_errors[1:11], peers, targets)


@race("formula 250 rows and its table, pandas", "pandas")
@race("formula 250 rows and its table, Polars", "polars")
def small_table(library):
    frame = frame_of(250, 3, levels=4)[0]
    data = frame if library == "pandas" else pl.from_pandas(frame)
    script = """
data <- data.frame(y, x0, x1, x2, g = factor(g))
run <- function() summary(lm(y ~ x0 + x1 + x2 + g, data))$coefficients
answer <- function(found) found[, 2]"""
    text = "y ~ x0 + x1 + x2 + g"
    peers = {"statsmodels": lambda: smf.ols(text, frame).fit().bse[["Intercept", "x0", "x1", "x2"]]}
    peers = in_r("stats", script, **frame.assign(g=frame.g.cat.codes)) or peers
    count = 7 if "stats" in peers else 4
    return Race(lambda: ds.fit(text, data).table()["std_error"].to_numpy()[:count], peers, {"*": 1.2})


@race("formula 1M rows, 500 levels")
def many_levels():
    """The peers absorb the category, and so do not estimate its 499 coefficients."""
    frame, numbers, text = frame_of(10**6, levels=500)
    peers = {"pyfixest": lambda: pyfixest.feols(f"{text} | g", frame).se()[numbers]}
    peers |= in_fixest(frame, f"feols({text} | g, data, 'iid')")
    return Race(lambda: ds.fit(f"{text} + g", frame).std_errors[1:11], peers)


@race("predict 1M rows by formula", 10**6)
@race("predict 1 row by formula", 1)
def formula_predictions(n):
    frame, _, text = frame_of(max(n, 1000))
    fit, peer, new = ds.fit(f"{text} + g", frame), smf.ols(f"{text} + g", frame).fit(), frame[:n]
    return Race(lambda: fit.predict(new), {"statsmodels": lambda: peer.predict(new)})


@race("errors 1M x 20, Newey-West", "hac")
@race("errors 1M x 20, clustered", "cluster")
@race("errors 1M x 20, HC3", "hc3")
def robust(kind):
    frame, numbers, text = frame_of(10**6, 20)
    frame["site"] = np.random.default_rng(3).integers(0, 5000, len(frame))
    X, y = frame[numbers].to_numpy(), frame.y.to_numpy()
    design = sm.add_constant(X)
    ours, theirs, vcov = {
        "hc3": ({"se": "hc3"}, None, "HC3"),
        "hac": ({"se": "hac", "lags": 10}, {"maxlags": 10}, None),
        "cluster": ({"cluster": frame.site}, {"groups": frame.site.to_numpy()}, {"CRV1": "site"}),
    }[kind]
    peers = {"statsmodels": lambda: sm.OLS(y, design).fit(cov_type=kind, cov_kwds=theirs).bse}
    peers |= {"pyfixest": lambda: pyfixest.feols(text, frame, vcov=vcov).se()} if vcov else {}
    peers |= in_fixest(frame, f"feols({text}, data, ~site)") if kind == "cluster" else {}
    return Race(lambda: ds.fit(X, y, **ours).std_errors, peers, {"statsmodels": 5, "pyfixest": 2} if vcov else {}, 1e-4)


@race("errors 100k rows, 1,000 levels, 50k clusters")
def levels_and_clusters():
    """All absorb the category."""
    frame, numbers, text = frame_of(100_000, 3, levels=1000)
    frame["site"] = np.random.default_rng(3).integers(0, 50_000, len(frame))
    peers = {"pyfixest": lambda: pyfixest.feols(f"{text} | g", frame, vcov={"CRV1": "site"}).se()[numbers]}
    peers |= in_fixest(frame, f"feols({text} | g, data, ~site)")
    return Race(lambda: ds.fit(f"{text} | g", frame, cluster="site").std_errors, peers, tolerance=1e-4)


@race("errors 2M-row CSV, 500k clusters")
def clusters_in_a_file():
    frame, _, text = frame_of(2 * 10**6, 3)
    frame["site"] = np.random.default_rng(3).integers(0, 500_000, len(frame))
    pl.from_pandas(frame).write_csv(path := folder() / "clusters.csv", float_precision=5)
    peers = {"pyfixest": lambda: pyfixest.feols(text, pl.read_csv(path).to_pandas(), vcov={"CRV1": "site"}).se()}
    return Race(lambda: ds.fit(text, path, cluster="site").std_errors, peers, tolerance=1e-4)


@race("l2='auto' 1M x 20")
def penalty():
    X, y = problem(1_200_000, 20, noise=50)
    train, test = (X[: 10**6], y[: 10**6]), (X[10**6 :], y[10**6 :])

    def errors(models):
        return "hold-out error {:.2f}; theirs {:.2f}".format(
            *(np.mean((m.predict(test[0]) - test[1]) ** 2) for m in models.values())
        )

    return Race(lambda: ds.fit(*train, l2="auto"), {"RidgeCV": lambda: RidgeCV().fit(*train)}, {"*": 5}, remark=errors)


@race("cross_validate 1M x 20", 10**6, 20)
@race("cross_validate 200 x 3", 200, 3)
def folds(n, p):
    X, y = problem(n, p)
    peers = {"scikit-learn": lambda: -cross_val_score(Ridge(0), X, y, scoring="neg_mean_squared_error").mean()}
    return Race(lambda: ds.cross_validate(X, y)["mse"].mean(), peers, tolerance=0.05)


@race("check 1M x 20", "check", 10**6)
@race("influence 1M x 20", "influence", 10**6)
@race("interval 1M x 20", "interval", 10**6)
@race("interval 100 x 20", "interval", 100)
@race("summary 100 x 20", "summary", 100)
def after_the_fit(call, n):
    X, y = problem(n, 20)
    fit, design = ds.fit(X, y), sm.add_constant(X)
    peer = sm.OLS(y, design).fit()
    ours, theirs = {
        "interval": (lambda: fit.interval(X)["low"], lambda: peer.get_prediction(design).conf_int(obs=True)[:, 0]),
        "influence": (lambda: fit.influence(X, y)["cooks_distance"], lambda: peer.get_influence().cooks_distance[0]),
        "check": (lambda: fit.check(X, y), lambda: het_breuschpagan(peer.resid, design)),
        "summary": (lambda: str(fit), lambda: str(peer.summary())),
    }[call]
    remarks = {"check": "theirs is one test, Breusch-Pagan", "summary": "theirs has more tests"}
    return Race(ours, {"statsmodels": theirs}, remark=(lambda _: remarks[call]) if call in remarks else None)


@race("save and load a formula fit of 1k rows")
def storage():
    frame, _, text = frame_of(1000)
    fit, peer = ds.fit(f"{text} + g", frame), smf.ols(f"{text} + g", frame).fit()

    def ours():
        fit.save(path := folder() / "fit.json")
        return ds.load(path).predict(frame[:1])

    def theirs():
        (path := folder() / "fit.pickle").write_bytes(pickle.dumps(peer))
        return pickle.loads(path.read_bytes()).predict(frame[:1])

    return Race(ours, {"statsmodels": theirs})


@race("means 1M rows", 10**6, "means")
@race("means 500 rows", 500, "means")
@race("slopes 1M rows", 10**6, "slopes")
@race("slopes 500 rows", 500, "slopes")
def questions(n, kind):
    """Each side gets its fit ready made."""
    frame = wages(n)
    ours = partial(getattr(ds.fit(WAGES, frame), kind), "region" if kind == "means" else "exper", frame)
    return Race(
        lambda: ours()["estimate", "std_error"].to_numpy(),
        time_in_environment("marginaleffects", prepare_marginaleffects, frame.to_dict("list"), kind),
        {"*": 10} if n > 1000 else {},
        1e-4,
    )


@race("spline 1M rows, bs(x, 6)", 10**6, {"*": 10})
@race("spline 500 rows, bs(x, 6)", 500, {})
def spline(n, targets):
    frame, text = wages(n), "y ~ bs(exper, df=6) + educ"
    return Race(
        lambda: ds.fit(text, frame).std_errors, {"statsmodels": lambda: smf.ols(text, frame).fit().bse}, targets
    )


@race("formula 1M rows, lags in 10k groups")
def lags():
    frame = wages(10**6).assign(person=np.arange(10**6) % 10**4)

    def theirs():
        return pyfixest.feols("y ~ before", frame.assign(before=frame.groupby("person").educ.shift())).se()

    return Race(lambda: ds.fit("y ~ lag(educ, by=person)", frame).std_errors, {"pandas and pyfixest": theirs})


@race("formula 900k shuffled rows, lags by time in 10k groups")
def build_lags_by_time():
    frame = wages(10**6).assign(person=np.arange(10**6) % 10**4, period=np.arange(10**6) // 10**4)
    frame = frame.sample(frac=0.9, random_state=0)

    def fit_after_merge():
        previous = frame[["person", "period"]].assign(period=frame.period + 1, before=frame.educ)
        return pyfixest.feols("y ~ before", frame[["person", "period", "y"]].merge(previous)).se()

    formula = "y ~ lag(educ, by=person, time=period)"
    return Race(lambda: ds.fit(formula, frame).std_errors, {"pandas and pyfixest": fit_after_merge})


@race("anova and a test, 1M rows")
def anova():
    text, frame = "y ~ educ * exper + region * sex", wages(10**6)
    fit, peer = ds.fit(text, frame), smf.ols(text, frame).fit()
    return Race(
        lambda: np.sort([*ds.anova(fit)["f_statistic"], fit.test("educ = 2 * exper").f_statistic]),
        {
            "statsmodels": lambda: np.sort(
                [*sm.stats.anova_lm(peer, typ=2).F[:-1], peer.f_test("educ = 2 * exper").fvalue]
            )
        },
    )


@race("pairs of 8 levels, 1M rows", 10**6)
@race("pairs of 8 levels, 500 rows", 500)
def pairs(n):
    frame, _, text = frame_of(n, 3)
    fit, peer = ds.fit(f"{text} + g", frame), smf.ols(f"{text} + g", frame).fit()
    return Race(
        lambda: np.sort(fit.pairs("g", frame, adjust="bonferroni")["std_error"]),
        {"statsmodels": lambda: np.sort(peer.t_test_pairwise("g", "bonferroni").result_frame["std err"])},
    )


@race("table of three models, as LaTeX")
def model_table():
    frame, _, text = frame_of(1000)
    texts = ["y ~ x0", text, f"{text} + g"]
    fits, peers = [ds.fit(own, frame) for own in texts], [smf.ols(own, frame).fit() for own in texts]
    return Race(lambda: ds.table(fits).to_latex() and None, {"statsmodels": lambda: summary_col(peers).as_latex()})
