"""What the data layer hands on: a Dataset of Rows, and the Encoding that a model keeps."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import field

from downslope.design.inverses import UNCHANGED, Inverse
from downslope.design.split import Holdout
from downslope.design.sweeps import ArraySweep, Sweep
from downslope.linalg.effects import Effects
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Block, NoRowsError, Rows
from downslope.structs import Frozen

Level = str | int | float | bool


class TermColumns(NamedTuple):
    term: str
    columns: range
    relatives: list[int]  # the columns of the terms that contain this one
    inputs: tuple[str, ...]  # the predictors that it is computed from


class Roles(NamedTuple):
    """What the parts of a formula after | say."""

    absorbed: tuple[str, ...] = ()  # the factors' names
    levels: tuple[int, ...] = ()  # how many each has
    instrumented: tuple[str, ...] = ()  # the names of the last columns
    instruments: tuple[str, ...] = ()  # and of the last columns of a Block's z


NO_ROLES = Roles()


class Group(Frozen):
    """The columns that a term with a category or a spline became, which mean little one by one."""

    term: str
    columns: range
    labels: list[str]  # short names, for under the term's heading
    relatives: list[int]  # the columns of the terms that contain this one
    baseline: str | None = None
    baseline_rows: int = 0
    has_reference: bool = False  # whether the user named one, with `ref`


class Encoding(ABC):
    """How a model's inputs become columns of numbers."""

    names: list[str]
    targets: list[str]
    flat: bool  # one target, given as a vector
    allows_intercept = True
    learns_scales = False  # whether the columns' values depend on which rows were fitted
    has_lags = False  # whether a row's columns depend on the rows before it
    formula: str | None = None
    weights: str | None = None  # the column that held them
    cluster: tuple[str, ...] = ()  # likewise, if every way was named

    @property
    def has_names(self) -> bool:
        """Whether `names` are the user's, not made up from positions."""
        return True

    @abstractmethod
    def inputs(self, new: Any, *, lenient: bool = False) -> Rows:
        """New rows, without targets. A row with a missing input is in no block, or holds NaN.

        With `lenient`, so is one that has no columns for another reason, such as a level that was never seen.
        """

    @abstractmethod
    def labelled(
        self, data: tuple[Any, ...], weights: Any = None, cluster: Any = None, *, skip_unseen: bool = False
    ) -> Dataset:
        """Rows with targets, from (X, y) or a table."""

    def with_more(self, data: tuple[Any, ...], weights: Any) -> tuple[Dataset, Array | None]:
        """Rows to be fitted too. If they have new levels, the old rows' columns become [1, x] @ the array."""
        return self.labelled(data, weights), None

    def predictors(self) -> list[str]:
        """The input columns that the model reads."""
        return self.names

    def roles(self) -> Roles:
        return NO_ROLES

    def instrument_inputs(self) -> list[str]:
        return []

    def nested_by_name(self, ways: int = 2) -> list[bool]:
        """For each absorbed factor, whether the columns of the first few ways alone show it to be nested in them."""
        return []

    def mark_unfitted_levels(self, fitted: set[tuple[str, int]]) -> Encoding:
        """`fitted` has the levels of categorical terms that have a fitted row, by variable and index."""
        return self

    def with_column(self, name: str) -> Encoding:
        """Its labelled rows have this column of a table among their `inputs` too."""
        return self

    def swept(self, inputs: Any) -> Rows:
        """The rows of what a Sweep made."""
        return self.inputs(inputs)

    def sweep(self, position: int) -> Sweep:
        """Along the predictor at this position."""
        return ArraySweep(self.names, position)

    def response_inverses(self) -> list[Inverse]:
        """For each target, the function from the model's scale back to the data's."""
        return [UNCHANGED] * len(self.targets)

    def on_own_scale(self, target: str) -> str:
        """Its name once that is undone."""
        return target

    def learnt_otherwise(self, other: Encoding) -> list[str]:
        """The calls, such as scale(x), that both have and that make other columns in each."""
        return []

    def rare_levels(self) -> list[str]:
        """Notes on levels that the data can say next to nothing about."""
        return []

    def groups(self) -> list[Group]:
        return []

    def alias_order(self) -> list[int] | None:
        """The columns, with those that should be set aside from a dependence later; None for as they stand."""
        return None

    def reference_flags(self) -> list[bool]:
        """For each column, whether it is of a level that `ref` names."""
        return [False] * len(self.names)

    def term_columns(self) -> list[TermColumns]:
        return [TermColumns(name, range(k, k + 1), [], (name,)) for k, name in enumerate(self.names)]

    def terms(self) -> list[str]:
        """For each column, the term that it is of."""
        return [own.term for own in self.term_columns() for _ in own.columns]

    def sources(self) -> list[frozenset[str] | None]:
        """For each column, the inputs it is computed from; None for a category's columns."""
        return [frozenset([name]) for name in self.names]


class Provenance(Frozen):
    """Where the rows came from, and what was left out on the way."""

    name: str = ""
    paths: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    n_dropped: int = 0
    missing: dict[str, int] = field(default_factory=dict)  # rows, by column

    def with_rows(self, added: Provenance) -> Provenance:
        name = f"{self.name} and more rows" if self.name and not self.name.endswith("more rows") else self.name
        notes, missing = tuple(dict.fromkeys(self.notes + added.notes)), Counter(self.missing) + Counter(added.missing)
        return Provenance(name, self.paths + added.paths, notes, self.n_dropped + added.n_dropped, dict(missing))


UNKNOWN = Provenance()


class Split(NamedTuple):
    encoding: Encoding  # as the fitted rows teach it
    fitted: Rows
    held_out: Rows | None
    unseen: int  # held-out rows that have a level which no fitted row has


class Dataset(Frozen):
    encoding: Encoding
    rows: Rows
    provenance: Provenance = UNKNOWN
    weighted: bool = False
    relearn: Callable[[Holdout], Dataset] | None = None  # the same, learnt without the held-out rows
    # Marks the levels of categorical terms whose rows were all dropped as singletons of the effects.
    mark_singleton_levels: Callable[[Encoding, Holdout | None, Effects], Encoding] | None = None

    def split(self, holdout: Holdout | None) -> Split:
        if holdout is None:
            return Split(self.encoding, self.rows, None, 0)
        if holdout.first_row is not None or not (self.rows.clusters or self.rows.in_memory):
            self.rows.parts.require_fixed_order("holding out some of them")
        fitted, held = self.rows.reduce(partial(_sides, holdout), operator.add).tolist()
        data = self.relearn(holdout) if self.relearn and fitted else self
        scored = held if data is self else data.rows.reduce(partial(_sides, holdout), operator.add)[1]
        if not (fitted and scored):
            raise NoRowsError(
                f"The holdout leaves {fitted:,} rows to fit and {scored:,} to score, and each needs at least one. "
                "Change the fraction."
            )
        return Split(data.encoding, data.rows.where(holdout.fitted), data.rows.where(holdout.held), int(held - scored))


def _sides(holdout: Holdout, block: Block) -> Array:
    held = np.count_nonzero(holdout.held(block))
    return np.array([len(block) - held if holdout.stop_row is None else np.count_nonzero(holdout.fitted(block)), held])
