"""`downslope columns`."""

from typing import TYPE_CHECKING, Any

import click

from downslope.cli.flags import READ_FLAGS, in_shell_terms, with_flags
from downslope.cli.shared import source_of
from downslope.text import as_label, counted, listed, printable

if TYPE_CHECKING:
    from downslope.tables.overview import Column, Overview

SHOWN_LEVELS, LONGEST_LEVEL = 5, 24


@click.command()
@click.argument("file")
@click.option("--json", is_flag=True, help="Print one JSON object.")
@with_flags(READ_FLAGS)
def columns(file: str, json: bool, **values: Any) -> None:
    """Show how a file is read.

    For each column: its name as a formula needs it, its type, its gaps, and its range or levels.
    """
    from downslope.tables.overview import overview_of

    overview = overview_of(source_of(file, values))
    problems = dict.fromkeys(filter(None, [*overview.problems, *(column.problem for column in overview.columns)]))
    notes = [in_shell_terms(problem) for problem in problems]
    if json:
        from downslope.results.printing import json_of

        about = {
            "file": overview.name,
            "rows": overview.rows,
            "header_line": overview.header_line,
            "as_read": overview.quirks,
        }
        print(json_of(about | {"columns": list(map(_as_data, overview.columns)), "notes": notes}))
    else:
        print(_as_text(overview, notes))


def _as_data(column: Column) -> dict[str, Any]:
    own = column.contents
    levels = own.levels and dict(own.levels) if column.kind == "text" else None
    return {
        "name": column.name,
        "type": column.kind,
        "missing": own.missing,
        "low": own.low,
        "high": own.high,
        "levels": levels,
    }


def _as_text(overview: Overview, notes: list[str]) -> str:
    import polars as pl

    from downslope.present import layouts, listings

    about = [f"{counted(overview.rows, 'row')}, {counted(len(overview.columns), 'column')}"]
    about += [f"header on line {overview.header_line}"] if overview.header_line else []
    rows = [
        (own.name, own.kind, None if own.problem else own.contents.missing, _values(own)) for own in overview.columns
    ]
    table = pl.DataFrame(
        rows, {"name": pl.String, "type": pl.String, "missing": pl.Int64, "range or levels": pl.String}, orient="row"
    )
    title = printable(f"{overview.name}: {'; '.join([*about, *overview.quirks])}")
    return "\n\n".join(
        filter(None, [title, listings.as_text(table), "\n".join(layouts.note_lines(map(printable, notes)))])
    )


def _values(column: Column) -> str:
    own = column.contents
    if column.problem or column.kind == "empty":
        return "see below" if column.problem else ""
    if column.kind != "text":
        return f"{as_label(own.low)} to {as_label(own.high)}"
    if own.levels is None:
        return "thousands of different labels"
    shown = [level if len(level) <= LONGEST_LEVEL else f"{level[:LONGEST_LEVEL]}..." for level in own.levels]
    return f"{counted(len(shown), 'level')}: {listed(shown, SHOWN_LEVELS)}"
