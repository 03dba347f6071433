"""The errors that users can catch, and the checks that options share."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any
lazy import annotationlib


class DownslopeError(Exception):
    """Base of every error that downslope raises on purpose."""


class DataError(DownslopeError, ValueError):
    """The data, a file or an option cannot be used as given."""


class FormulaError(DownslopeError, ValueError):
    """The formula cannot be read, or does not suit the table."""


class ColumnError(FormulaError, DataError):
    """A name matches no column, or several. Either the formula or the table may be at fault."""


class MissingGroupError(DataError, KeyError):
    """No group with a fit has that key."""

    __str__ = DataError.__str__


class DivergenceError(DownslopeError):
    """Descent moved away from the optimum.

    `fit` is the run so far (for `minimize` and `train`, see `history`), and `learning_rate` is one that
    works, where that is known.
    """

    fit: Any = None
    history: Any = None
    learning_rate: float | None = None


class ConvergenceError(DownslopeError):
    """A solver cannot reach its tolerance. For descent, `fit` is the run so far; otherwise None."""

    fit: Any = None
    history: Any = None


Failure = DivergenceError | ConvergenceError


class OptionError(DataError, TypeError):
    """There is no option of that name."""


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DataError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_flag(name: str, value: object) -> None:
    if type(value).__name__ != "bool":  # NumPy's has that name too
        raise DataError(f"{name} must be True or False; got {value!r}.")


def require_count(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | Integral) or int(value) < minimum:
        raise DataError(f"{name} must be a whole number, {minimum} or more; got {value!r}.")


def require_number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> None:
    """Refuse all but a number above 0 (or 0 itself, with `zero`) and under `below`."""
    is_number = isinstance(value, float | Real) and not isinstance(value, bool)
    if not (is_number and (0 < value < min(below, sys.float_info.max) or (zero and value == 0))):
        lower = "0 or more" if zero else "above 0"
        upper = "" if below == math.inf else f" and below {below:g}"
        raise DataError(f"{name} must be a finite number, {lower}{upper}; got {value!r}.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """As from the user's own line, however deep the call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("downslope."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def read_signature(function: Callable[..., object]) -> inspect.Signature:
    """Annotations may name what is imported only under TYPE_CHECKING. Such names stay unevaluated."""
    try:
        return inspect.signature(function)
    except Exception:  # evaluating an annotation can raise anything
        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)


def require_arguments(message: str, function: Callable[..., object], /, *positional: object, **named: object) -> None:
    """Refuse a function that cannot be called so."""
    try:
        read_signature(function).bind(*positional, **named)
    except TypeError as error:
        raise DataError(f"{message}: {error}.") from None
    except ValueError:  # one written in C may not tell
        pass
