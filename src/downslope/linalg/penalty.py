"""Scaled: a penalty that does not depend on the columns' units."""

from typing import Any, SupportsIndex

from downslope.errors import DataError


class Scaled(float):
    """A penalty on the columns divided by their weighted standard deviation (over n): `l2=Scaled(0.1)`.

    A plain number acts on the columns as given. Python's `*`, `/` and `round` keep a Scaled one; NumPy does not.
    """

    __slots__ = ()

    def __new__(cls, l2: float | str) -> Scaled:
        try:
            return super().__new__(cls, l2)
        except TypeError, ValueError:
            raise DataError(f"Scaled takes a number; got {l2!r}.") from None

    def __round__(self, digits: SupportsIndex | None = None) -> Any:
        return round(float(self)) if digits is None else Scaled(round(float(self), digits))

    def __repr__(self) -> str:
        return f"Scaled({float(self)!r})"

    def __mul__(self, other: object) -> Any:
        return Scaled(float(self) * other) if isinstance(other, int | float) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: object) -> Any:
        return Scaled(float(self) / other) if isinstance(other, int | float) else NotImplemented


def in_short(penalty: float) -> str:
    """A Scaled one has all the digits that it takes to give it back."""
    short = f"{penalty:.3g}"
    if not isinstance(penalty, Scaled):
        return short
    return f"Scaled({short})" if float(short) == penalty else repr(penalty)
