"""The Bowl of many columns: cross products are formed only for a working set, and all are checked from the rows."""

from contextlib import nullcontext

import numpy as np

from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.lasso.active_set import ActiveSet
from downslope.linalg.lasso.bowl import Bowl, Solutions
from downslope.linalg.lasso.columns import HeldColumns
from downslope.linalg.lasso.coordinates import descend_path
from downslope.linalg.lasso.costs import Costs, Watch
from downslope.linalg.matrices import Array, is_sparse
from downslope.linalg.threads import workers

AHEAD = LANES  # penalties that are solved before one product checks them all
NEARLY = 0.9  # of its cost: a column that is expected to be pulled this hard joins the working set
FEWEST_JOINING, FIRST_ROOM = 48, 256
SLACK = 1e-12  # by which a pull from the rows may exceed its cost, through rounding
MOST_DENSE = 4000  # columns in a working set; beyond that, coordinate descent is the quicker
FEW_ROWS = 1500  # with so few, sparse columns are worked on as dense ones; so are any that fit, without l1


class TooManyColumns(Exception):
    """The working set has outgrown the limit that it was given."""


class ManyColumns(Bowl):
    def __init__(self, columns: HeldColumns, limit: int | None = None) -> None:
        self.units, self._columns, self._limit = columns.units, columns, limit

    def pulls(self, target: int, u: Array) -> Array:
        if not u.any():
            return self._columns.first_pulls(target)
        return self._columns.products(self._columns.targets[[target]] - self._columns.combined(u[None]))[0]

    def compute_gram(self, columns: Array) -> Array | None:
        row_count = self._columns.x.shape[0]
        max_elements = (FEW_ROWS if is_sparse(self._columns.x) else MOST_DENSE) ** 2
        if len(columns) >= row_count or len(columns) * row_count > max_elements:
            return None
        self._columns.copy_into(rows := np.empty((len(columns), row_count)), np.arange(len(columns)), columns)
        return rows @ rows.T

    def path(self, target: int, costs: Costs, penalties: Array, watch: Watch, *, rough: bool = False) -> Solutions:
        rows, width = self._columns.x.shape
        found = Solutions(np.zeros((len(penalties), width)), np.zeros(len(penalties)))
        most = min(MOST_DENSE, max(3 * rows + 200, width // 2, 0 if penalties.any() else width))
        is_small = rows <= FEW_ROWS or (max(rows, width) <= MOST_DENSE and not penalties.any())
        most = most if is_small or not is_sparse(self._columns.x) else 0
        # Several penalties are checked on our own threads, beside which BLAS's would spin.
        with workers.hold() if len(penalties) > 1 else nullcontext():
            solved = self._exactly(target, costs, penalties, watch, found, self._limit or most) if most else 0
        if solved < len(penalties) and self._limit:
            raise TooManyColumns
        if solved < len(penalties):
            start = found.values[solved - 1].copy() if solved else costs.rest()
            rest = Solutions(*(part[solved:] for part in found))
            descend_path(self._columns, target, costs, penalties[solved:], start, watch, rest, rough=rough)
        return found

    def _exactly(self, target: int, costs: Costs, penalties: Array, watch: Watch, found: Solutions, most: int) -> int:
        """Fill in `found` as far as a working set of that many columns allows, and say how far that is."""
        working, solved = _WorkingSet(self._columns, target, costs), 0
        wanted = np.flatnonzero(costs.rest())
        if not len(wanted):
            excess = costs.outward(self.pulls(target, costs.rest())) - penalties[0] * costs.unit_cost
            wanted = working.most_pulled(excess)
        has_moved_on = False
        for _ in range(len(penalties) * (most + 1)):  # each round solves a penalty or enlarges the working set
            if solved == len(penalties) or not working.admit(wanted, most, keep_others=not has_moved_on):
                break
            ahead = penalties[solved : solved + AHEAD]
            values = np.array([working.solver.solve(l1, watch) for l1 in ahead])
            pulls = self._columns.products(working.residuals(values))
            excess = costs.outward(pulls) - np.outer(ahead, costs.unit_cost)
            excess[:, working.members] = -np.inf
            right = int(np.append((largest_excess := excess.max(axis=1)) <= SLACK, False).argmin())
            member_costs = costs.take(working.members)
            violations = member_costs.compute_violations(values, pulls[:, working.members], ahead[:, None])
            largest = np.maximum(violations.max(axis=1, initial=0.0), largest_excess)
            found.values[solved : solved + right, working.members] = values[:right]
            found.violations[solved : solved + right] = largest[:right]
            solved, has_moved_on = solved + right, right == len(ahead)
            watch.tick(right)
            if not has_moved_on:
                wanted = working.most_pulled(excess.max(axis=0) + (1 - NEARLY) * ahead[-1] * costs.unit_cost)
            elif solved < len(penalties):  # between two changes of the kept columns, pulls are straight in the penalty
                following = penalties[solved : solved + AHEAD][-1]
                trend = (following - ahead[-1]) / ((ahead[-1] - ahead[0]) or np.inf)
                expected = costs.outward(pulls[-1] + trend * (pulls[-1] - pulls[0]))
                wanted = working.most_pulled(
                    expected - NEARLY * following * costs.unit_cost, FEWEST_JOINING + len(working.members)
                )
        return solved


class _WorkingSet:
    def __init__(self, columns: HeldColumns, target: int, costs: Costs) -> None:
        self._columns, self._target, self._costs = columns, columns.targets[target], costs
        self.solver, self.members = ActiveSet(np.empty((0, 0))), np.empty(0, np.intp)
        self._rows = np.empty((0, len(self._target)))  # each slot's column

    def most_pulled(self, excess: Array, more: int = 0) -> Array:
        """Those with any excess; but no more than will about double the kept ones, lest most prove needless."""
        pulled, most = np.flatnonzero(excess > 0), more + FEWEST_JOINING + np.count_nonzero(self.solver.values)
        return pulled if len(pulled) <= most else np.sort(pulled[np.argpartition(-excess[pulled], most)[:most]])

    def admit(self, wanted: Array, most: int, *, keep_others: bool) -> bool:
        """Whether there is room. Idle columns that are no longer wanted may give up their slots."""
        size, new = len(self.members), wanted[~np.isin(wanted, self.members, kind="table")]
        unwanted = self.solver.idle() & ~np.isin(self.members, wanted, kind="table")
        spare = np.flatnonzero(unwanted)[: 0 if keep_others else len(new)]
        if (grown := size + len(new) - len(spare)) > most:
            return False
        if grown > len(self.solver.gram):
            self.solver, old = self.solver.with_room(min(most, max(2 * grown, FIRST_ROOM))), self._rows
            self._rows = np.empty((len(self.solver.gram), len(self._target)))
            self._rows[:size] = old[:size]
        slots = np.append(spare, np.arange(size, grown))
        self.members = np.append(self.members, new[len(spare) :])
        self.members[slots] = new
        self._columns.copy_into(self._rows, slots, new)
        joined = self._rows[slots] if len(spare) else self._rows[size:grown]
        products = joined @ self._rows[:grown].T
        self.solver.gram[slots, :grown], self.solver.gram[:grown, slots] = products, products.T
        self.solver.fill(slots, joined @ self._target, self._costs.take(new))
        return True

    def residuals(self, values: Array) -> Array:
        return self._target - values @ self._rows[: len(self.members)]
