"""One named picture into a file, for `downslope plot`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from downslope.errors import DataError, DivergenceError
from downslope.linalg.losses import Quantile
from downslope.output import atomic
from downslope.plot import animation, contours, curves, effects, fans, lines, patterns, penalties, trust
from downslope.results.fit import Fit, fitted_of
from downslope.tables.source import Source

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
_STILLS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_TAKEN_BY = {  # --x is for any kind
    "aspect": ("surface", "animate"),
    "by": ("line", "means"),
    "against": ("residuals",),
    "terms": ("coefficients",),
    "scale": ("means",),
    "quantile": ("fan",),
}


def write_picture(
    kind: str, make_fit: Callable[..., Fit], source: Source, x: str | None, options: dict[str, Any], output: Path
) -> None:
    if kind == "animate":
        animation.writer_for(output)
    else:
        require_still(kind, output)
    for name in options:
        if kind not in _TAKEN_BY[name]:
            raise DataError(f"--{name} is for {' and '.join(_TAKEN_BY[name])}, not {kind}. Leave it out.")
    if kind == "means" and x is None:
        raise DataError("means needs --x, the predictor whose levels are compared.")
    try:
        fit = make_fit()
    except DivergenceError as error:
        if kind not in ("loss", "surface", "animate"):  # these are there to show such a run
            raise
        fit = error.fit
    if kind == "animate":
        animation.animate(fit, source, path=output, x=x, **options)
        return
    parameters = [*(name.strip() for name in x.split(",", 1)), None] if x else [None, None]
    draw: dict[str, Callable[[], Figure]] = {
        "scatter": lambda: lines.draw_scatter(fit, lines.rows_of(fit, (source,)), x, 0, None),
        "line": lambda: lines.line(fit, source, x=x, **options),
        "residuals": lambda: patterns.residuals(fit, source, x=x, **options),
        "squares": lambda: lines.squares(fit, source, x=x),
        "loss": lambda: curves.loss(fit),
        "surface": lambda: contours.surface(fit, x=parameters[0], y=parameters[1], **options),
        "diagnostics": lambda: trust.diagnostics(fit, source),
        "coefficients": lambda: trust.coefficients(fit, **options),
        "compare": lambda: lines.compare({"Least squares": make_fit(loss="squared"), _title(fit): fit}, source, x=x),
        "fan": lambda: fans.fan([make_fit(loss=Quantile(q)) for q in options.get("quantile", QUANTILES)], source, x=x),
        "path": lambda: penalties.path(fit),
        "means": lambda: effects.means(fit, x or "", source, **options),
        "autocorrelation": lambda: patterns.autocorrelation(fit, source),
    }
    write_figure(draw[kind](), output)


def require_still(kind: str, output: Path) -> None:
    if output.suffix.lower() not in _STILLS:
        raise DataError(f"Cannot write {output}: {kind} needs a name ending in {', '.join(_STILLS)}.")


def write_figure(figure: Figure, output: Path) -> None:
    with atomic(output) as draft:
        figure.savefig(draft, dpi=150)


def _title(fit: Fit) -> str:
    label = fitted_of(fit, "compare").estimate.description.label
    return label[0].upper() + label[1:]
