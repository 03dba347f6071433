"""A user's `bounds` and `exempt`, on the columns of one fit."""

from collections.abc import Mapping
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from downslope.design.dataset import Encoding
from downslope.errors import DataError
from downslope.inference.claims import Names
from downslope.linalg.lasso.costs import Limits
from downslope.linalg.matrices import Array
from downslope.text import loosely, printable, quoted


def limits_on(encoding: Encoding, bounds: Any, exempt: tuple[Any, ...]) -> Limits:
    limits, width = Limits.none(len(encoding.names)), len(encoding.names)
    names = cache(lambda: Names(encoding.names, encoding.term_columns(), intercept=False))
    places = cache(lambda: {name: place for place, name in enumerate(encoding.names)})

    def columns_of(name: Any, option: str) -> list[int]:
        if (is_place := isinstance(name, Integral) and not isinstance(name, bool)) and str(name) not in places():
            if not (0 <= int(name) < width):
                raise DataError(f"{option}: there is no column {name}; positions run from 0 to {width - 1:,}.")
            return [int(name)]
        if not (isinstance(name, str) or is_place):
            raise DataError(f"{option} takes the names or positions of columns; got {name!r}.")
        if own := [str(name)] if str(name) in places() else names().matches(str(name)):
            return [places()[match] for match in own]
        if loosely(str(name)) == "intercept" and option == "exempt":
            return []
        hint = "The intercept cannot be bounded." if loosely(str(name)) == "intercept" else names().hint_for(str(name))
        raise DataError(f"{option}: there is no coefficient or term {quoted(name)}. {hint}")

    for name in exempt:
        limits.exempt[columns_of(name, "exempt")] = True
    if isinstance(bounds, Mapping):
        for name, ends in bounds.items():
            own = columns_of(name, "bounds")
            low, high = _ends(ends, [encoding.names[k] for k in own], f"The bounds of {quoted(name)}")
            limits.low[own], limits.high[own] = np.maximum(limits.low[own], low), np.minimum(limits.high[own], high)
    elif bounds is not None:
        limits.low[:], limits.high[:] = _ends(bounds, encoding.names, "bounds")
    for column in np.flatnonzero((limits.low > limits.high) | (limits.low == np.inf) | (limits.high == -np.inf))[:1]:
        raise DataError(
            f"The bounds of {printable(encoding.names[column])} cross, and leave it no value: the low is "
            f"{limits.low[column]:g} and the high {limits.high[column]:g}. Write them as (low, high)."
        )
    return limits


def _ends(given: Any, names: list[str], what: str) -> tuple[Array, Array]:
    if len(names) == 2 and _may_be_pairs(given):
        raise DataError(
            f"{what} could be each column's (low, high), or the lows and then the highs. Write "
            f"{{{names[0]!r}: (low, high), {names[1]!r}: (low, high)}}."
        )
    try:
        low, high = (
            _end(end, names, missing)
            for end, missing in zip(() if isinstance(given, str) else given, (-np.inf, np.inf), strict=True)
        )
        if not np.isnan([low, high]).any():
            return low, high
    except TypeError, ValueError, KeyError:
        pass
    each = f", or one for each of the {len(names):,} columns" if len(names) > 1 else ""
    raise DataError(
        f"{what} must be (low, high), where an end is a number or None{each}; got {quoted(given)}. For some columns "
        "only, give {name: (low, high)}."
    )


def _may_be_pairs(given: Any) -> bool:
    """As scipy.optimize.minimize takes them. Its lsq_linear, like us, takes a tuple of two lists or arrays."""
    if not (isinstance(given, list | tuple) and all(isinstance(end, list | tuple) for end in given)):
        return False
    return isinstance(given, list) or all(isinstance(end, tuple) for end in given)


def _end(end: Any, names: list[str], missing: float) -> Array:
    if hasattr(end, "keys") and list(end.keys()) != list(range(len(names))):  # a series with labels
        by_name = {str(name): value for name, value in end.items()}
        end = [by_name[name] for name in names]
    values = np.array(end, dtype=object)
    return np.broadcast_to(np.where(np.equal(values, np.array(None)), missing, values).astype(np.float64), len(names))
