"""A scikit-learn estimator."""

from collections.abc import Callable
from dataclasses import fields
from numbers import Real
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from downslope.choosing import Purpose, choose
from downslope.descent.history import History
from downslope.descent.settings import DEFAULT_TOL, Descent
from downslope.design.arrays import ArrayEncoding
from downslope.errors import ConvergenceError, DataError, require_choice, warn
from downslope.estimators.estimate import Unavailable
from downslope.fitting import dataset_for, fit_dataset
from downslope.inference.scores import per_target
from downslope.linalg.dependence import shortest_coef
from downslope.linalg.lasso.costs import Limits
from downslope.linalg.matrices import Array, Matrix
from downslope.linalg.penalty import Scaled
from downslope.results.fit import Fit, fitted_of
from downslope.results.fitted import Fitted
from downslope.results.limits import limits_on
from downslope.results.model import Model
from downslope.spec import Spec
from downslope.tables.libraries import shared_labels
from downslope.text import listed

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import assert_all_finite, check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("downslope.sklearn needs the sklearn extra. Run `pip install scikit-learn`.") from error


class Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Any fit of arrays, with the options of `downslope.fit` and `Descent` as flat parameters.

    `solver` is "exact" or "descent". Ridge's `alpha` is `l2` times the sum of the weights, and Lasso's is `l1 / 2`.
    After fitting, `coef_` and `intercept_` are as in LinearRegression: of least length, where columns are dependent.
    `n_iter_` counts epochs, and is 1 for an exact solve. `result_` is the `Fit`.
    """

    def __init__(
        self,
        l2: float | Literal["auto", "1se"] = 0.0,
        *,
        l1: float | Literal["auto", "1se"] = 0.0,
        exempt: Any = (),
        bounds: Any = None,
        loss: Any = "squared",
        fit_intercept: bool = True,
        solver: str = "exact",
        learning_rate: float | None = None,
        epochs: int | None = None,
        tol: float = DEFAULT_TOL,
        batch_size: int | None = None,
        shuffle: bool = True,
        patience: int | None = None,
        reduction: str = "mean",
        engine: str = "numpy",
        device: str | None = None,
        momentum: float = 0.0,
        optimizer: str = "sgd",
        schedule: str | Callable[[int], float] | None = None,
        start: Model | None = None,
        record: str = "epoch",
        callback: Callable[[int, Model, float], Any] | None = None,
        holdout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.l2, self.fit_intercept, self.solver = l2, fit_intercept, solver
        self.l1, self.exempt, self.bounds, self.loss = l1, exempt, bounds, loss
        self.learning_rate, self.epochs, self.tol = learning_rate, epochs, tol
        self.batch_size, self.shuffle, self.patience = batch_size, shuffle, patience
        self.reduction, self.engine, self.device = reduction, engine, device
        self.momentum, self.optimizer, self.schedule = momentum, optimizer, schedule
        self.start, self.record, self.callback = start, record, callback
        self.holdout, self.random_state = holdout, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Regressor:
        return self._fit(*self._validated(X, y, sample_weight, reset=True), "coefficients")

    def _fit(self, X: Matrix, y: Array, weights: Any, purpose: Purpose) -> Regressor:
        spec = self._spec(weights)
        estimator, data = choose(spec, X, purpose), dataset_for(spec, X, y)
        if hasattr(self, "feature_names_in_") and isinstance(data.encoding, ArrayEncoding):
            data = replace(data, encoding=replace(data.encoding, given_names=list(self.feature_names_in_)))
        try:
            result = fit_dataset(spec, estimator, data)[0]
            ran_out = not (result.converged or self._stopped_early(result.history))
        except ConvergenceError as error:
            if error.fit is None:
                raise
            result, ran_out = error.fit, True
        if ran_out:
            warn(fitted_of(result, "Regressor").estimate.description.notes[-1], ConvergenceWarning)
        return self._keep(result)

    def _has_objective_of(self, fitted: Fitted) -> bool:
        estimate, exempt = fitted.estimate, Spec(exempt=self.exempt).exempt
        limits = Limits.none(len(estimate.line.coef)) if estimate.selection is None else estimate.selection.limits
        return (
            bool(self.fit_intercept) == estimate.intercept
            and _is_same_penalty(self.l1, estimate.l1)
            and _is_same_penalty(self.l2, estimate.l2)
            and all(map(np.array_equal, limits_on(fitted.encoding, self.bounds, exempt), limits))
        )

    def _stopped_early(self, history: History | None) -> bool:
        """As the user asked, by patience or a callback."""
        assert history is not None
        if self.patience and history.epochs - history.kept_epoch >= self.patience:
            return True
        return self.callback is not None and history.epochs != self.epochs

    def _merges(self) -> bool:
        settles = all(setting is None for setting in (self.learning_rate, self.epochs, self.patience, self.callback))
        chooses = isinstance(self.l1, str) or isinstance(self.l2, str)
        return settles and not chooses and self.holdout is None and self.loss == "squared"

    @available_if(_merges)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Regressor:
        """Add rows. The result is exactly that of one fit to all the rows so far."""
        first = not hasattr(self, "result_")
        X, y, sample_weight = self._validated(X, y, sample_weight, reset=first)
        if first:
            return self._fit(X, y, sample_weight, "updates")
        so_far = fitted_of(self.result_, "partial_fit")
        if isinstance(so_far.estimate.mergeable, Unavailable):
            raise DataError(f"partial_fit cannot follow {so_far.estimate.mergeable.reason}.")
        if not self._has_objective_of(so_far):
            raise DataError(
                "l1, l2, exempt, bounds and fit_intercept cannot change between calls of partial_fit. "
                "Call fit to start again."
            )
        if sample_weight is None and so_far.sampling.weighted:
            sample_weight = np.ones(len(y))
        return self._keep(self.result_.with_rows(X, y, weights=sample_weight))

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", ensure_all_finite=False, reset=False)
        predicted = Model(self.coef_, self.intercept_).predict(X)
        if not np.isfinite(predicted.sum()):
            assert_all_finite(X, input_name="X")
        return predicted

    def _spec(self, weights: Any) -> Spec:
        require_choice("solver", self.solver, ("exact", "descent"))
        settings = {field.name: getattr(self, field.name) for field in fields(Descent)}
        descent = Descent(**settings) if self.solver == "descent" else None
        if descent is None and (
            unused := [name for name, value in settings.items() if value != getattr(Descent, name)]
        ):
            warn(f"{listed(unused)}: only used with solver='descent', and ignored by the exact solver.")
        state = self.random_state
        seed = state if isinstance(state, int | np.integer) else check_random_state(state).randint(2**31)
        options = {own.name: getattr(self, own.name) for own in fields(Spec) if hasattr(self, own.name)}
        options |= {"intercept": self.fit_intercept, "weights": weights, "solver": descent, "seed": int(seed)}
        return Spec(**options)

    def _validated(self, X: Any, y: Any, weights: Any, *, reset: bool) -> tuple[Matrix, Array, Any]:
        shared_labels({"X": X, "y": y, "sample_weight": weights})
        # The fit finds NaN and infinity in X without a pass of its own.
        options = {
            "accept_sparse": "csr",
            "ensure_all_finite": False,
            "multi_output": True,
            "y_numeric": True,
        }
        X, y = validate_data(self, X, y, reset=reset, **options)
        is_scalar = isinstance(weights, Real) or getattr(weights, "ndim", None) == 0
        return X, y, np.full(len(y), weights) if is_scalar else weights

    def _keep(self, result: Fit) -> Regressor:
        fitted = fitted_of(result, "Regressor")
        line, system, flat = fitted.estimate.line, fitted.estimate.any_system, fitted.encoding.flat
        coef, intercept = line.coef, line.intercept
        if fitted.estimate.aliased.any() and not isinstance(system, Unavailable):
            coef = shortest_coef(system, line.coef)
            intercept = intercept + system.factor.centre[: len(coef)] @ (line.coef - coef)
        self.coef_, self.intercept_ = (coef[:, 0] if flat else coef.T).copy(), per_target(intercept.copy(), flat=flat)
        self.result_, self.n_iter_ = result, 1 if result.history is None else result.history.epochs
        return self


def _is_same_penalty(given: Any, fitted: float) -> bool:
    return float(given) == fitted and (not fitted or isinstance(given, Scaled) == isinstance(fitted, Scaled))
