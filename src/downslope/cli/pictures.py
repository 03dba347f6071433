"""`downslope plot` and `downslope explore`."""

from functools import partial
from pathlib import Path
from typing import Any

import click
from click import option

import downslope
from downslope.cli.flags import DESCENT_FLAGS, FIT_FLAGS, PLOT_FLAGS, READ_FLAGS, given_flags, with_flags
from downslope.cli.shared import PATH, descent_flag, guard, source_of, spec_of
from downslope.errors import DataError, require_choice
from downslope.text import printable

PLOTS = (
    *("scatter", "line", "residuals", "squares", "diagnostics", "autocorrelation", "coefficients", "means", "path"),
    *("compare", "fan", "loss", "surface", "animate"),
)


@click.command(help=f"Fit a formula to a file and draw a picture.\n\nKIND is one of {', '.join(PLOTS)}.")
@click.argument("kind")
@click.argument("file")
@click.argument("formula")
@option("--output", "-o", type=PATH, required=True, help="A .png, .svg or .pdf file; .gif or .mp4 for animate.")
@option("--x", help="The predictor to draw against; for surface, two parameters joined by a comma.")
@with_flags(PLOT_FLAGS)
@with_flags(FIT_FLAGS)
@descent_flag
@with_flags(DESCENT_FLAGS)
@with_flags(READ_FLAGS)
def plot(kind: str, file: str, formula: str, output: Path, x: str | None, **values: Any) -> None:
    require_choice("KIND", kind, PLOTS)
    if kind == "path" and not any(isinstance(values[name], str) for name in ("l1", "l2")):
        if values["l1"] is not None:
            raise DataError("plot path tries many penalties. Leave out --l1, or give it auto or 1se.")
        values["l1"] = "auto"
    if kind == "fan" and values["loss"] is not None:
        raise DataError("plot fan fits several quantiles. Leave out --loss, and give each as --quantile 0.9.")
    values["loss"] = values["loss"] or {"compare": "huber", "fan": "median"}.get(kind)
    spec, source = spec_of(values, descent=values["descent"] or kind in ("loss", "animate")), source_of(file, values)
    guard([output], [*source.paths, *given_flags(values, ["start"]).values()])
    from downslope.plot.files import write_picture

    write_picture(
        kind, partial(downslope.fit, formula, source, **vars(spec)), source, x, given_flags(values, PLOT_FLAGS), output
    )


@click.command()
@click.argument("file")
@click.argument("formula")
@option("--output", "-o", type=PATH, default="explore.html", help="The page; by default explore.html.")
@with_flags(READ_FLAGS)
def explore(file: str, formula: str, output: Path, **values: Any) -> None:
    """Write a page on which to drag a line and play descent.

    FORMULA has one predictor: 'price ~ area'.
    """
    source = source_of(file, values)
    guard([output], source.paths)
    print(printable(str(downslope.explore(formula, source, path=output))))
