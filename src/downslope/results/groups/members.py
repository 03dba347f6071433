"""Members: the fits of all the groups, however they were made. A group is known by its number."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
import polars as pl

from downslope.design.dataset import Provenance
from downslope.design.formula_encoding import FormulaEncoding
from downslope.design.labels import LabelIndex
from downslope.errors import require_number
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Block
from downslope.results.fitted import Fitted
from downslope.results.predictor import Predictor
from downslope.results.tables import as_frame
from downslope.structs import Frozen
from downslope.tables.spellings import Dates
from downslope.text import with_intercept


class Members(ABC):
    """Their arrays have the group first and the target last, with NaN where there is no value."""

    @abstractmethod
    def fitted(self, group: int) -> Fitted | str:
        """Or why there is none."""

    @abstractmethod
    def coefficients(self, level: float) -> dict[str, Array]:
        """As `tables.coefficient_columns`."""

    @abstractmethod
    def counts(self) -> dict[str, Array]:
        """n, n_dropped and df_resid."""

    @abstractmethod
    def statistics(self) -> dict[str, Array]: ...

    @abstractmethod
    def failures(self) -> dict[int, str]:
        """Why those groups have no fit."""

    @abstractmethod
    def reorder_groups(self, order: Array) -> Members:
        """With group `order[k]` as group k. `order` keeps the sequence of the groups that have a fit."""

    @abstractmethod
    def predict(self, block: Block) -> Array:
        """As a Line does."""

    @abstractmethod
    def hold(self, block: Block) -> Array:
        """As Dependences do. No row of a group without a fit can be estimated."""


class Grouped(Frozen, eq=False):
    encoding: FormulaEncoding  # with the keys
    provenance: Provenance
    members: Members

    @property
    def index(self) -> LabelIndex:
        return cast(LabelIndex, self.encoding.design.by_index)

    @property
    def terms(self) -> list[str]:
        return with_intercept(self.encoding.names) if self.encoding.allows_intercept else self.encoding.names

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.encoding, cast(Any, self.members), cast(Any, self.members))

    @property
    def by(self) -> list[str]:
        return [variable.column or variable.label for variable in self.encoding.design.by]

    def table(self, level: float = 0.95) -> pl.DataFrame:
        require_number("level", level, below=1)
        terms = self.terms
        places = np.tile(np.arange(len(terms), dtype=np.uint32), len(self.index))
        labels = {"term": pl.Series(terms, dtype=pl.String)[places]}
        return self._frame(labels, self.members.coefficients(level), len(terms))

    def statistics(self) -> pl.DataFrame:
        members = self.members
        table = self._frame(members.counts(), members.statistics(), 1)
        if failures := members.failures():
            notes = [failures.get(group) for group in range(len(self.index))]
            name = "`note`" if "note" in table.columns else "note"
            return table.with_columns(pl.Series(name, notes * len(self.encoding.targets), pl.String))
        return table

    def _frame(self, labels: Mapping[str, Any], values: Mapping[str, Array], each: int) -> pl.DataFrame:
        encoding, count = self.encoding, len(self.encoding.targets)
        table = as_frame(encoding, labels, {name: own.reshape(-1, count) for name, own in values.items()})
        groups = np.tile(np.arange(len(self.index), dtype=np.uint32).repeat(each), count)
        return beside([key[groups] for key in keys_of(encoding)], table)


def keys_of(encoding: FormulaEncoding) -> list[pl.Series]:
    """Each group's, with dates as dates again."""
    design, keys = encoding.design, []
    for variable, labels in zip(design.by, cast(LabelIndex, design.by_index).labels):
        if design.kinds.get(variable.column or "") == "date":
            times = Dates().parse(labels)
            labels = times if labels.str.contains(":").any() else times.cast(pl.Date)
        keys.append(labels.alias(variable.column or variable.label))
    return keys


def beside(keys: list[pl.Series], table: pl.DataFrame) -> pl.DataFrame:
    """The keys come first. One that has the name of a column of the table is put in backticks."""
    return pl.DataFrame([*(key.alias(f"`{key.name}`") if key.name in table.columns else key for key in keys), *table])
