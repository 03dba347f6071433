"""The fits of groups as text, or as JSON."""

import numpy as np

from downslope.present import layouts, listings
from downslope.results.facts import on_missing
from downslope.results.groups.members import Grouped
from downslope.results.printing import json_of
from downslope.text import counted, listed, printable

SHOWN_ROWS = 40


def notes_on(grouped: Grouped) -> list[str]:
    notes, counts = list(grouped.provenance.notes), grouped.members.counts()
    if dropped := grouped.provenance.n_dropped:
        notes.append(on_missing(dropped, grouped.provenance.missing.items()))
    failures = grouped.members.failures()
    if failures:
        notes.append(f"No fit for {counted(len(failures), 'group')}. For the first: {next(iter(failures.values()))}")
    if small := int(np.count_nonzero(counts["df_resid"] == 0)) - len(failures):
        notes.append(f"No more rows than parameters in {counted(small, 'group')}, and so no standard errors there.")
    return list(map(printable, notes))


def as_text(grouped: Grouped, *, every_row: bool) -> str:
    table, statistics = grouped.table(), grouped.statistics()
    count, rows = len(grouped.index), int(grouped.members.counts()["n"].sum())
    title = (
        f"{grouped.encoding.formula}, by {listed(grouped.by)}: {counted(count, 'group')}, {counted(rows, 'row')} used"
    )
    statistics = statistics.drop("n_dropped", "df_resid", "aic", "bic", "f_statistic", "f_pvalue", "note", strict=False)
    blocks = [printable(title)]
    for frame in (table, statistics):
        each = max(1, len(frame) // count // len(grouped.encoding.targets))
        shown = len(frame) if every_row else max(1, SHOWN_ROWS // each) * each
        more = [f"... and {len(frame) - shown:,} more rows"] if len(frame) > shown else []
        blocks.append("\n".join([listings.as_text(frame.head(shown)), *more]))
    return "\n\n".join([*blocks, *filter(None, ["\n".join(layouts.note_lines(notes_on(grouped)))])])


def as_json(grouped: Grouped) -> str:
    tables = {"terms": grouped.table().to_dicts(), "statistics": grouped.statistics().to_dicts()}
    return json_of({"formula": grouped.encoding.formula, "by": grouped.by, **tables, "notes": notes_on(grouped)})
