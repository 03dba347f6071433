"""What a new estimator can rely on."""

import inspect
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from msgspec.structs import replace
from oracles import assert_close, parameters, planted
from scipy.optimize import least_squares

import downslope as ds
from downslope.choosing import choose
from downslope.design.split import Folds
from downslope.estimators.estimate import Curvature, Description, Estimate, Unavailable
from downslope.estimators.estimator import Estimator
from downslope.estimators.least_squares import LeastSquares
from downslope.fitting import dataset_for, fit_dataset, score_folds
from downslope.linalg.exact import solve_exactly
from downslope.sklearn import Regressor
from downslope.spec import Spec

X, y = planted(60, 2)


def test_derived_rows_carry_no_caches(tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 60)
    np.savetxt(tmp_path / "t.csv", np.column_stack([X, y]), delimiter=",", header="a,b,y", comments="")
    data, w = dataset_for(Spec(), "y ~ a + b", tmp_path / "t.csv"), np.linspace(1, 9, 60)
    assert data.rows.known.moments is not None
    weighted = data.rows.map(lambda block: replace(block, w=w[block.numbers]), 1)
    for rows in (weighted, replace(data.rows, to_blocks=weighted.to_blocks)):
        assert_close(
            fit_dataset(Spec(), LeastSquares(), replace(data, rows=rows))[0].coef, ds.fit(X, y, weights=w).coef
        )


class Clipped(Estimator):
    """A stand-in for a new loss: Huber's at a fixed threshold, by least squares on working responses."""

    reach: float = 1.0
    supports, limit = frozenset({"se"}), "the clipped loss takes no penalty"

    def _clipped(self, rows, line):
        def change(block):
            predicted = block.predicted(line.coef, line.intercept)
            return replace(block, y=predicted + np.clip(block.y - predicted, -self.reach, self.reach))

        return rows.map(change, rows.targets)

    def working_rows(self, rows, estimate):
        return self._clipped(rows, estimate.line)

    def estimate(self, problem):
        first = solution = solve_exactly(problem.rows, intercept=problem.intercept)
        for _ in range(80):
            solution = solve_exactly(self._clipped(problem.rows, solution.line), intercept=problem.intercept)
        statistics = {"reach": np.array([self.reach])}
        return Estimate(
            line=solution.line,
            mass=first.system.factor.mass,
            intercept=problem.intercept,
            spread=first.spread,
            rank=3,
            aliased=np.zeros(2, bool),
            l2=0.0,
            dependences=None,
            system=Unavailable("its loss is not the squared one"),
            curvature=Curvature(solution.system, solution.line.residual),
            mergeable=Unavailable("a clipped loss"),
            history=Unavailable("it was not fitted by descent"),
            converged=True,
            describe=lambda _: Description("clipped loss", ("80 steps",), statistics, ("A note.",), np.array([False])),
        )


def test_a_new_estimator_needs_no_branch_anywhere(tmp_path):
    spoilt, spec = y + 50 * (np.arange(60) % 20 == 0), Spec(se="hc0")
    made = fit_dataset(spec, Clipped(), data := dataset_for(spec, X, spoilt))[0]
    made.save(tmp_path / "model.json")
    design = np.column_stack([np.ones(60), X])
    best = least_squares(lambda b: design @ b - spoilt, np.zeros(3), loss="huber", ftol=1e-15, xtol=1e-15, gtol=1e-15)
    scores = np.linalg.solve(design.T @ design, design.T * np.clip(best.fun, -1, 1))
    for fit in (made, ds.load(tmp_path / "model.json")):
        assert_close([parameters(fit), fit.std_errors], [best.x, np.sqrt((scores**2).sum(axis=1))], 1e-6)
        assert_close(fit.f_statistic, fit.coef @ np.linalg.solve(fit.cov[1:, 1:], fit.coef) / 2)
        assert all(words in str(fit) for words in ("y, clipped loss", "80 steps", "reach 1.000", "! A note."))
        assert "R2" not in str(fit)
        assert np.isnan([fit.r2, fit.aic]).all()
        assert fit.interval(X, "confidence").null_count().row(0) == (0, 0, 0)
        for call in (fit.influence, fit.check, partial(ds.plot.surface, fit), lambda *_, fit=fit: ds.anova(fit, fit)):
            with pytest.raises(ds.DataError, match="its loss is not the squared one"):
                call(X, spoilt)
        assert ds.report(fit, X, spoilt, path=tmp_path / "report.html").exists()
    folds = Folds(3, 0).of(np.arange(60), None)
    refit = fit_dataset(Spec(), Clipped(), dataset_for(spec, X[folds > 0], spoilt[folds > 0]))[0]
    assert_close(score_folds(spec, Clipped(), data, 3)["mse"][0], refit.evaluate(X[folds == 0], spoilt[folds == 0]).mse)


def test_an_option_that_no_estimator_declares_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Later(Spec):
        flavour: str = "plain"

    for first in (X, "y ~ x", scipy.sparse.eye_array(3000)):
        for solver in (None, ds.Descent()):
            assert choose(Later(solver=solver), first)
            with pytest.raises(ds.DataError, match="flavour cannot be used here"):
                choose(Later(flavour="other", solver=solver), first)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("weight", "'weights'"),
        ("L2", "'l2'"),
        ("alpha", "'l2'"),
        ("epochs", r"Descent\(epochs="),
        ("zzz", "intercept, weights"),
    ],
)
def test_a_mistyped_option_is_named(name, hint):
    for call in (ds.fit, ds.cross_validate):
        with pytest.raises(ds.DataError, match=f"no option '{name}'.*{hint}") as caught:
            call(X, y, **{name: 1})
        assert isinstance(caught.value, TypeError)


def test_every_door_has_the_one_list_of_options(shell):
    names, settings = [own.name for own in fields(Spec)], [own.name for own in fields(ds.Descent)]
    assert list(inspect.signature(ds.fit).parameters)[2:] == names
    assert all(f"{name}: " in ds.fit.__doc__ for name in names)
    usage = shell("fit", "--help")
    flagged = [own.name for own in fields(Spec) + fields(ds.Descent) if own.metadata["from_text"]]
    assert [name for name in flagged if f"--{name.replace('_', '-')}" not in usage] == []
    assert set(Regressor().get_params()) - set(names) == {*settings, "fit_intercept", "random_state"}
