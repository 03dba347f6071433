"""Picking coefficients by their names or their terms', for tables and pictures."""

from collections.abc import Sequence

from downslope.errors import DataError
from downslope.inference.claims import Names
from downslope.results.fitted import Fitted
from downslope.text import quoted


def names_of(fitted: Fitted) -> Names:
    return Names(fitted.terms, fitted.encoding.term_columns(), intercept=fitted.estimate.intercept)


def selected(fits: Sequence[Fitted], wanted: object, option: str) -> list[str]:
    """In the order wanted. Each name must be in at least one of the fits."""
    known, found = list(map(names_of, fits)), []
    for name in wanted if isinstance(wanted, list | tuple | set) else [wanted]:
        if not isinstance(name, str):
            raise DataError(f"{option} takes names of coefficients or terms; got {name!r}.")
        if not (own := [match for names in known for match in names.matches(name)]):
            raise DataError(f"{option}: there is no coefficient or term {quoted(name)}. {known[-1].hint_for(name)}")
        found += own
    return list(dict.fromkeys(found))
