"""What fixed effects add to a contrast, and whether they leave it identified."""

from functools import partial
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from downslope.design.effect_terms import EffectDesign
from downslope.design.factors import Factor
from downslope.design.matrix import Design
from downslope.design.usable import UsableRows
from downslope.errors import warn
from downslope.inference.combinations import SLACK, Combinations, Measured, measure
from downslope.linalg.dependence import NEGLIGIBLE
from downslope.linalg.matrices import Columns
from downslope.linalg.rows import Block, NoRowsError, Rows
from downslope.linalg.system import ALIAS_TOLERANCE
from downslope.results.fitted import Fitted

CANCELLED = 1e-12  # a dummy's weight in a contrast, up to which it is the rounding error of zero


def measure_contrasts(fitted: Fitted, design: Design, contrasts: Combinations) -> Measured:
    """As `measure`, for contrasts in the columns of `design`, which may end with the dummies of fixed effects."""
    estimate, width = fitted.estimate, len(fitted.encoding.names)
    regressors, dummies = contrasts.columns[:, :width], contrasts.columns[:, width:]
    result = Measured(*np.zeros((2, len(dummies), len(fitted.encoding.targets))))
    if width or estimate.intercept:
        result = measure(Combinations(regressors, contrasts.level), estimate, fitted.covariance)
    if not isinstance(design, EffectDesign):
        return result
    effects, dependences = estimate.line.effects, estimate.dependences
    assert effects is not None and dependences is not None and dependences.by_level is not None
    has_effects = (is_used := np.abs(dummies) > CANCELLED).any(axis=1)
    indices = np.concatenate(design.effect_indices)
    is_fitted = indices >= 0
    values, offsets = (
        np.where(is_fitted[:, None], table[indices], 0.0) for table in (effects.values, dependences.by_level)
    )
    gaps = np.abs(regressors @ dependences.directions - dummies @ offsets)
    # One column numbers the connected components, without any rounding error.
    is_exact = ~dependences.directions.any(axis=0) & (offsets == np.round(offsets)).all(axis=0)
    tolerances = SLACK * (1 + NEGLIGIBLE * np.abs(regressors) @ np.abs(dependences.directions))
    is_estimable = (gaps <= np.where(is_exact, 1e-6, tolerances)).all(axis=1) & ~is_used[:, ~is_fitted].any(axis=1)
    totals = np.where(is_estimable[:, None], regressors @ estimate.line.coef + dummies @ values, np.nan)
    result.estimate[has_effects], result.error[has_effects] = totals[has_effects], np.nan
    if fitted.covariance and (has_effects & is_estimable).any():
        warn(
            "Contrasts that include fixed effects have null standard errors, since the effects have none. To get "
            "them, write the factor as a C(...) term before the |."
        )
    return result


def is_absorbed(fitted: Fitted, design: Design, factor: Factor, rows: Rows) -> bool:
    """Whether the fixed effects explain `factor` in `rows`, so that they hold an unknown part of its main effect."""
    from downslope.linalg.panels.within import Within

    try:
        within = Within(
            replace(rows.in_pieces(partial(_replace_columns, design, factor), 0), targets=1),
            fitted.encoding.roles().levels,
        )
    except NoRowsError:
        return False
    residual_size, rounding = np.sqrt(abs(within.rows.known.moments.cov[0, 0])), ALIAS_TOLERANCE * within.sizes[0]
    return bool(residual_size <= rounding < within.spreads[0] and within.raw.mass.n > within.rank)


def needs_absorption_check(design: Design, factor: Factor) -> bool:
    """False where the model has the factor's main effect, as a term or as a fixed effect: estimability covers those."""
    if not design.absorbed:
        return False
    effect_terms = design.terms[-len(design.effect_indices) :] if isinstance(design, EffectDesign) else ()
    return not any(
        variable == factor.variable or (factor.column is not None and variable.column == factor.column)
        for term in design.terms
        if len(term) == 1 or term in effect_terms
        for variable in term
    )


def _replace_columns(design: Design, factor: Factor, block: Block) -> Block:
    """With no x, and with the factor as y: its number, or a random score for each of its labels."""
    assert block.inputs is not None
    rows = UsableRows.of(block.inputs)
    if factor.variable is not None:
        level_count = len(design.levels[factor.variable.source].values)
        column = np.random.default_rng(0).normal(size=level_count)[design.codes(factor.variable, rows)]
    elif design.kinds[factor.name] == "text":
        labels, codes = rows.labels(factor.name)
        column = np.array([crc32(str(label).encode()) for label in labels], np.float64)[codes]
    else:
        column = np.nan_to_num(rows.numbers(factor.name).astype(np.float64))
    return replace(block, x=Columns([], len(block)), y=column[:, None], w=None)
