"""`downslope predict` and `downslope update`, which work with a saved model."""

from pathlib import Path
from typing import Any

import click
from click import option

import downslope
from downslope.cli.flags import READ_FLAGS, with_flags
from downslope.cli.shared import PATH, TABLE_HELP, guard, source_of
from downslope.cli.startup import put_off_numpys_parts
from downslope.errors import DataError
from downslope.output import held
from downslope.text import counted, listed, printable


@click.command()
@click.argument("model", type=PATH)
@click.argument("file")
@option("--interval", help="Add low and high: prediction or confidence.")
@option("--level", default=0.95, help="The interval's level; by default 0.95.")
@option("--weights", help="The column of the new rows' weights, for the interval.")
@option("--scale", default="model", help="model (the default), or response to undo a log.")
@option("--errors", default="raise", help="For an unseen level or a value such as log(0): raise (the default), or nan.")
@option("--output", "-o", type=PATH, help=TABLE_HELP)
@with_flags(READ_FLAGS)
def predict(model: Path, file: str, output: Path | None, **values: Any) -> None:
    """Write a file's rows with a prediction for each.

    MODEL is a file written by fit --save.
    """
    from downslope.results.export import Predictions, Wanted
    from downslope.results.fit import Fit, fitted_of

    put_off_numpys_parts()
    source, wanted = source_of(file, values), Wanted(*(values[name] for name in Wanted._fields))
    guard([output], [model, *source.paths])
    if isinstance(loaded := downslope.load(model), Fit):
        fitted = fitted_of(loaded, "predict")
        Predictions(fitted.predictor, fitted, source, wanted).write(output)
        return
    from downslope.results.groups.fits import grouped_of

    Predictions(grouped_of(loaded).predictor, None, source, wanted).write(output)


@click.command()
@click.argument("model", type=PATH)
@click.argument("file")
@option("--decay", default=1.0, help="Multiply the old rows' weights by this first; by default 1.")
@option("--weights", help="The column of the new rows' weights; by default that of the fit.")
@option("--output", "--save", "-o", type=PATH, help="Write the model here, and leave MODEL as it is.")
@with_flags(READ_FLAGS)
def update(model: Path, file: str, decay: float, weights: str | None, output: Path | None, **values: Any) -> None:
    """Add a file's rows to a saved model, which is replaced whole or not at all.

    The result is the exact fit to the old rows and these. They may have new levels, or be none.
    """
    from downslope.results.fit import Fit, fitted_of

    source = source_of(file, values)
    guard([output or model], source.paths)
    with held(model):
        if not isinstance(old := downslope.load(model), Fit):
            raise DataError("update cannot be used with a fit by groups. Fit again on all the rows.")
        if fitted_of(old, "update").encoding.formula is None:
            raise DataError("This model was fitted on arrays, not by a formula. In Python, call fit.with_rows(X, y).")
        new = old.with_rows(source, weights=weights, decay=decay)
        new.save(output or model)
    dropped, columns = new.n_dropped - old.n_dropped, [name for name in new.names if name not in set(old.names)]
    print(
        printable(f"{output or model}: {counted(new.n - old.n, 'row')} added, {dropped:,} dropped; {new.n:,} in all.")
    )
    if columns:
        print(f"New columns: {listed(columns)}.")
