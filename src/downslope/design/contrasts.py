"""Which categories of each term keep their baseline, so that no column repeats earlier ones.

A category in full is its reduced form plus a constant. So a term spans one piece for each subset of its
categories; it keeps the pieces that no earlier term has, and joins them again where it can.
"""

from collections.abc import Callable, Iterator
from itertools import product

from downslope.design.formula import Term
from downslope.design.variables import Variable

# Each variable, and whether its baseline level is left out.
Piece = tuple[tuple[Variable, bool], ...]


def pieces_of(terms: list[Term], is_category: Callable[[Variable], bool], *, intercept: bool) -> Iterator[list[Piece]]:
    """For each term, its pieces."""
    spanned: set[frozenset[tuple[Variable, bool]]] = {frozenset()} if intercept else set()
    for term in terms:
        choices = [[(variable, True), None] if is_category(variable) else [(variable, False)] for variable in term]
        subsets = [tuple(filter(None, choice)) for choice in product(*choices)]
        new = [piece for piece in subsets if frozenset(piece) not in spanned]
        spanned.update(map(frozenset, new))
        yield _joined(new)


def _joined(pieces: list[Piece]) -> list[Piece]:
    kept: list[Piece] = []
    for piece in sorted(pieces, key=len):
        members = set(piece)
        for smaller in kept:
            extra = members.difference(smaller)
            if len(piece) == len(smaller) + 1 and len(extra) == 1 and next(iter(extra))[1]:
                whole = tuple((variable, reduced and (variable, True) not in extra) for variable, reduced in piece)
                kept = _joined([*(other for other in kept if other != smaller), whole])
                break
        else:
            kept.append(piece)
    return kept
