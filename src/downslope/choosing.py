"""The one place that picks the estimator for a Spec, and refuses the options that do not go together."""

from typing import Any, Literal

from downslope.errors import DataError, FormulaError
from downslope.estimators.estimator import Estimator
from downslope.estimators.least_squares import LeastSquares
from downslope.estimators.mixed_precision import MixedPrecision
from downslope.linalg.exact import MAX_SPARSE_FACTOR
from downslope.linalg.losses import Huber, Quantile
from downslope.linalg.matrices import is_sparse
from downslope.linalg.penalty import Scaled
from downslope.options import given
from downslope.spec import Spec
from downslope.text import listed

# Who asks: `fit`; `cross_validate`, for scores alone; `Regressor.fit`, for the shortest coefficients alone; or
# `partial_fit`, for a fit that more rows can be added to.
Purpose = Literal["everything", "scores", "coefficients", "updates"]

FOR_ANY_ESTIMATOR = frozenset({"intercept", "weights", "lags", "holdout", "split", "seed"})  # `fitting` applies them


def choose(spec: Spec, X_or_formula: Any, purpose: Purpose = "everything") -> Estimator:
    """No rows are read, so a refusal comes at once."""
    options = requested(spec, purpose)
    _refuse_contradictions(spec, options, purpose)
    estimator = _estimator(spec, X_or_formula, purpose)
    if refused := [name for name in options if name not in estimator.supports]:
        raise DataError(f"{listed(refused)} cannot be used here: {estimator.limit}. Leave that out.")
    return estimator


def requested(spec: Spec, purpose: Purpose) -> list[str]:
    """The options that the estimator must support: each that is given, by its name in Spec or Descent."""
    names = [name for name in given(spec) if name not in FOR_ANY_ESTIMATOR]
    if not names:
        return names
    names += [f"{name}={rule!r}" for name, rule in (("l1", spec.l1), ("l2", spec.l2)) if isinstance(rule, str)]
    names += [f"se={spec.se!r}"] if spec.se in ("hc2", "hc3", "hac") and purpose == "everything" else []
    names += given(spec.solver) if spec.solver else []
    if purpose != "everything":
        return [name for name in names if name not in ("se", "cluster")]
    if spec.holdout is not None or spec.chooses_penalty:  # clusters then keep splits apart, with or without errors
        return [name for name in names if name != "cluster"]
    return names


def _parts_of(X_or_formula: Any) -> tuple[bool, bool]:
    """Whether it has absorbed factors, and instruments."""
    if not (isinstance(X_or_formula, str) and "|" in X_or_formula):
        return False, False
    from downslope.design.formula import parse

    try:
        formula = parse(X_or_formula)
    except FormulaError:  # it is reported beside the table, whose names may show what was meant
        return False, False
    return bool(formula.absorbed), bool(formula.instruments)


def require_plain(X_or_formula: Any, user: str) -> None:
    if any(_parts_of(X_or_formula)):
        raise DataError(f"Absorbed effects and instruments cannot be used in {user}. Leave out what follows the |.")


def _estimator(spec: Spec, X_or_formula: Any, purpose: Purpose) -> Estimator:
    l1, l2 = (penalty if isinstance(penalty, str | Scaled) else float(penalty) for penalty in (spec.l1, spec.l2))
    absorbs, has_instruments = _parts_of(X_or_formula)
    if has_instruments:
        from downslope.estimators.instrumented import Instrumented, InstrumentedPanel

        return InstrumentedPanel() if absorbs else Instrumented()
    if absorbs:
        from downslope.estimators.absorbed import Absorbed

        return Absorbed(0.0 if isinstance(l2, str) else l2)
    is_wide = is_sparse(X_or_formula) and X_or_formula.shape[1:] > (MAX_SPARSE_FACTOR,)
    if isinstance(spec.loss, Huber) and not is_wide:
        from downslope.estimators.huber import HuberFit

        return HuberFit(
            spec.loss, 0.0 if isinstance(l2, str) else l2, spec.se != "classical" or spec.cluster is not None
        )
    if isinstance(spec.loss, Quantile) and not is_wide:
        from downslope.estimators.quantile import QuantileFit

        return QuantileFit(spec.loss, with_errors=purpose != "scores")
    if spec.loss == "squared" and (l1 or spec.bounds is not None or spec.exempt):
        from downslope.estimators.lasso import Lasso

        return Lasso(l1, l2, spec.seed, for_updates=purpose == "updates")
    if is_wide:
        from downslope.estimators.wide_sparse import WideSparse

        return WideSparse(0.0 if isinstance(l2, str) else l2, spec.solver, shortest=purpose == "coefficients")
    if spec.solver is not None:
        from downslope.estimators.by_descent import ByDescent

        return ByDescent(LeastSquares(l2, spec.seed), spec.solver)
    return LeastSquares(l2, spec.seed) if purpose in ("everything", "updates") else MixedPrecision(l2, spec.seed)


def _refuse_contradictions(spec: Spec, options: list[str], purpose: Purpose) -> None:
    """Those that hold for every estimator."""
    if spec.split == "last" and spec.holdout is None and purpose != "scores":
        raise DataError("split says which rows are held out, so it needs a holdout fraction, or folds.")
    if spec.lags is not None and spec.se != "hac":
        raise DataError('lags is for Newey-West errors, so it needs se="hac".')
    if spec.cluster is not None and spec.se not in ("classical", "hc1"):
        raise DataError(f"cluster gives CR1 errors, and cannot be combined with se={spec.se!r}. Leave one out.")
    if spec.exempt and not (spec.l1 or spec.l2):
        raise DataError("exempt says which terms have no penalty, so it needs l1 or l2.")
    if (spec.l1 or spec.l2) and (spec.se != "classical" or "cluster" in options):
        raise DataError("Robust errors (se, cluster) have no sound meaning with a penalty (l1, l2). Leave one out.")
    if purpose == "scores" and spec.holdout is not None:
        raise DataError("Cross-validation holds out each fold in turn, and cannot be combined with holdout.")
