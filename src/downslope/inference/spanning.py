"""Whether a formula's terms lie within what another formula spans, and as which mixes of its columns."""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from downslope.design.bases import Polynomials
from downslope.design.expressions import days_of
from downslope.design.formula import Term
from downslope.design.matrix import Design
from downslope.design.splines import Spline
from downslope.design.usable import UsableRows
from downslope.design.variables import Variable
from downslope.linalg.matrices import Array, column_norms, or_one
from downslope.tables.columns import as_dates
from downslope.tables.table import key

LEFT_OVER = 1e-8  # of a column of length 1: far above rounding, and far below any real difference
MADE_UP_ROWS = 2000  # far more than the columns that are compared
ROWS_A_COLUMN = 30  # where every level counts: enough for each to occur
MOST_LEVELS = 100  # of a category made from numbers
MADE_UP_LEVELS = 6  # few enough for every pair and triple of them to occur


def terms_not_spanned(smaller: Design, larger: Design) -> list[Term]:
    """Tried on made-up rows: x is within poly(x, 2), and I(a + b) within a + b, but log(x) is not within x."""
    own = {frozenset(term) for term in larger.terms}
    doubtful = [term for term in smaller.terms if frozenset(term) not in own]
    doubtful += [()] if smaller.intercept and not larger.intercept else []
    return [term for term in doubtful if not _is_spanned(term, smaller, larger)]


def inputs_of(term: Term) -> set[str]:
    return {name for variable in term for name in variable.inputs}


def _related(term: Term, larger: Design) -> list[Term]:
    related = [other for other in larger.terms if not term or inputs_of(other) & inputs_of(term)]
    return related + ([()] if larger.intercept else [t for t in larger.terms if all(map(larger.is_category, t))])


def _is_spanned(term: Term, smaller: Design, larger: Design) -> bool:
    related = _related(term, larger)
    if not related or not inputs_of(term) <= {name for other in related for name in inputs_of(other)}:
        return False
    rows = _made_up_rows([(smaller, [term]), (larger, related)], MADE_UP_ROWS, MADE_UP_LEVELS)
    offered = np.hstack([_span(other, larger, rows) for other in related])
    return not len(rows) or _mixes(_span(term, smaller, rows), offered) is not None


def _span(term: Term, design: Design, rows: UsableRows) -> Array:
    span = np.ones((len(rows), 1))
    for variable in term if len(rows) else ():
        if design.is_category(variable):
            codes = design.labels(variable, rows)[1]
            columns = codes[:, None] == np.unique(codes)[:MOST_LEVELS]
        else:
            columns = np.column_stack(list(design.values(variable, rows)))
        span = (span[:, :, None] * columns[:, None]).reshape(len(rows), -1)[:, :MADE_UP_ROWS]
    return span


def _mixes(wanted: Array, offered: Array) -> Array | None:
    wanted_sizes, offered_sizes = or_one(column_norms(wanted)), or_one(column_norms(offered))
    wanted, offered = wanted / wanted_sizes, offered / offered_sizes
    mixes = np.linalg.lstsq(offered, wanted)[0]
    is_exact = np.abs(wanted - offered @ mixes).max(initial=0.0) <= LEFT_OVER
    return mixes * wanted_sizes / offered_sizes[:, None] if is_exact else None


def as_mixes(smaller: Design, columns: Sequence[int], larger: Design) -> Array | None:
    """These columns of the smaller, where -1 is its intercept, as mixes of the larger's columns and its intercept."""
    terms = [term for term, _, own in smaller.spans() if any(column in own for column in columns)]
    related = list(dict.fromkeys(other for term in terms or [()] for other in _related(term, larger)))
    places = [k for term, _, own in larger.spans() if term in related for k in own] + [-1] * larger.intercept
    sides = [(smaller, terms), (larger, related)]
    rows = _made_up_rows(sides, max(MADE_UP_ROWS, ROWS_A_COLUMN * len(places)), None)
    for design, own in sides:
        for variable in {variable for term in own for variable in term if design.is_category(variable)}:
            rows = rows.where(design.codes(variable, rows, refuse_unseen=False) >= 0) if len(rows) else rows
    if len(rows) <= len(places):
        return None
    found = _mixes(_columns(smaller, terms, columns, rows), _columns(larger, related, places, rows))
    if found is None:
        return None
    mixes = np.zeros((len(larger.names) + 1, len(columns)))
    mixes[places] = found
    return mixes


def _columns(design: Design, terms: list[Term], places: Sequence[int], rows: UsableRows) -> Array:
    values = {variable: design.values(variable, rows) for term in terms for variable in term}
    found: dict[int, Any] = {-1: np.ones(len(rows))}
    for own, at, amounts in design.entries(values, terms):
        found |= {
            column: (1.0 if amounts is None else amounts) * (1.0 if at is None else at == k)
            for k, column in enumerate(own)
        }
    return np.column_stack([found[place] for place in places])


def _made_up_rows(sides: list[tuple[Design, list[Term]]], count: int, most_levels: int | None) -> UsableRows:
    """Only those in which all the terms have values."""
    rng = np.random.default_rng(0)
    uses = list(
        dict.fromkeys(
            (number, variable) for number, (_, terms) in enumerate(sides) for term in terms for variable in term
        )
    )
    pairs = [(sides[number][0], variable) for number, variable in uses]
    names = sorted({name for _, variable in pairs for name in variable.inputs})
    frame = pl.DataFrame({key(name): _made_up_column(name, pairs, rng, count, most_levels) for name in names})
    usable = np.ones(count, dtype=bool)
    for design, variable in pairs:
        if not (variable.column and design.is_category(variable)):
            with np.errstate(all="ignore"):
                values = design.compiler().value(variable.tree).of(UsableRows.of(frame, count))
            low, *_, high = variable.edges or (-np.inf, np.inf)
            usable &= np.isfinite(values) & (low <= values) & (values <= high)
    return UsableRows.of(frame, count).where(usable)


def _made_up_column(
    name: str, pairs: list[tuple[Design, Variable]], rng: np.random.Generator, count: int, most_levels: int | None
) -> pl.Series:
    own = [(design, variable) for design, variable in pairs if name in variable.inputs]
    kind, texts = (
        own[0][0].kinds[name],
        [text for _, variable in own for column, text in variable.texts if column == name],
    )
    for design, variable in reversed(own):  # the larger model's levels, if it has any
        if variable.column and design.is_category(variable):
            levels = [*design.levels[variable.source].values[:most_levels], *(texts if kind == "text" else [])]
            return design.column_of_levels(name, levels).gather(rng.integers(len(levels), size=count))
    if kind == "text":
        return pl.Series(rng.choice([*texts, "one", "another"], count))
    constants = [edge for _, variable in own for edge in variable.edges]
    constants += [days_of(text) or 0.0 for text in texts]
    written = [getattr(node, "value", None) for _, variable in pairs for node in ast.walk(variable.tree)]
    constants += [value for value in written if isinstance(value, int | float)]
    values = _made_up_numbers(name, own, np.array([0, *constants], float), rng, count, is_date=kind == "date")
    return as_dates(np.clip(values, -1e5, 1e5)) if kind == "date" else pl.Series(values)


def _made_up_numbers(
    name: str,
    own: list[tuple[Design, Variable]],
    constants: Array,
    rng: np.random.Generator,
    count: int,
    *,
    is_date: bool,
) -> Array:
    """They have both signs, and lie on and about the formulas' constants, to tell `x > 65` from `x >= 65`."""
    constants = constants[np.isfinite(constants)]
    about_constants = rng.choice([*constants, *-constants], count) + rng.integers(-2, 3, count) / 2
    spread_out = rng.uniform(10_000, 20_000, count) if is_date else rng.normal(size=count)
    bases = [design.learnt.get(variable.source) for design, variable in own if variable.column == name]
    # A basis is of no use far from where it was learnt.
    if knots := sorted(knot for basis in bases if isinstance(basis, Spline) for knot in basis.knots):
        spread_out = np.interp(rng.uniform(0, len(knots) - 1, count), range(len(knots)), knots)
    elif polynomials := next((basis for basis in bases if isinstance(basis, Polynomials)), None):
        spread_out = rng.normal(polynomials.centres[0], polynomials.spreads[0], count)
    is_near = (spread_out.min() <= about_constants) & (about_constants <= spread_out.max()) if any(bases) else True
    return np.where((rng.random(count) < 0.5) & is_near, about_constants, spread_out)
