"""The members of a fit by least squares or ridge, which are kept side by side in arrays."""

from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
from msgspec.structs import astuple, replace

from downslope.design.dataset import Provenance
from downslope.design.formula_encoding import FormulaEncoding
from downslope.design.groups import INCOMPLETE, NO_ROWS
from downslope.estimators.estimate import Estimate
from downslope.estimators.squared_loss import squared_statistics, with_factor, without_factor
from downslope.inference.combinations import Measured, with_tests
from downslope.inference.covariance import f_tail
from downslope.linalg.dependence import Dependences, own_precision
from downslope.linalg.exact import Solution
from downslope.linalg.matrices import CACHED_CELLS, Array, as_ndarray
from downslope.linalg.rows import Block
from downslope.linalg.stack import Stack, StackedDependences
from downslope.linalg.system import system_of
from downslope.linalg.threads import thread_map
from downslope.results.fitted import ONLY_PREDICTS, Fitted, Sampling
from downslope.results.groups.members import Members
from downslope.results.identification import find_unidentified
from downslope.structs import Frozen


class Stacked(Frozen, Members, eq=False):
    stack: Stack
    encoding: FormulaEncoding  # without the keys
    missing: dict[str, Array]  # as `Grouping.missing`
    l2: float
    weighted: bool
    known_dependences: StackedDependences | None = None  # where the Stack has no factors to tell them from

    @cached_property
    def dependences(self) -> StackedDependences:
        return self.known_dependences or StackedDependences.of(self.stack, intercept=self.encoding.allows_intercept)

    def fitted(self, group: int) -> Fitted | str:
        if not self.stack.n[group]:
            return NO_ROWS
        missing = {name: int(counts[group]) for name, counts in self.missing.items() if counts[group]}
        provenance = Provenance(n_dropped=missing.pop(INCOMPLETE, 0), missing=missing)
        return Fitted(self._estimate(group), self.encoding, provenance, Sampling(self.weighted))

    def _estimate(self, group: int) -> Estimate:
        stack, intercept = self.stack, self.encoding.allows_intercept
        line, spread = stack.line(group), stack.spread[group].copy()
        if self.known_dependences is None:
            factor = stack.factor(group, intercept=intercept)
            return with_factor(Solution(line, system_of(factor, factor.penalty(self.l2)), spread), self.l2)
        known, place = self.known_dependences, self.known_dependences.places(np.array([group]))[0]
        own = None if place < 0 else Dependences(known.centre[place], known.directions[place])
        found = without_factor(
            line, stack.mass(group), spread, self.l2, ONLY_PREDICTS, intercept=intercept, dependences=own
        )
        return replace(found, aliased=~stack.kept[group], rank=int(self._ranks[group]))

    @cached_property
    def _ranks(self) -> Array:
        return (self.stack.kept.sum(axis=1) + self.encoding.allows_intercept) * (self.stack.n > 0)

    def counts(self) -> dict[str, Array]:
        n = self.stack.n
        dropped = self.missing.get(INCOMPLETE, np.zeros_like(n))
        return {"n": n, "n_dropped": dropped, "df_resid": np.maximum(n - self._ranks, 0)}

    def failures(self) -> dict[int, str]:
        return dict.fromkeys(np.flatnonzero(self.stack.n == 0).tolist(), NO_ROWS)

    def reorder_groups(self, order: Array) -> Stacked:
        known = self.known_dependences
        return replace(
            self,
            stack=Stack(*(values[order] for values in astuple(self.stack))),
            missing={name: counts[order] for name, counts in self.missing.items()},
            known_dependences=known and replace(known, groups=np.argsort(order)[known.groups]),
        )

    def coefficients(self, level: float) -> dict[str, Array]:
        step = 1 + CACHED_CELLS // self.stack.estimates[0].size
        runs = [slice(start, start + step) for start in range(0, len(self.stack.n), step)]
        tables = list(thread_map(partial(self._coefficients, level, self.counts()["df_resid"]), runs))
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        if self.known_dependences is None and self.encoding.groups():
            # A level that a group lacks has a column of zeros, which leaves the others identified.
            is_dependent = ~self.stack.kept & self.stack.root.any(axis=1)
            for group in np.flatnonzero(is_dependent.any(axis=1)).tolist():
                is_unidentified = find_unidentified(self._estimate(group), self.encoding)
                for values in columns.values():
                    values[group, is_unidentified] = np.nan
        return columns

    def _coefficients(self, level: float, df: Array, run: slice) -> dict[str, Array]:
        stack, terms = self.stack, slice(0 if self.encoding.allows_intercept else 1, None)
        has_rows = stack.n[run, None] > 0
        estimates = np.where(
            np.hstack([has_rows, stack.kept[run] & has_rows])[:, :, None], stack.estimates[run], np.nan
        )
        perfect = (stack.rmse[run] <= stack.rounding[run])[:, None]
        measured = Measured(estimates[:, terms], stack.errors[run, terms])
        return with_tests(measured, None if self.l2 else df[run, None, None], level, perfect)

    @np.errstate(all="ignore")
    def statistics(self) -> dict[str, Array]:
        stack, centred = self.stack, self.encoding.allows_intercept
        n, rank = stack.n[:, None], np.where(stack.n > self._ranks, self._ranks, np.nan)[:, None]
        mass = SimpleNamespace(n=n, weight=stack.weight[:, None], log_weight=stack.log_weight[:, None])
        rmse = np.where(n > 0, stack.rmse, np.nan)
        found = squared_statistics(rmse, stack.spread, mass, None if self.l2 else rank, centred=centred)
        if self.l2:
            return found
        f = np.where(rmse > stack.rounding, stack.explained / rmse**2 * (n - rank) / (rank - centred), np.nan)
        return found | {"f_statistic": f, "f_pvalue": f_tail(f, rank - centred, n - rank)}

    def predict(self, block: Block) -> Array:
        values = []
        for piece in block.pieces(CACHED_CELLS, dense=True):
            lines = self.stack.estimates.take(np.asarray(piece.group), axis=0)
            values.append(np.einsum("ij,ijk->ik", as_ndarray(piece.x), lines[:, 1:]) + lines[:, 0])
        return np.concatenate(values)

    @np.errstate(invalid="ignore", over="ignore")
    def hold(self, block: Block) -> Array:
        assert block.group is not None
        holds, known, done = self.stack.n[block.group] > 0, self.dependences, 0
        if not len(known.groups) or not len(doubtful := np.flatnonzero(known.places(block.group) >= 0)):
            return holds
        for piece in block.take(doubtful).pieces(CACHED_CELLS, dense=True):
            x, places = as_ndarray(piece.x), known.places(np.asarray(piece.group))
            directions = known.directions[places]
            gaps = np.abs(np.einsum("ij,ijk->ik", x - known.centre[places], directions))
            rounding = own_precision(piece) * np.einsum("ij,ijk->ik", np.abs(x), np.abs(directions))
            holds[doubtful[done : done + len(piece)]] = (gaps <= 1 + rounding).all(axis=1)
            done += len(piece)
        return holds
