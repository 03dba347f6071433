"""Whether one fit's model is a special case of another's, judged without their rows."""

import numpy as np

from downslope.design.dataset import Encoding
from downslope.errors import DataError
from downslope.linalg.matrices import Array, column_norms, or_one
from downslope.linalg.system import System

SAME = 1e-8  # of a column's spread: far above rounding, and far below chance
SAME_MEAN = 1e-13  # of its size, which rounding alone can move


def terms_lacking(smaller: Encoding, smaller_system: System, larger: Encoding, larger_system: System) -> list[str]:
    """The smaller fit's terms that the larger is not known to span."""
    terms = smaller.terms()
    unmatched = [column for column, twin in _twins(smaller_system, larger_system).items() if twin is None]
    mine, theirs = (getattr(encoding, "design", None) for encoding in (smaller, larger))
    if not (mine and theirs):
        lacks_intercept = smaller_system.factor.intercept and not larger_system.factor.intercept
        return [*(terms[k] for k in unmatched), *(["the intercept"] if lacks_intercept else [])]
    from downslope.design.formula import term_label
    from downslope.inference.spanning import inputs_of, terms_not_spanned

    # Columns of one name must hold the same values.
    alike = set(larger.names) if mine.learnt.items() <= theirs.learnt.items() else set()
    lacking = [terms[k] for k in unmatched if smaller.names[k] in alike]
    for term in terms_not_spanned(mine, theirs):  # but these very rows can make two terms one, as C(flag) and flag
        has_twins = term and term_label(term) not in {terms[k] for k in unmatched}
        if not (has_twins and inputs_of(term) <= set(larger.predictors())):
            lacking.append(term_label(term) or "the intercept")
    return lacking


def added_directions(
    smaller: Encoding, smaller_system: System, larger: Encoding, larger_system: System
) -> tuple[Array, Array]:
    """Orthonormal whitened directions for all that the larger fit adds to the smaller, and the effects along them."""
    factor, twins = larger_system.factor, _twins(smaller_system, larger_system)
    # Each column of the smaller as a mix of the larger's, with the intercept last; and then its own intercept.
    mix = np.zeros((len(larger_system.kept) + 1, len(twins) + 1))
    for place, twin in enumerate(twins.values()):
        mix[twin or 0, place] = twin is not None
    mix[-1, -1] = 1.0
    recoded = {place: column for place, (column, twin) in enumerate(twins.items()) if twin is None}
    if smaller_system.factor.intercept and not factor.intercept:
        recoded[len(twins)] = -1
    if recoded:
        from downslope.inference.spanning import as_mixes

        designs = [getattr(encoding, "design", None) for encoding in (smaller, larger)]
        if (
            not (designs[0] and designs[1])
            or (mixes := as_mixes(designs[0], list(recoded.values()), designs[1])) is None
        ):
            raise DataError(
                "Under robust errors, anova needs the smaller model's terms written in the larger. Add them."
            )
        mix[:, list(recoded)] = mixes
    mix = mix if smaller_system.factor.intercept else mix[:, :-1]
    spanned, effects = (factor.root @ larger_system.whitener).T @ (factor.root @ mix[:-1]), larger_system.white_coef
    if factor.intercept and smaller_system.factor.intercept:
        spanned = spanned[:, :-1]
    elif factor.intercept:
        x_centre, y_centre = np.split(factor.centre, [len(mix) - 1])
        spanned, effects = np.vstack([spanned, x_centre @ mix[:-1] + mix[-1]]), np.vstack([effects, y_centre])
    basis = np.linalg.qr(spanned, mode="complete")[0][:, spanned.shape[1] :]
    return basis, basis.T @ effects


def _twins(smaller: System, larger: System) -> dict[int, int | None]:
    """For each kept column of the smaller fit, one of the larger with its mean, size and way of going with y."""
    centred = smaller.factor.intercept and larger.factor.intercept
    mine, theirs = _signatures(smaller, centred=centred), _signatures(larger, centred=centred)
    slack = SAME * mine[:, 1] + SAME_MEAN * np.abs(mine[:, 0])
    alike = {
        k: np.flatnonzero((np.abs(theirs - mine[k]) <= slack[k]).all(axis=1))
        for k in np.flatnonzero(smaller.kept).tolist()
    }
    return {column: int(twins[0]) if len(twins) else None for column, twins in alike.items()}


def _signatures(system: System, *, centred: bool) -> Array:
    """Each column's mean, its root mean square, and its mean product with the first target over that one's size."""
    factor, width = system.factor, len(system.kept)
    centre, y = np.zeros(width + 1) if centred else factor.centre, factor.projection[:, 0]
    y_size = or_one(column_norms(np.append(y, [factor.residual[0], centre[width]])[:, None]))
    with_y = factor.root.T @ (y / y_size) + centre[:width] * (centre[width] / y_size)
    return np.column_stack([factor.mass.mean[:width], np.hypot(system.scale, centre[:width]), with_y])
