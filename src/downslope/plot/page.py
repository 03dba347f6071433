"""The report: one HTML file with the summary, the findings and the pictures."""

import base64
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from downslope.errors import DataError
from downslope.estimators.estimate import Unavailable
from downslope.inference.checks import Finding
from downslope.linalg.rows import Rows
from downslope.output import PathLike, atomic
from downslope.plot import canvas, contours, curves, lines, penalties, trust
from downslope.plot.health import health_of
from downslope.plot.landscape import landscape_of
from downslope.plot.sample import sample_of
from downslope.plot.templates import rendered
from downslope.plot.view import view_along, views_by
from downslope.present import layouts, listings, summary
from downslope.results.facts import facts_of
from downslope.results.fit import Fit, fitted_of
from downslope.results.fitted import Fitted
from downslope.results.tables import anova_table
from downslope.tables.source import Source, read
from downslope.text import printable

MOST_EFFECTS = 24  # pictures
_PANEL = (5.4, 4.2)  # inches: still legible at a phone's width


def report(fit: Fit, *data: Any, path: PathLike = "report.html", weights: Any = None, cluster: Any = None) -> Path:
    """Write the report for a fit and the data it was fitted on. The page loads nothing from elsewhere."""
    fitted = fitted_of(fit, "report")
    data = tuple(read(table) if isinstance(table, str | Path) else table for table in data)
    rows = fitted.rows_again(data, weights, cluster)
    findings = fitted.check(rows, are_own=False) if fitted.estimate.system else None
    write_report(fitted, rows, findings, path, data[0].paths if isinstance(data[0], Source) else ())
    return Path(path)


def write_report(
    fitted: Fitted, rows: Rows, findings: list[Finding] | None, path: PathLike, inputs: tuple[str, ...] = ()
) -> None:
    """`findings` is None if the residuals were not checked."""
    with atomic(path, fitted.provenance.paths + inputs) as draft:
        sections: dict[str, list[dict[str, str]]] = {}
        for heading, ax in _pictures(fitted, rows):
            png = canvas.as_png(canvas.figure_of(ax), dpi=150)
            picture = {"png": base64.b64encode(png).decode(), "title": ax.get_title()}
            sections.setdefault(heading, []).append(picture)
        title = printable(fitted.encoding.formula or f"Regression of {', '.join(fitted.encoding.targets[:5])}")
        page = rendered(
            "report.html",
            title=title,
            summary=layouts.as_html(facts_of(fitted)._replace(every_row=True)),
            anova=listings.as_html(anova_table(fitted)) if fitted.covariance and fitted.encoding.names else None,
            findings=findings,
            most_effects=MOST_EFFECTS if len(_effects_wanted(fitted)) > MOST_EFFECTS else None,
            sections=sections,
        )
        draft.write_text(page, encoding="utf-8")


def _pictures(fitted: Fitted, rows: Rows) -> Iterator[tuple[str, Axes]]:
    def panel() -> Axes:
        return canvas.axes_for(None, *_PANEL)

    fit, estimate = Fit(fitted), fitted.estimate
    for target, name in enumerate(fitted.encoding.targets[: summary.MOST_TARGETS]):
        of = "" if fitted.encoding.flat else f": {name}"
        lines.draw(ax := panel(), "line", fit, rows, None, target)
        yield f"The fit{of}", ax
        if fitted.terms:
            yield f"The fit{of}", trust.coefficients(fit, target=target).axes[0]
        effects = _effects(fitted, rows, target) if target == 0 or len(fitted.encoding.targets) <= 3 else ()
        yield from ((f"Each term's effect{of}", ax) for ax in effects)
        if estimate.system and not fitted.sampling.faded:
            health = health_of(fitted, rows, target)
            for draw in trust.PANELS:
                draw(ax := panel(), health)
                yield f"Diagnostics{of}", ax
    if not isinstance(estimate.path, Unavailable):
        penalties.draw_coefficients(ax := panel(), estimate.path, fitted.encoding.names, 0)
        yield "The choice of penalty", ax
        penalties.draw_errors(ax := panel(), estimate.path)
        yield "The choice of penalty", ax
    if estimate.history:
        curves.loss(fit, ax=(ax := panel()))
        yield "The descent", ax
        if estimate.system and len(fitted.terms) > 1:
            contours.draw_contours(ax := panel(), landscape_of({"": fit}))
            yield "The descent", ax


def _effects_wanted(fitted: Fitted) -> list[tuple[int, ...]]:
    """The positions of one predictor, or of two that are in a term together. With one in all, the fit shows it."""
    places = {name: place for place, name in enumerate(fitted.encoding.predictors())}
    terms = [sorted(places[name] for name in term.inputs) for term in fitted.encoding.term_columns()]
    pairs = dict.fromkeys(pair for term in terms for pair in combinations(term, 2))
    paired = {place for pair in pairs for place in pair}
    return [*((place,) for place in places.values() if place not in paired), *pairs] if len(places) > 1 else []


def _effects(fitted: Fitted, rows: Rows, target: int) -> Iterator[Axes]:
    """All from one sample, so that the rows are read once."""
    fit, encoding, wanted = Fit(fitted), fitted.encoding, _effects_wanted(fitted)[:MOST_EFFECTS]
    if not wanted:
        return
    sample, names = sample_of(fitted.predictor, rows, target), encoding.predictors()
    for places in wanted:
        ax = canvas.axes_for(None, *_PANEL)
        x, *by = sorted(places, key=lambda place: bool(encoding.sweep(place).levels))  # a number runs along the axis
        try:
            if by:
                views = views_by(fit, sample, x, by[0], target, 0.95)
                lines.draw_lines(ax, views, f"{encoding.targets[target]} against {names[x]}", 0.95)
            elif not np.isnan((view := view_along(fit, sample, x, target, 0.95)).curve).all():
                lines.draw_view(ax, "line", fit, view, target, 0.95)
        except DataError:  # the predictors depend on each other, or a term has no value at typical ones
            continue
        if ax.has_data():
            yield ax
