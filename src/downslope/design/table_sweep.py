"""The Sweep of a formula's table."""

import numpy as np
import polars as pl

from downslope.design.matrix import Design, labels_in
from downslope.design.sweeps import Sweep
from downslope.design.usable import UsableRows
from downslope.design.variables import column_variable
from downslope.linalg.matrices import Array
from downslope.tables.columns import as_dates, as_float64
from downslope.tables.table import key

OTHER = "(other)"


class TableSweep(Sweep):
    """Numbers are held at their mean, and categories at their most common level."""

    def __init__(self, design: Design, names: list[str], position: int) -> None:
        self._design, self._name, self._others = design, names[position], names[:position] + names[position + 1 :]
        self._discrete = {name for variable in design.categories for name in variable.inputs}
        self._discrete |= {name for name in names if design.kinds[name] == "text"}
        self._category = next((variable for variable in design.categories if variable.column == self._name), None)
        if self._category:
            self.levels = design.levels[self._category.source].values
        elif design.kinds[self._name] == "text":  # it is only compared with some labels, so all others are alike
            texts = [text for variable in design.variables for name, text in variable.texts if name == self._name]
            self.levels = (*dict.fromkeys(texts), OTHER)
        self.kind = "category" if self.levels else design.kinds[self._name]

    def along(self, inputs: pl.DataFrame) -> Array:
        column = inputs[key(self._name)]
        if not self.levels:
            return as_float64(column)
        labels, codes = labels_in(UsableRows.of(inputs), self._category or column_variable(self._name))
        unknown = -1 if self._category else len(self.levels) - 1
        places = {level: place for place, level in enumerate(self.levels)}
        return np.array([places.get(label, unknown) for label in labels], float)[codes]

    def typical(self, inputs: pl.DataFrame) -> dict[str, object]:
        return {name: self._typical_of(name, inputs[key(name)]) for name in self._others}

    def _typical_of(self, name: str, column: pl.Series) -> object:
        if name not in self._discrete:
            return column.mean()
        if self._design.kinds[name] == "text" or any(variable.column == name for variable in self._design.categories):
            return column.mode().sort()[0]
        present = column.drop_nulls().sort()  # as in cut(x): no value need repeat, and a mean may fall in no level
        return present[len(present) // 2]

    def values_at(self, positions: Array, seen: Array) -> pl.Series:
        if self.levels:
            return self._design.column_of_levels(self._name, [self.levels[int(k)] for k in positions])
        if self._name in self._discrete:  # as in C(month(day)): only values that occur
            seen = np.unique(seen)
            positions = seen[np.minimum(np.searchsorted(seen, positions), len(seen) - 1)]
        return as_dates(positions) if self.kind == "date" else pl.Series(positions)

    def at(self, positions: Array, typical: dict[str, object], seen: Array) -> pl.DataFrame:
        held = {key(name): [value] * len(positions) for name, value in typical.items()}
        return pl.DataFrame({key(self._name): self.values_at(positions, seen)} | held)
