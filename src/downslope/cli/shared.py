"""What the commands share: a file's Source, a fit's Spec, and the check of where they will write."""

import csv
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import downslope
from downslope.cli.flags import DESCENT_FLAGS, FIT_FLAGS, READ_FLAGS, given_flags
from downslope.descent.settings import Descent
from downslope.errors import DataError
from downslope.output import PathLike, refuse_overwrite
from downslope.spec import Spec

if TYPE_CHECKING:
    from downslope.tables.source import Source

PATH = click.Path(path_type=Path)
TABLE_HELP = "A .csv, .tsv, .csv.gz or .parquet file; by default CSV on standard output."


def source_of(file: str, values: dict[str, Any]) -> Source:
    options = given_flags(values, READ_FLAGS)
    if "header" in options or values["no_header"]:
        header = options.get("header", "false")
        options["header"] = (
            int(header) if header.isdecimal() else False if header.lower() in ("false", "no", "none") else header
        )
        if values["no_header"] and options["header"] is not False:
            raise DataError("--header and --no-header contradict each other. Give only one.")
    if "names" in options:
        options["names"] = next(csv.reader([options["names"]], skipinitialspace=True))
    if "skip" in options:
        options["skip"] = chain.from_iterable(map(_line_numbers, ",".join(options["skip"]).strip("[]").split(",")))
    return downslope.read(file, **options)


def _line_numbers(text: str) -> range:
    if not (found := re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", text)) or int(found[2] or found[1]) < int(found[1]):
        raise DataError(f"--skip takes line numbers, such as 2 or 2,3 or 10-20; got {text!r}.")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def spec_of(values: dict[str, Any], *, descent: bool) -> Spec:
    steps = given_flags(values, DESCENT_FLAGS)
    if "start" in steps:
        steps["start"] = downslope.load(steps["start"])
    return Spec(**given_flags(values, FIT_FLAGS), solver=Descent(**steps) if steps or descent else None)


descent_flag = click.option(
    "--descent", is_flag=True, help="Fit by gradient descent. Each flag from --learning-rate to --record implies it."
)


def guard(outputs: list[Path | None], inputs: Collection[PathLike]) -> None:
    """Before any work is done, so that none is wasted."""
    paths = [path for path in outputs if path is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise DataError("The outputs must be different files.")
    for path in paths:
        refuse_overwrite(path, inputs)
        if not path.expanduser().parent.is_dir():
            raise DataError(f"Cannot write {path}: there is no folder {path.parent}.")
