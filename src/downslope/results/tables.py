"""A fit's plain tables: by term, and by fitted row."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from downslope.design.dataset import Encoding, Group, TermColumns
from downslope.errors import DataError, require_number
from downslope.estimators.estimate import Unavailable, required
from downslope.inference.combinations import Measured, with_tests
from downslope.inference.whitened import Whitener, deletion_effects
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block, Rows
from downslope.results.fitted import Fitted

if TYPE_CHECKING:
    import polars as pl

SAME_ERROR = 1e-2  # relative: rows whose squared error is further from the fit's are not its own


def as_frame(encoding: Encoding, labels: Mapping[str, Any], values: dict[str, Array]) -> pl.DataFrame:
    """`values` have a column for each target, which become runs of rows. NaN becomes null."""
    import polars as pl

    columns = [
        pl.Series(name, column, pl.String if isinstance(column, list) else None) for name, column in labels.items()
    ]
    if not encoding.flat:
        targets = encoding.targets
        length = len(next(iter(values.values())))
        target = pl.Series("target", targets).gather(np.repeat(np.arange(len(targets)), length))
        columns = [target, *(pl.concat([column] * len(targets)) for column in columns)]
    columns += [pl.Series(name, own.ravel("F"), nan_to_null=True) for name, own in values.items()]
    return columns[0].to_frame().hstack(columns[1:], in_place=True)  # twice as quick as the constructor


def tested(fitted: Fitted, measured: Measured, level: float) -> dict[str, Array]:
    """With t, p and an interval, by the fit's own degrees of freedom."""
    require_number("level", level, below=1)
    df = None if isinstance(fitted.covariance, Unavailable) else fitted.covariance.df
    return with_tests(measured, df, level, fitted.estimate.description.perfect)


def coefficient_columns(fitted: Fitted, level: float) -> dict[str, Array]:
    """Each is (terms, targets)."""
    line = fitted.estimate.line
    estimate = np.vstack([line.intercept, line.coef]) if fitted.estimate.intercept else line.coef
    return tested(fitted, Measured(np.where(fitted.is_null[:, None], np.nan, estimate), fitted.std_errors()), level)


def coefficients(fitted: Fitted, level: float) -> pl.DataFrame:
    return as_frame(fitted.encoding, {"term": fitted.terms}, coefficient_columns(fitted, level))


def term_tests(fitted: Fitted) -> pl.DataFrame:
    return _tests(fitted, fitted.encoding.groups()).drop("sum_sq")


def anova_table(fitted: Fitted) -> pl.DataFrame:
    required(fitted.covariance, "F tests")
    return _tests(fitted, fitted.encoding.term_columns())


def _tests(fitted: Fitted, terms: Sequence[Group | TermColumns]) -> pl.DataFrame:
    tests = [fitted.f_test(term.columns, term.relatives) for term in terms]
    df = np.array([test.df for test in tests], dtype=np.int64)
    values = {
        name: np.reshape([getattr(test, name) for test in tests], (-1, len(fitted.encoding.targets)))
        for name in ("sum_sq", "f_statistic", "p_value")
    }
    return as_frame(fitted.encoding, {"term": [term.term for term in terms], "df": df}, values)


def influence(fitted: Fitted, rows: Rows) -> pl.DataFrame:
    required(fitted.covariance, "measures of influence")
    system, estimate = required(fitted.estimate.system, "measures of influence"), fitted.estimate
    rows.parts.require_fixed_order("a result for each row")
    perfect, n = estimate.description.perfect, estimate.mass.n
    runs = []
    for run in rows.target_runs():
        line = estimate.line.of_targets(run)
        task = partial(_influence, line=line, whiten=Whitener(system.of_targets(run), line))
        runs.append([np.concatenate(column) for column in zip(*rows.of_targets(run).reduce(task, operator.add))])
    row, leverage = runs[0][:2]
    actual, predicted, errors = (np.hstack([run[k] for run in runs]) for k in (2, 3, 4))
    if not np.isfinite(errors).all():
        rows.require_finite()
    same_errors = perfect | np.isclose(np.einsum("ij,ij->j", errors, errors), 1, rtol=SAME_ERROR)
    if len(row) != n or not same_errors.all():
        raise DataError(f"influence needs the very rows that were fitted ({n:,}); these {len(row):,} are others.")
    studentized, cooks = deletion_effects(
        leverage[:, None], np.where(perfect, np.nan, errors), estimate.df_resid, estimate.rank
    )
    values = {"actual": actual.astype(np.float64), "predicted": predicted, "residual": actual - predicted}
    values |= {
        "leverage": np.broadcast_to(leverage[:, None], actual.shape),
        "studentized": studentized,
        "cooks_distance": cooks,
    }
    return as_frame(fitted.encoding, {"row": row}, values)


@np.errstate(invalid="ignore")
def _influence(block: Block, line: Line, whiten: Whitener) -> list[tuple[Array, ...]]:
    leverage, errors = zip(*((tile.leverage(), tile.errors.T.copy()) for tile in whiten(block)))
    predicted = line.predict(block)
    return [(block.numbers, np.minimum(np.concatenate(leverage), 1), block.y, predicted, np.concatenate(errors))]
