"""Factors: what a question names, such as the "dose" of `means("dose")`, and the values that it takes."""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.design.expressions import days_of
from downslope.design.formula import Term
from downslope.design.matrix import Design
from downslope.design.usable import UsableRows
from downslope.design.variables import Variable
from downslope.errors import ColumnError, DataError
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Block, Rows
from downslope.structs import Frozen
from downslope.tables.columns import as_dates, as_float64
from downslope.tables.names import find_columns
from downslope.tables.table import key
from downslope.text import listed, loosely, quoted

MOST_VALUES = 5000  # different ones of a column, that are counted


class Factor(Frozen):
    """An input column; or a category that is computed from some, as cut(x, ...) is, and then set apart from them."""

    name: str
    variable: Variable | None = None  # the category, if it is one
    values: tuple[Any, ...] = ()  # its levels, or else the values that it is to take

    @property
    def column(self) -> str | None:
        return self.name if self.variable is None else self.variable.column

    def enters(self, term: Term) -> bool:
        return any(self.column in variable.inputs if self.column else self.variable == variable for variable in term)

    def labels(self, design: Design, rows: UsableRows) -> tuple[list[Any], Array]:
        """In these rows, as `Design.labels`."""
        if self.variable is None:
            return rows.labels(self.name)
        return design.labels(self.variable, rows)

    def as_column(self, design: Design) -> pl.Series:
        """Its values, as a clean table would hold them."""
        assert self.column is not None
        if self.variable is not None:
            return design.column_of_levels(self.column, self.values)
        return (
            as_dates(np.array(self.values, float))
            if design.kinds[self.name] == "date"
            else pl.Series(self.values, strict=False)
        )

    def shown(self, design: Design) -> pl.Series:
        values = self.as_column(design) if self.variable is None else pl.Series(self.values, strict=False)
        return values.alias(self.name)


def factors_of(design: Design) -> list[Factor]:
    """One for each input, then one for each computed category."""
    own = {variable.column: variable for variable in reversed(design.categories) if variable.column}
    inputs = dict.fromkeys(name for variable in design.variables for name in variable.inputs)
    named = [(name, own.get(name)) for name in inputs]
    named += [(variable.label, variable) for variable in design.categories if not variable.column]
    return [Factor(str(name), v, () if v is None else design.levels[v.source].values) for name, v in named]


def find_factor(design: Design, name: object) -> Factor:
    """By a column's name or a category's. A column that enters only through one computed category stands for that."""
    factors = factors_of(design)
    if not isinstance(name, str):
        raise DataError(f"Name a predictor, as text; got {name!r}. The model has {listed([f.name for f in factors])}.")
    spellings = defaultdict(list)
    for factor in factors:
        for label in {factor.name, factor.variable.label if factor.variable else factor.name}:
            spellings[loosely(label)].append(factor)
    found = spellings.get(loosely(name), [])
    factor = found[0] if len(found) == 1 else factors[find_columns([name], [f.name for f in factors], "the model")[0]]
    uses = [variable for variable in design.variables if factor.name in variable.inputs]
    if len(uses) == 1 and uses[0].category and not uses[0].column and len(uses[0].inputs) == 1:
        return replace(next(other for other in factors if other.variable == uses[0]), name=factor.name)
    return factor


def names_in(given: object) -> list[Any]:
    """None, one, or a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def is_in_model(design: Design, name: object) -> bool:
    try:
        return bool(find_factor(design, name))
    except ColumnError:
        return False


def held_at(design: Design, name: str, given: Any) -> Factor:
    """The factor with the values that a user gave for it."""
    factor = find_factor(design, name)
    given = given.tolist() if hasattr(given, "tolist") and not hasattr(given, "year") else given
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if factor.variable is not None and factor.column is None and not all(_level(factor, v) is not None for v in values):
        factor = next((own for own in factors_of(design) if own.name == factor.name and own.column), factor)
    read = partial(_level, factor) if factor.variable else partial(_value, design.kinds[factor.name])
    if not values or any(read(value) is None for value in values):
        wanted = f"one of its levels, {listed(factor.values)}" if factor.variable else f"a {design.kinds[factor.name]}"
        raise DataError(f"at: {factor.name} must be {wanted}, or a list of such; got {quoted(given)}.")
    return replace(factor, values=tuple(dict.fromkeys(map(read, values))))


def _level(factor: Factor, given: Any) -> Any:
    spellings = [given, str(given), _value("number", given), str(given).lower(), str(given).removesuffix(" 00:00:00")]
    return next((level for spelling in spellings for level in factor.values if spelling in (level, str(level))), None)


def _value(kind: str, given: Any) -> Any:
    """None if it is not of this kind. A date counts days."""
    if kind == "text":
        return given if isinstance(given, str) else None
    if kind == "date":
        return days_of(str(given)) if isinstance(given, str | datetime.date) else None
    if str(given).lower() in ("true", "false"):
        return float(str(given).lower() == "true")
    try:
        number = float(given) if isinstance(given, Real | str) else np.nan
    except ValueError:
        return None
    return number if np.isfinite(number) else None


class Profile(Frozen):
    """What some rows hold in one column."""

    count: int
    total: float
    distinct: frozenset[Any] | None  # None if there are more than were to be counted
    is_boolean: bool = False

    def merge(self, other: Profile) -> Profile:
        both = None if self.distinct is None or other.distinct is None else self.distinct | other.distinct
        return Profile(self.count + other.count, self.total + other.total, both, self.is_boolean and other.is_boolean)


def profiles(rows: Rows, names: list[str]) -> dict[str, Profile]:
    return rows.reduce(partial(_block_profiles, names=names), lambda a, b: {name: a[name].merge(b[name]) for name in a})


def _block_profiles(block: Block, names: list[str]) -> dict[str, Profile]:
    assert block.inputs is not None
    return {name: _profile(block.inputs[key(name)]) for name in names}


def _profile(column: pl.Series) -> Profile:
    """Every label is counted, but numbers only as far as telling whether there are just two."""
    if column.dtype in (pl.String, pl.Enum):
        labels = column.drop_nulls().unique()
        return Profile(len(column), 0.0, frozenset(labels) if len(labels) <= MOST_VALUES else None)
    if column.dtype == pl.Boolean:
        distinct_values = frozenset(map(float, column.drop_nulls().unique()))
        return Profile(column.count(), float(column.sum()), distinct_values, is_boolean=True)
    values = as_float64(column)
    if np.isnan(total := values.sum(dtype=np.float64)):  # within & and |, a row can do without a column
        total = (values := values[~np.isnan(values)]).sum()
    may_be_two = len(set(values[:100].tolist())) <= 2
    distinct = pl.Series(values).unique() if may_be_two else None
    return Profile(len(values), float(total), None if distinct is None or len(distinct) > 2 else frozenset(distinct))
