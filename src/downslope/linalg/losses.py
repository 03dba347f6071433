"""The losses that a user can ask for. This file loads no numerical library, since the command's flags need it."""

from dataclasses import dataclass

from downslope.errors import DataError, require_number
from downslope.text import quoted


@dataclass(frozen=True)
class Huber:
    """Squared error within `k` scales of the line, and absolute error beyond: `loss=Huber(2)`.

    The scale is median(|residual|) / 0.6745. The default keeps 95% of the efficiency of least squares on normal errors.
    """

    k: float = 1.345

    def __post_init__(self) -> None:
        require_number("Huber's k", self.k)
        vars(self)["k"] = float(self.k)


@dataclass(frozen=True)
class Quantile:
    """The line that has a share `q` of the rows below it: `loss=Quantile(0.9)`."""

    q: float = 0.5

    def __post_init__(self) -> None:
        require_number("A quantile", self.q, below=1)
        vars(self)["q"] = float(self.q)


def loss_named(loss: object) -> Huber | Quantile | None:
    """None for the squared one."""
    if isinstance(loss, Huber | Quantile):
        return loss
    names = {"squared": None, "huber": Huber(), "median": Quantile()}
    if not (isinstance(loss, str) and loss.lower() in names):
        given = quoted(loss) if isinstance(loss, str) else loss
        raise DataError(f'loss must be "squared", "huber", "median", ds.Huber(k) or ds.Quantile(q); got {given}.')
    return names[loss.lower()]
