"""The first pass over a table: how many rows are usable, and which levels and clusters they have."""

import operator
import unicodedata
from collections import Counter
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.design.absorbed import key_of, labels_of, rows_with_keys
from downslope.design.dataset import Level
from downslope.design.formula import MAX_WIDTH
from downslope.design.inputs import UnseenLevelError
from downslope.design.labels import LabelIndex, Seen
from downslope.design.matrix import Design
from downslope.design.plan import Levels
from downslope.design.usable import Key, UsableRows
from downslope.design.variables import Variable
from downslope.errors import DataError, FormulaError
from downslope.linalg.folds import FoldMoments, FoldOf
from downslope.linalg.moments import moments_of
from downslope.linalg.parts import Parts, merge_all
from downslope.linalg.rows import Block
from downslope.linalg.threads import thread_map
from downslope.structs import Mutable
from downslope.tables.cleaning import FEW_LABELS, distinct
from downslope.tables.detection import spelt
from downslope.tables.lags import origin_of
from downslope.tables.names import folded
from downslope.tables.table import Batch, Table, key
from downslope.text import listed, quoted

# Over so many levels, with this many for each row, a column names its rows and does not group them.
IDENTIFIERS = ((20, 0.501), (3, 0.9))
MOSTLY = 0.8  # of the rows
GROUPS: Key = ()  # stands for the keys of a fit by group


class Survey(Mutable):
    rows: int
    used: int
    incomplete: int
    missing: Counter[str]
    labels: dict[Variable, Counter[Level]]
    seen: dict[Key, Seen]  # the labels of clusters and absorbed factors
    moments: Any = None  # or FoldMoments; under the design that was guessed, where it held

    @cached_property
    def indexes(self) -> dict[Key, LabelIndex]:
        return dict(zip(self.seen, thread_map(Seen.index, self.seen.values())))

    def merge(self, other: Survey) -> Survey:
        seen = {
            name: merge_all(Seen.merge, (self.seen.get(name), other.seen.get(name))) for name in self.seen | other.seen
        }
        both = self.moments.merge(other.moments) if self.moments and other.moments else None
        return Survey(
            self.rows + other.rows,
            self.used + other.used,
            self.incomplete + other.incomplete,
            self.missing + other.missing,
            {
                variable: few_enough(variable, counts + other.labels[variable])
                for variable, counts in self.labels.items()
            },
            seen,
            both if self.used and other.used else self.moments or other.moments,
        )


def survey_of(
    rows: UsableRows,
    design: Design,
    categories: list[Variable],
    guess: Design | None = None,
    folds: FoldOf | None = None,
) -> Survey:
    """With a `guess` at the final design, gather the moments too: if it holds, that saves reading again.

    With `folds`, those of each fold.
    """
    counts: dict[Variable, Counter[Level]] = {variable: Counter() for variable in categories}
    for variable in categories if len(rows) else []:
        labels, codes = design.labels(variable, rows)
        for label, count in zip(labels, np.bincount(codes).tolist()):
            if count:
                counts[variable][label] += count
        few_enough(variable, counts[variable])
    many = dict(rows.clusters)
    many |= {key_of(f): labels_of(design, f, rows) for f in design.absorbed if len(rows) and not design.indexes}
    seen = {name: Seen.of(columns) for name, columns in many.items() if len(rows)}
    if design.by and design.by_index is None:  # a group whose rows are all dropped is still listed
        keyed = rows if len(rows) == rows.batch.length else rows_with_keys(design, rows.batch)
        seen |= {GROUPS: Seen.of(labels_of(design, design.by, keyed))} if len(keyed) else {}
    found = Survey(rows.batch.length, len(rows), rows.incomplete, Counter(dict(rows.missing)), counts, seen)
    if guess is not None and len(rows):
        try:
            block = Block(guess.matrix(rows), guess.targets(rows), rows.w, rows.row)
            found.moments = moments_of(block) if folds is None else FoldMoments.of(folds, block)
        except UnseenLevelError:
            found.moments = None
    return found


def few_enough(variable: Variable, counts: Counter[Level]) -> Counter[Level]:
    if len(counts) > MAX_WIDTH:
        name = spelt(variable.label) if variable.source[0] == "`" else variable.label
        raise FormulaError(
            f"{variable.label} has more than {MAX_WIDTH:,} levels, which is the limit. Absorb it, as in "
            f"y ~ x | {spelt(variable.column) if variable.column else name}; merge rare ones; or leave it out by "
            f"adding `- {name}`."
        )
    return counts


def with_levels(design: Design, survey: Survey, table: Table) -> Design:
    levels = {variable.source: levels_of(variable, counts, table) for variable, counts in survey.labels.items()}
    indexes = design.indexes or tuple(survey.indexes[key_of(factor)] for factor in design.absorbed)
    return replace(design, levels=levels, indexes=indexes, by_index=survey.indexes.get(GROUPS, design.by_index))


def levels_of(variable: Variable, counts: Counter[Level], table: Table) -> Levels:
    values: list[Any] = sorted(counts)
    declared = list(variable.bins)
    if variable.column and not variable.lower:
        declared = table.declared_levels(origin_of(variable.column)) or []
    if declared and counts.keys() <= set(declared):
        values = [level for level in declared if level in counts]
    if not (table.typed and variable.column) and all(isinstance(v, float) and v.is_integer() for v in values):
        values = [int(value) for value in values]
    baseline = 0
    if (ref := variable.ref) is not None:
        wanted = {ref, str(ref), str(ref).lower() if variable.lower else ref}
        baseline = next((k for k, value in enumerate(values) if wanted & {value, str(value)}), -1)
        if baseline < 0:
            raise FormulaError(f"{variable.label}: there is no level {ref!r}. The levels are {listed(values)}.")
    return Levels(tuple(values), baseline, tuple(counts[value] for value in values))


def refuse_identifier(variable: Variable, counts: Counter[Level]) -> None:
    levels, rows = len(counts), counts.total()
    if any(levels > least and levels >= share * rows for least, share in IDENTIFIERS):
        raise FormulaError(
            f"Column {quoted(variable.label)} has {levels:,} different labels in {rows:,} rows, so it looks like an "
            f"identifier. Leave it out by adding `- {spelt(variable.label)}`, or name it in the formula to keep it."
        )


def refuse_unread_values(variable: Variable, counts: Counter[Level]) -> None:
    """Numbers and dates in a spelling that is not known would otherwise become a level each."""
    with_digits = [label for label in counts if any(map(str.isdigit, str(label)))]
    if len(with_digits) > max(FEW_LABELS, MOSTLY * counts.total()):
        raise DataError(
            f"Column {quoted(variable.label)} has another label in nearly every row, such as {quoted(with_digits[0])}. "
            f"If these are numbers or dates, write them plainly; if they are labels, write C({spelt(variable.label)})."
        )


def refuse_near_twins(variable: Variable, counts: Counter[Level], design: Design, parts: Parts[UsableRows]) -> None:
    """Labels that differ only in case, width or a final point are most likely one level, mistyped."""
    first: dict[str, Level] = {}
    for label, _ in counts.most_common():
        plain = folded(unicodedata.normalize("NFKC", str(label))).rstrip(".")
        if (twin := first.setdefault(plain, label)) != label:
            place = parts.reduce(partial(_place_of, label=label, variable=variable, design=design), lambda a, _: a)
            name, in_case = spelt(variable.label), str(twin).lower() == str(label).lower()
            raise DataError(
                f"{place}, column {quoted(variable.label)}: {quoted(label)} and {quoted(twin)} differ only in "
                + (f"letter case. lower({name}) merges them" if in_case else "how they were typed. Correct the cell")
                + f"; C({name}) keeps them apart."
            )


def refuse_absorbed_twins(variable: Variable, labels: pl.Series, design: Design, parts: Parts[UsableRows]) -> None:
    """The same among millions of labels. A mistyped one would be alone in its level, and its row dropped."""
    labels = labels.unique()
    plain = labels.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s\s+|\t", " ").str.strip_chars_end(".")
    if plain.n_unique() < len(labels):
        twins = labels.filter(plain == plain.filter(plain.is_duplicated()).min()).sort().to_list()
        counts = parts.reduce(partial(_count_of, labels=twins, variable=variable), operator.add)
        refuse_near_twins(variable, counts, design, parts)


def _count_of(rows: UsableRows, labels: list[str], variable: Variable) -> Counter[Level]:
    column = rows.frame[key(variable.column or "")].cast(pl.String)
    return Counter({label: int((column == label).sum()) for label in labels})


def _place_of(rows: UsableRows, label: Level, variable: Variable, design: Design) -> str | None:
    labels, codes = design.labels(variable, rows)
    found = codes == (labels.index(label) if label in labels else len(labels))
    return rows.place(int(found.argmax())) if found.any() else None


def refuse_absent_texts(design: Design, parts: Parts[Batch]) -> None:
    """A label that no row has is most likely mistyped, and its comparison would quietly never hold."""
    variables = (*design.learning, *design.needed)
    sought = {(name, text) for variable in variables for name, text in variable.texts if design.kinds[name] == "text"}
    examples: dict[str, list[str]] = {}
    for batch in parts if sought else ():
        for name in {name for name, _ in sought}:
            labels = distinct(batch.frame[key(name)].drop_nulls().cast(pl.String))[0]
            sought -= {(name, text) for own, text in sought if own == name and text in labels}
            examples.setdefault(name, labels.head(100).to_list())
        if not sought:
            return
    for name, text in sorted(sought):
        remedy = f" If a file's NA is a label, give na_labels=[{origin_of(name)!r}]." if text == "NA" else ""
        raise FormulaError(f"No row of {name} has the label {quoted(text)}. It has {listed(examples[name])}.{remedy}")
