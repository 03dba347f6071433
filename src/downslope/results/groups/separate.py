"""Members that were fitted one by one, by any estimator."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Provenance
from downslope.design.formula_encoding import FormulaEncoding
from downslope.linalg.matrices import Array
from downslope.linalg.path import Path
from downslope.linalg.rows import Block
from downslope.results.fitted import Fitted
from downslope.results.groups.members import Grouped, Members
from downslope.results.tables import coefficient_columns
from downslope.structs import Frozen


class Separate(Frozen, Members, eq=False):
    """At least one has a fit. A block of new rows is of one group."""

    members: Sequence[Fitted | str]
    targets: int
    unfitted: Mapping[int, tuple[int, int]]  # for the groups without a fit, their rows: usable and dropped

    def fitted(self, group: int) -> Fitted | str:
        return self.members[group]

    def failures(self) -> dict[int, str]:
        return {group: own for group, own in enumerate(self.members) if isinstance(own, str)}

    def reorder_groups(self, order: Array) -> Separate:
        groups = order.tolist()
        unfitted = {index: self.unfitted[group] for index, group in enumerate(groups) if group in self.unfitted}
        return Separate([self.members[group] for group in groups], self.targets, unfitted)

    def _side_by_side(self, named: Callable[[Fitted], Mapping[str, Array]]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for group, own in enumerate(self.members):
            for name, values in ({} if isinstance(own, str) else named(own)).items():
                if name not in found:
                    found[name] = np.full((len(self.members), *values.shape), np.nan)
                found[name][group] = values
        return found

    def coefficients(self, level: float) -> dict[str, Array]:
        return self._side_by_side(lambda fitted: coefficient_columns(fitted, level))

    def counts(self) -> dict[str, Array]:
        rows = [
            (*self.unfitted[group], 0)
            if isinstance(own, str)
            else (own.estimate.mass.n, own.n_dropped, own.estimate.df_resid)
            for group, own in enumerate(self.members)
        ]
        return dict(zip(("n", "n_dropped", "df_resid"), np.array(rows, np.int64).T))

    def statistics(self) -> dict[str, Array]:
        return self._side_by_side(_statistics)

    def predict(self, block: Block) -> Array:
        own = self._member_of(block)
        return np.zeros((len(block), self.targets)) if isinstance(own, str) else own.estimate.line.predict(block)

    def hold(self, block: Block) -> Array:
        if isinstance(own := self._member_of(block), str) or own.estimate.dependences is None:
            return np.full(len(block), not isinstance(own, str))
        return own.estimate.dependences.hold(block)

    def _member_of(self, block: Block) -> Fitted | str:
        assert block.group is not None
        return self.members[block.group[0]]


def separately(
    encoding: FormulaEncoding,
    source: Provenance,
    members: Sequence[Fitted | str],
    unfitted: Mapping[int, tuple[int, int]],
) -> Grouped:
    designs = tuple(None if isinstance(own, str) else cast(FormulaEncoding, own.encoding).design for own in members)
    return Grouped(replace(encoding, members=designs), source, Separate(members, len(encoding.targets), unfitted))


def _statistics(fitted: Fitted) -> dict[str, Array]:
    estimate, found = fitted.estimate, dict(fitted.estimate.description.statistics)
    if fitted.covariance:
        test = fitted.overall_test()
        found |= {"f_statistic": test.f_statistic, "f_pvalue": test.p_value}
    if isinstance(estimate.path, Path):
        found[estimate.path.kind] = np.full(len(estimate.spread), estimate.path.penalty())
    if scores := fitted.held_out:
        found |= {"holdout_rmse": np.atleast_1d(scores.rmse), "holdout_r2": np.atleast_1d(scores.r2)}
    return found
