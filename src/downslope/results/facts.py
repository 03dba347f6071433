"""What a fit has to say, as the plain data that its summary is made from."""

from collections.abc import Iterable
from itertools import compress

import numpy as np

from downslope.estimators.estimate import Unavailable
from downslope.inference.checks import perfect_fits
from downslope.linalg.dependence import entangled
from downslope.present.summary import Facts
from downslope.results.fitted import Fitted
from downslope.results.tables import coefficient_columns
from downslope.text import counted, listed, printable

FEW_CLUSTERS = 20  # below it, simulations find that CR1 intervals cover too little
NAMED_TERMS = 30


def facts_of(fitted: Fitted) -> Facts:
    estimate, covariance, described = fitted.estimate, fitted.covariance, fitted.estimate.description
    counts = [f"{counted(estimate.mass.n, 'row')} used, {fitted.n_dropped:,} dropped"]
    counts.append(counted(estimate.rank, "parameter"))
    df = None if isinstance(covariance, Unavailable) else covariance.df
    if df is not None:
        counts.append(f"{fitted.sandwich.label if fitted.sandwich else 'classical errors'}, {df:,} df")
    return Facts(
        method=fitted.method,
        source=fitted.provenance.name,
        about=["; ".join(counts), *described.about],
        targets=fitted.encoding.targets,
        terms=fitted.terms,
        intercept=estimate.intercept,
        numbers=np.stack(list(coefficient_columns(fitted, 0.95).values()), axis=-1),
        df=df,
        groups=[(group, fitted.f_test(group.columns, group.relatives)) for group in fitted.encoding.groups()],
        overall=fitted.overall_test(),
        statistics=described.statistics,
        perfect=described.perfect,
        held_out=fitted.held_out,
        notes=notes_on(fitted),
        is_centred=estimate.is_centred,
        has_effects=estimate.line.effects is not None,
        references=frozenset(_references(fitted)),
        hides_zeros=bool(estimate.l1),
    )


def notes_on(fitted: Fitted) -> list[str]:
    estimate, provenance = fitted.estimate, fitted.provenance
    notes = list(provenance.notes)
    if provenance.n_dropped:
        by_column = sorted(provenance.missing.items(), key=lambda item: -item[1])
        notes.append(on_missing(provenance.n_dropped, by_column))
    if (effects := estimate.line.effects) and effects.singles:
        notes.append(f"{counted(effects.singles, 'row')} dropped, as alone in a level of an absorbed factor.")
    notes += _describe_decay(fitted)
    notes += _on_aliasing(fitted)
    notes += _on_limits(fitted)
    notes += estimate.description.notes
    notes += perfect_fits(estimate, fitted.encoding.targets) if fitted.covariance else []
    notes += fitted.encoding.rare_levels()
    notes += _on_robust_errors(fitted)
    if fitted.held_out and (skipped := fitted.held_out.skipped):
        notes.append(f"{counted(skipped, 'held-out row')} skipped, with a level or mix that training never saw.")
    return [printable(note) for note in notes]


def on_missing(dropped: int, by_column: Iterable[tuple[str, int]]) -> str:
    columns = listed([f"{name} ({count:,})" for name, count in by_column])
    return f"{counted(dropped, 'row')} dropped for missing values, in {columns}."


def _describe_decay(fitted: Fitted) -> list[str]:
    if not (fitted.decay and fitted.covariance):
        return []
    notes = ["Older rows weigh less, by decay. Sigma, the standard errors and the degrees of freedom allow for that."]
    if np.isnan(fitted.std_errors()).any(axis=1).sum() > fitted.is_null.sum():
        notes.append("No standard errors for the terms that depend on rows whose weights have decayed to nearly zero.")
    return notes


def _on_limits(fitted: Fitted) -> list[str]:
    estimate, names = fitted.estimate, fitted.encoding.names
    if estimate.selection is None:
        return []
    limits = estimate.selection.limits
    held = (
        limits.reached_by(estimate.line.coef) & ~estimate.aliased & (estimate.line.coef.any(axis=1) | (not estimate.l1))
    )
    flagged = {"Without a penalty": limits.exempt, "At a bound": held}
    return [f"{words}: {listed(list(compress(names, flags)))}." for words, flags in flagged.items() if flags.any()]


def _references(fitted: Fitted) -> set[str]:
    return set(compress(fitted.encoding.names, fitted.references))


def _on_aliasing(fitted: Fitted) -> list[str]:
    estimate = fitted.estimate
    references = _references(fitted)
    if not (names := [name for name in fitted.aliased if name not in references]):
        return []
    others = "the absorbed effects and earlier columns" if estimate.line.effects else "earlier columns"
    note = f"Aliased, as combinations of {others}, so not estimated: {listed(names)}."
    if not estimate.df_resid:
        return [f"{note} There are too few rows for the columns: try l2."]
    if unidentified := list(compress(fitted.terms, fitted.is_unidentified)):
        return [
            note,
            f"Not identified, and so null: {listed(unidentified)}. With that column held at zero they would be off by "
            "a trend. Remove a collinear term; in an event study, add never-treated units or merge the end periods.",
        ]
    if isinstance(estimate.system, Unavailable):
        return [note]
    involved = entangled(estimate.system)
    if len(terms := list(dict.fromkeys(compress(fitted.encoding.terms(), involved)))) < 2:
        return [note]
    shown = listed(terms, NAMED_TERMS)
    return [note, f"These terms depend on each other, so their separate effects are arbitrary: {shown}."]


def _on_robust_errors(fitted: Fitted) -> list[str]:
    if (sandwich := fitted.sandwich) is None:
        return []
    notes, unit = [], "cluster" if sandwich.kind == "cluster" else "row"
    without_errors = np.isnan(fitted.std_errors()).any(axis=1).sum()
    if rows := sandwich.blind_rows:
        notes.append(
            f"Leverage 1 in {'rows' if len(rows) > 1 else 'row'} {listed(rows)}: {sandwich.label} are undefined for "
            "the terms that depend on such a row. Remove it, or merge its level with another."
        )
    elif sandwich.is_indefinite:
        notes.append(
            "The two-way clustered covariance is not positive definite, so a standard error or joint test whose "
            "variance is not positive is null. To get those, cluster one way."
        )
    elif without_errors > fitted.is_null.sum() and not fitted.estimate.description.perfect.any():
        notes.append(f"No errors for the terms that rest on a single {unit}, which shows nothing of their spread.")
    if unit == "cluster" and sandwich.count < FEW_CLUSTERS:
        notes.append(f"With only {sandwich.count} clusters, clustered errors tend to be too small.")
    return notes
