"""History: the record of a run of descent."""

from dataclasses import dataclass, replace

from downslope.errors import DataError
from downslope.linalg.matrices import Array

MOST_CELLS = 20_000_000  # of a record of parameters: 160 MB


@dataclass(frozen=True, repr=False, eq=False)
class Steps:
    """Entry k of each array is the state after update k + 1. The loss is on all the fitted rows."""

    loss: Array
    coef: Array | None
    intercept: Array | None

    def __len__(self) -> int:
        return len(self.loss)

    def __repr__(self) -> str:
        return f"Steps({len(self)})"


@dataclass(frozen=True, repr=False, eq=False)
class History:
    """A run of descent. Entry k of each array is the state after k epochs."""

    loss: Array
    holdout_loss: Array | None
    coef: Array | None  # None where the parameters are a network's, or too many to keep
    intercept: Array | None
    converged: bool
    kept_epoch: int  # the last, or under `patience` the best
    distance: float  # from the kept epoch to the optimum, relative
    optimum: float | None = None  # the least possible loss, where that is known
    reduction: str = "mean"  # or "sum", where each loss is that many times the mean
    steps: Steps | None = None  # with record="step"

    @property
    def epochs(self) -> int:
        return len(self.loss) - 1

    def __repr__(self) -> str:
        return f"History(epochs={self.epochs}, loss={self.loss[self.kept_epoch]:.6g}, converged={self.converged})"

    def of_one_target(self) -> History:
        """Without the targets' axis."""
        steps = None if self.steps is None else _first_target(self.steps)
        return replace(_first_target(self), steps=steps)


def _first_target[Record: (History, Steps)](record: Record) -> Record:
    if record.coef is None or record.intercept is None:
        return record
    return replace(record, coef=record.coef[:, 0], intercept=record.intercept[:, 0])


def require_room(steps: int, parameters: int) -> None:
    if steps * parameters > MOST_CELLS:
        raise DataError(
            f"record='step' keeps at most {MOST_CELLS:,} numbers, and {steps:,} steps of {parameters:,} parameters "
            "are more. Use a larger batch_size or fewer epochs, or leave out record."
        )
