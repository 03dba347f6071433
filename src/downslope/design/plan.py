"""Plan: what a formula learnt from the fitted rows, and so which columns it makes, in which order."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, product
from typing import Self

import numpy as np
from msgspec import field

from downslope.design.bases import Basis
from downslope.design.contrasts import Piece, pieces_of
from downslope.design.dataset import Group, Level, TermColumns
from downslope.design.formula import MAX_WIDTH, Term, term_label
from downslope.design.labels import LabelIndex
from downslope.design.variables import Variable
from downslope.errors import FormulaError
from downslope.linalg.matrices import Array
from downslope.structs import Frozen
from downslope.tables.spellings import Kind


class Levels(Frozen):
    values: tuple[Level, ...]
    baseline: int
    rows: tuple[int, ...]  # empty where they were not counted
    unfitted: tuple[int, ...] = ()  # the indices of levels without a fitted row
    unlisted: tuple[int, ...] = ()  # those in a loaded model, whose `values` are placeholders

    def __eq__(self, other: object) -> bool:
        """However many rows each has."""
        return isinstance(other, Levels) and (self.values, self.baseline) == (other.values, other.baseline)

    @cached_property
    def places(self) -> dict[Level, int]:
        return {level: place for place, level in enumerate(self.values)}

    @cached_property
    def without_baseline(self) -> Array:
        """Each level's position among the others; -1 for the baseline."""
        return np.array([*range(self.baseline), -1, *range(self.baseline, len(self.values) - 1)], np.int32)


class Plan(Frozen):
    responses: tuple[Variable, ...]
    terms: tuple[Term, ...]
    intercept: bool
    kinds: dict[str, Kind]  # by column
    levels: dict[str, Levels] = field(default_factory=dict)  # by variable
    learnt: dict[str, Basis] = field(default_factory=dict)
    absorbed: tuple[Term, ...] = ()
    indexes: tuple[LabelIndex, ...] = ()  # their levels, once those are learnt
    instrumented: int = 0  # how many of the last terms are
    instruments: tuple[Term, ...] = ()
    by: Term = ()  # the keys of groups that each have a line of their own
    by_index: LabelIndex | None = None  # those groups, once they are learnt

    @cached_property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(variable for term in self.terms for variable in term))

    @cached_property
    def needed(self) -> list[Variable]:
        """For a prediction."""
        return list(dict.fromkeys(variable for term in (*self.terms, *self.absorbed, self.by) for variable in term))

    @cached_property
    def first_stage(self) -> Self:
        """With the instruments in place of the instrumented terms."""
        terms = self.terms[: len(self.terms) - self.instrumented] + self.instruments
        return type(self)(self.responses, terms, self.intercept, self.kinds, self.levels, self.learnt)

    @cached_property
    def learning(self) -> list[Variable]:
        """All that may learn levels or a basis from the rows."""
        return list(dict.fromkeys([*self.responses, *self.variables, *self.first_stage.variables]))

    def indexed(self) -> list[tuple[Term, LabelIndex]]:
        """The absorbed factors and the keys, each with its levels."""
        return [*zip(self.absorbed, self.indexes), *([] if self.by_index is None else [(self.by, self.by_index)])]

    def is_category(self, variable: Variable) -> bool:
        return variable.category or self.kinds.get(variable.column or "") == "text"

    @cached_property
    def categories(self) -> list[Variable]:
        return list(filter(self.is_category, self.variables))

    @cached_property
    def pieces(self) -> list[list[Piece]]:
        """By term."""
        found, width = [], 0
        for term, pieces in zip(self.terms, pieces_of(list(self.terms), self.is_category, intercept=self.intercept)):
            found.append(pieces)
            width += sum(map(self._width, pieces))
            if width > MAX_WIDTH:
                raise FormulaError(
                    f"With {term_label(term)} the formula makes {width:,} columns; the limit is {MAX_WIDTH:,}. "
                    "Merge rare levels, leave the term out, or absorb a category: y ~ x | firm."
                )
        return found

    @cached_property
    def names(self) -> list[str]:
        return [name for pieces in self.pieces for piece in pieces for name in self._names(piece)]

    def _width(self, piece: Piece) -> int:
        return math.prod(self._size(*member) for member in piece)

    def _size(self, variable: Variable, reduced: bool) -> int:
        if not self.is_category(variable):
            return variable.size or 1
        count = len(self.levels[variable.source].values)
        return count - 1 if reduced else count

    def _shown(self, variable: Variable, reduced: bool) -> list[Level]:
        levels = self.levels[variable.source]
        return [value for k, value in enumerate(levels.values) if not (reduced and k == levels.baseline)]

    def _names(self, piece: Piece) -> list[str]:
        parts = []
        for variable, reduced in piece:
            if self.is_category(variable):
                suffixes = [f"[T.{level}]" if reduced else f"[{level}]" for level in self._shown(variable, reduced)]
            else:
                suffixes = [f"[{k if variable.raw else k + 1}]" for k in range(variable.size)] or [""]
            parts.append([variable.label + suffix for suffix in suffixes])
        return [":".join(reversed(names)) for names in product(*reversed(parts))]  # the first varies fastest

    def spans(self) -> Iterator[tuple[Term, list[Piece], range]]:
        start = 0
        for term, pieces in zip(self.terms, self.pieces):
            stop = start + sum(map(self._width, pieces))
            yield term, pieces, range(start, stop)
            start = stop

    def term_columns(self) -> list[TermColumns]:
        spans = list(self.spans())
        crossed = [(frozenset(term), columns) for term, _, columns in spans if len(term) > 1]
        return [
            TermColumns(
                term_label(term),
                columns,
                [k for other, its_columns in crossed if other > frozenset(term) for k in its_columns],
                tuple(dict.fromkeys(name for variable in term for name in variable.inputs)),
            )
            for term, _, columns in spans
        ]

    def groups(self) -> Iterator[Group]:
        if not any(self.is_category(variable) or variable.spline for variable in self.variables):
            return
        for term, pieces, (label, columns, relatives, _) in zip(self.terms, self.pieces, self.term_columns()):
            if not (columns and any(self.is_category(variable) or variable.spline for variable in term)):
                continue
            named = any(variable.ref is not None for variable in term)
            if len(term) > 1 or term[0].spline:
                names = self.names[columns.start : columns.stop]
                shown = names if len(term) > 1 else [name[len(label) :] for name in names]
                yield Group(label, columns, shown, relatives, has_reference=named)
                continue
            levels, reduced = self.levels[term[0].source], pieces[0][0][1]
            baseline = str(levels.values[levels.baseline]) if reduced else None
            rows = levels.rows[levels.baseline] if reduced and levels.rows else 0
            yield Group(label, columns, list(map(str, self._shown(term[0], reduced))), relatives, baseline, rows, named)

    def alias_order(self) -> list[int] | None:
        """Where a category has a column for every level, the level that `ref` names comes last in its term."""
        if all(variable.ref is None for variable in self.categories):
            return None
        flags = self.reference_flags()
        order = [column for _, _, columns in self.spans() for column in sorted(columns, key=flags.__getitem__)]
        return None if order == sorted(order) else order

    def reference_flags(self) -> list[bool]:
        """For each column, whether it is of a level that `ref` names."""
        return [flag for pieces in self.pieces for piece in pieces for flag in self._reference_flags(piece)]

    def _reference_flags(self, piece: Piece) -> list[bool]:
        parts = []
        for variable, reduced in piece:
            named = None if reduced or variable.ref is None else self.levels[variable.source].baseline
            parts.append([k == named for k in range(self._size(variable, reduced))])
        return [any(flags) for flags in product(*reversed(parts))]  # in the order of the names

    @cached_property
    def _starts(self) -> list[tuple[Term, Piece, int]]:
        """Each piece, with its first column."""
        pieces = [(term, piece) for term, own in zip(self.terms, self.pieces) for piece in own]
        widths = (self._width(piece) for _, piece in pieces)
        return [(*both, start) for both, start in zip(pieces, accumulate(widths, initial=0))]

    def members(self) -> Iterator[dict[Variable, Level]]:
        """For each column, the level of each of its categories, and which column of each of its numbers."""
        for _, piece, _ in self._starts:
            choices = [self._shown(*own) if self.is_category(own[0]) else range(own[0].size or 1) for own in piece]
            for chosen in product(*reversed(choices)):
                yield dict(zip([variable for variable, _ in reversed(piece)], chosen))
