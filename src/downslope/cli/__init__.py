"""The `downslope` command. Numerical libraries load only once a command runs."""

import gc
import os
import sys
import warnings

import click

import downslope
from downslope.cli.columns import columns
from downslope.cli.fit import fit, path
from downslope.cli.flags import in_shell_terms
from downslope.cli.pictures import explore, plot
from downslope.cli.saved import predict, update
from downslope.cli.windows import rolling
from downslope.errors import DownslopeError
from downslope.output import tidy_on_termination
from downslope.text import printable


@click.group(
    commands=[columns, fit, predict, update, rolling, path, plot, explore],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(downslope.__version__)
def app() -> None:
    """Linear regression, exactly or by gradient descent, with pictures and how far to trust it.

    \b
    Example: downslope fit flats.csv 'price ~ area + district'
    """


def _run() -> None:
    try:
        app(prog_name="downslope", windows_expand_args=False)  # a glob is ours to expand, and so is `a * b`
    finally:
        sys.stdout.flush()


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"downslope: {printable(str(message))}\n"
    gc.set_threshold(500_000)  # imports make many objects and next to no garbage
    try:
        with tidy_on_termination():
            _run()
    except DownslopeError as error:
        print(f"downslope: {printable(in_shell_terms(str(error)))}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # files have messages of their own, so this is standard output or the temporary folder
        print(f"downslope: Cannot write: {error.strerror or error}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        sys.exit(2)
    finally:
        gc.freeze()  # spares the exit a search through all those objects
