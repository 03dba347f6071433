"""From a formula and a table to a Dataset: find the columns, then learn the levels and polynomials."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from downslope.design.backticks import hinting_at_backticks
from downslope.design.clusters import resolve_cluster, ways_of
from downslope.design.dataset import Dataset, Encoding
from downslope.design.date_arithmetic import validate_date_arithmetic
from downslope.design.fitted_levels import collect_fitted_levels
from downslope.design.formula import Formula, Term, parse
from downslope.design.formula_encoding import FormulaEncoding, beside, filter_for, on_usable_rows, with_indexes
from downslope.design.lag_order import LagOrderValidator
from downslope.design.matrix import Design
from downslope.design.split import Holdout
from downslope.design.survey import (
    Survey,
    refuse_absent_texts,
    refuse_absorbed_twins,
    refuse_identifier,
    refuse_near_twins,
    refuse_unread_values,
    survey_of,
    with_levels,
)
from downslope.design.usable import RowFilter, UsableRows
from downslope.design.variables import Variable, column_variable, parse_variable
from downslope.errors import DataError, FormulaError
from downslope.linalg.effects import Effects
from downslope.linalg.folds import FoldOf
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts
from downslope.linalg.rows import MANY_TARGETS, NoRowsError
from downslope.tables.detection import Want, spelt
from downslope.tables.lags import Lagged, origin_of
from downslope.tables.names import folded
from downslope.tables.reader import Reader
from downslope.tables.source import as_source
from downslope.tables.table import Batch, Table
from downslope.text import listed, printable, quoted, split_at_commas

Select = Callable[[Batch], UsableRows]

_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__UNNAMED__\d+|_duplicated_\d+")


class Learnt(NamedTuple):
    dataset: Dataset
    encoding: FormulaEncoding  # the dataset's
    batches: Parts[Batch]
    row_filter: RowFilter


def learn_table(
    text: str,
    data: Any,
    weights: Any,
    cluster: Any,
    *,
    intercept: bool,
    folds: FoldOf | None = None,
    by: Sequence[str] = (),
) -> Learnt:
    """`folds` are those that the fit is going to use, so that a long file need be read only once.

    `by` are the keys of groups: columns, or calls such as year(day).
    """
    if data is None:
        parse(text)
        raise DataError('A formula needs a table: fit("y ~ x", "data.csv").')
    source = as_source(data)
    with hinting_at_backticks(text, source):
        formula = parse(text)
        table = source.open([*formula.names, *beside(weights, cluster), *by])
        _refuse_split_names(formula, table)
        table.positions(formula.names)
    formula = formula.grouped_by(_keys(by, table)) if by else formula
    cluster = resolve_cluster(cluster, table.columns)
    extra = beside(weights, cluster)
    rest = _other_columns(formula, table, extra)
    wants = _wants(formula, formula.terms(rest), extra)
    for name, want in wants.items():  # a numbered period stays a number, and each calendar term converts it
        if want == "calendar" and table.get_period_unit(origin_of(name)):
            wants[name] = "number"
    reader = Reader(source, table, wants, for_fitting=True)
    _refuse_arithmetic(formula, reader)
    empty = [name for name in reader.readings if reader.kinds[name] == "empty" and name not in (*formula.names, *extra)]
    terms = formula.terms([name for name in rest if name not in empty])
    reader.forget(empty)
    used = [variable for term in (*terms, *formula.absorbed, *formula.instruments, formula.by) for variable in term]
    row_filter = filter_for([*used, *formula.responses], reader.kinds, weights, cluster)

    def first_pass() -> tuple[Design, Survey]:
        kinds = dict(reader.kinds)
        for variable in (*used, *formula.responses) if "date" in kinds.values() else ():
            validate_date_arithmetic(variable, kinds)
        has_constant = bool(formula.absorbed) or (intercept and formula.intercept)  # effects add up to one
        design = Design(
            formula.responses,
            tuple(terms),
            has_constant,
            kinds,
            absorbed=formula.absorbed,
            instrumented=len(formula.instrumented),
            instruments=formula.instruments,
            by=formula.by,
        )
        return _learn(design, reader, row_filter, folds, may_guess=_may_guess(design, reader))

    design, survey = reader.settle(first_pass)
    if reader.has_lags:
        LagOrderValidator(design).validate_table(source, table, partial(_is_any_usable, reader, row_filter))
    _refuse_doubtful_labels(formula, design, survey, reader, row_filter)
    refuse_absent_texts(design, reader.parts())
    ways = ways_of(cluster, may_name=True)
    weights_name, cluster_names = (
        weights if isinstance(weights, str) else None,
        [str(way) for way in ways if isinstance(way, str)],
    )
    named = tuple(cluster_names) if len(cluster_names) == len(ways) else ()
    encoding = FormulaEncoding(design, formula.text, weights_name, named, reader.dialect())
    dataset = encoding.dataset(reader, row_filter, survey, with_z=True)
    if folds is None:
        dataset.rows.known.moments = survey.moments
    else:
        dataset.rows.known.folds = survey.moments
    notes = (f"Empty, and so left out: {listed(empty)}.",) if empty else ()

    def relearn(holdout: Holdout) -> Dataset:
        numbered = with_indexes(row_filter, survey)
        learnt = _learn(replace(design, learnt={}), reader, partial(fitted_rows, numbered, holdout))[0]
        return replace(encoding, design=learnt).dataset(reader, row_filter, survey, skip_unseen=True, with_z=True)

    def mark_singleton_levels(fitted: Encoding, holdout: Holdout | None, effects: Effects) -> Encoding:
        learnt = FormulaEncoding.of(fitted).design
        if min(min(levels.rows) for levels in learnt.levels.values()) > effects.singles:
            return fitted
        select = row_filter if holdout is None else partial(fitted_rows, with_indexes(row_filter, survey), holdout)
        return fitted.mark_unfitted_levels(collect_fitted_levels(learnt, reader.parts(), select, effects))

    provenance = replace(dataset.provenance, notes=dataset.provenance.notes + notes)
    dataset = replace(dataset, mark_singleton_levels=mark_singleton_levels if design.levels else None)
    dataset = replace(dataset, provenance=provenance, relearn=relearn if design.levels or design.learnt else None)
    return Learnt(dataset, encoding, reader.parts(), row_filter)


def _is_any_usable(reader: Reader, row_filter: RowFilter, row_indices: Array) -> bool:
    return any(np.isin(rows.row, row_indices).any() for rows in reader.parts().map(row_filter))


def _keys(by: Sequence[str], table: Table) -> Term:
    """A text is a column's name, or else a list of names and calls."""
    columns = set(map(folded, table.columns))
    names = [name for text in by for name in ([text] if folded(text) in columns else split_at_commas(text))]
    keys = [
        column_variable(name) if folded(name) in columns or "(" not in name else parse_variable(name) for name in names
    ]
    if not keys or any(key.size or next(key.bases(), None) for key in keys):
        raise FormulaError(f"by takes columns, or calls such as year(day) and cut(x, [0, 5, 9]); got {listed(by)}.")
    return tuple(dict.fromkeys(keys))


def _refuse_split_names(formula: Formula, table: Table) -> None:
    """Beside a column called x-z, `y ~ x-z` is most likely about that column."""
    columns = {folded(column): column for column in table.columns}
    for run in formula.unspaced:
        if column := columns.get(folded(run)):
            raise FormulaError(
                f"{quoted(run)} is a column's name, but a formula reads it as several terms. Write "
                f"`{printable(column)}` in backticks for the column, or put spaces between the terms."
            )


def _refuse_arithmetic(formula: Formula, reader: Reader) -> None:
    """Between numbers, `a / b` and `x * x` are hardly meant as terms."""

    def is_number(variable: Variable) -> bool:
        return not (variable.category or variable.size) and reader.kinds.get(variable.column or "") != "text"

    if any(all(map(is_number, variables)) for variables in formula.nested):
        raise FormulaError("For a ratio, write I(a / b). Between terms, g / x gives x a slope for each level of g.")
    for variable in formula.squared:
        if is_number(variable):
            name = spelt(variable.column) if variable.column else variable.label
            raise FormulaError(f"{name} crossed with itself is only {name}. For its square, write I({name}^2).")


def _other_columns(formula: Formula, table: Table, extra: dict[str, Want]) -> list[str]:
    """What `.` stands for, each spelled as the formula spells it, if it does."""
    if formula.uses_pi() and "pi" in map(folded, table.columns):
        raise FormulaError("pi is both a column and a constant. Write `pi` in backticks for the column, or np.pi.")
    spelling = dict(zip(table.positions(formula.names), formula.names))
    elsewhere = [formula.responses, formula.by, *formula.absorbed, *formula.instrumented, *formula.instruments]
    taken = table.positions([*(origin_of(name) for term in elsewhere for own in term for name in own.inputs), *extra])
    own = table.columns[: len(table.columns) - table.index_columns]
    others = [(k, name) for k, name in enumerate(own) if k not in taken and not _UNNAMED.fullmatch(name)]
    return [spelling.get(k, name.strip()) for k, name in others]


def _wants(formula: Formula, terms: list[Term], extra: dict[str, Want]) -> dict[str, Want]:
    """For each column in use, the strictest of what its uses need."""
    for response in formula.responses:
        if response.category or response.size:
            raise FormulaError(f"The left side must be a number, and {response.label} is not.")
    uses: list[tuple[str, Want]] = [
        use for term in (*terms, *formula.instruments) for variable in term for use in variable.wants
    ]
    for variable in (variable for factor in (*formula.absorbed, formula.by) for variable in factor):
        uses += [(name, "label" if want == "any" else want) for name, want in variable.wants]
    for response in formula.responses:
        uses += [(name, "quantity" if want == "any" else want) for name, want in response.wants]
    lags, wants = {name for name, _ in uses if isinstance(name, Lagged)}, dict[str, Want]()
    if clash := next((name for name, _ in uses if name in lags and not isinstance(name, Lagged)), None):
        raise FormulaError(f"{clash} is both a column's name and a lag in this formula. Rename the column.")
    for name, want in [*uses, *extra.items()]:
        if {want, wants.get(name)} in ({"text", "quantity"}, {"text", "number"}, {"text", "calendar"}):
            raise FormulaError(f"Column {quoted(name)} is used both as text and as a number.")
        wants[name] = max(want, wants.get(name, want), key=get_args(Want).index)
    return wants


def _may_guess(design: Design, reader: Reader) -> bool:
    """Whether the first batch of a long file may show the whole design."""
    if len(design.responses) > MANY_TARGETS or design.absorbed or design.instruments or design.by:
        return False
    return reader.streams() and not any(next(v.bases(), None) for v in [*design.responses, *design.variables])


def _guess(design: Design, table: Table, rows: UsableRows) -> Design | None:
    try:
        return with_levels(design, survey_of(rows, design, design.categories), table) if len(rows) else None
    except FormulaError:  # a baseline that has not appeared yet
        return None


def _learn(
    design: Design, reader: Reader, select: Select, folds: FoldOf | None = None, *, may_guess: bool = False
) -> tuple[Design, Survey]:
    design = with_bases(design, reader.parts(), select)
    categories = list(dict.fromkeys(design.categories + design.first_stage.categories))
    with reader.parts().begun() if may_guess else nullcontext((None, reader.parts())) as (first, batches):
        guess = None if first is None else _guess(design, reader.table, select(first))
        task = partial(survey_of, design=design, categories=categories, guess=guess, folds=folds)
        survey = batches.reduce(partial(on_usable_rows, select, task), Survey.merge)
    if not survey.used:
        missing = listed([f"{name} is missing in {count:,}" for name, count in survey.missing.most_common()])
        raise NoRowsError(f"No rows are left to fit, of {survey.rows:,}: {missing or 'their weights are all zero'}.")
    design = with_levels(design, survey, reader.table)
    if guess is None or guess.levels != design.levels:
        survey.moments = None
    return design, survey


def with_bases(design: Design, batches: Parts[Batch], select: Select) -> Design:
    for variable in design.learning:
        for use in variable.bases():
            if use.label not in design.learnt:
                basis = use.basis.learn(use, batches, partial(_values, select, design, use.tree, use.label))
                design = replace(design, learnt=design.learnt | {use.label: basis})
    return design


def _values(select: Select, design: Design, tree: ast.expr, label: str, batch: Batch) -> Array:
    return design.numbers(tree, label, select(batch)).astype(np.float64, copy=False)


def fitted_rows(row_filter: RowFilter, holdout: Holdout, batch: Batch) -> UsableRows:
    rows = row_filter(batch)
    numbers = np.arange(rows.row.start, rows.row.stop) if isinstance(rows.row, range) else rows.row
    if not len(rows):
        return rows
    return rows.where(holdout.leaves(numbers, next(iter(row_filter.cluster_numbers(rows, {})), None)))


def _refuse_doubtful_labels(
    formula: Formula, design: Design, survey: Survey, reader: Reader, row_filter: RowFilter
) -> None:
    for variable, counts in survey.labels.items():
        if variable not in formula.variables:
            refuse_identifier(variable, counts)
        if not variable.category and reader.table.declared_levels(origin_of(variable.column or "")) is None:
            refuse_unread_values(variable, counts)
            refuse_near_twins(variable, counts, design, reader.parts().map(row_filter))
    for factor, index in design.indexed():
        for variable, labels in zip(factor, index.labels):
            is_text = not variable.category and design.is_category(variable)
            if is_text and reader.table.declared_levels(origin_of(variable.column or "")) is None:
                refuse_absorbed_twins(variable, labels, design, reader.parts().map(row_filter))
