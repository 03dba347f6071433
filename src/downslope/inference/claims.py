"""Claims about coefficients, such as `a + 2 * b = 1`, read by a parser of our own. Nothing is evaluated."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from downslope.design.dataset import TermColumns
from downslope.errors import DataError, FormulaError
from downslope.linalg.matrices import Array
from downslope.text import listed, loosely, quoted

MAX_LENGTH, MAX_NESTING = 100_000, 30
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])")
_SYMBOL = re.compile(r"\*\*|[<>!=]=|[-+*/^(),=<>]")
_NAME_PART = re.compile(r"`[^`]+`|[\w.]+|\s*:\s*")
_LEVEL = re.compile(r"\[(?:T\.)?[\[(][^\]]*\]\]|\[[^\]]*\]")  # that of cut() has brackets of its own
_IN_CALL = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[()]""")


class ClaimError(FormulaError, DataError):
    """The claim cannot be read or tested. Either it or the fit may be at fault."""


class Claim(NamedTuple):
    """weights @ (the intercept, then the coefficients) = value"""

    text: str
    weights: Array
    value: float
    term: TermColumns | None = None  # where it is one of those that a term's name alone stands for


class Names:
    """What a claim may name. Spaces, backticks, letter case and the kind of quotes matter only to tell two apart."""

    def __init__(self, parameters: Sequence[str], terms: Sequence[TermColumns], *, intercept: bool) -> None:
        self.parameters, self.size, self._first = parameters, len(parameters) + (not intercept), int(not intercept)
        self._terms = [term for term in terms if term.columns]
        self._alike = defaultdict(list)
        for position, name in enumerate(parameters):
            self._alike[loosely(name)].append(position)

    def place_of(self, written: str) -> int | None:
        """Among a claim's weights."""
        found = self._alike.get(loosely(written), [])
        found = [k for k in found if self.parameters[k].replace("`", "") == written.replace("`", "")] or found
        if len(found) > 1:
            raise ClaimError(f"{quoted(written)} could be any of {listed([self.parameters[k] for k in found])}.")
        return found[0] + self._first if found else None

    def term_named(self, written: str) -> TermColumns | None:
        """By its name, with the parts of an interaction in any order; or by the one column that it alone is of."""
        parts = sorted(loosely(written).split(":"))
        found = [term for term in self._terms if sorted(loosely(term.term).split(":")) == parts]
        found = found or [term for term in self._terms if sorted(map(loosely, term.inputs)) == parts]
        return found[0] if len(found) == 1 else None

    def matches(self, written: str) -> list[str]:
        """The parameter of this name, or else those of the term."""
        if (place := self.place_of(written)) is not None:
            return [self.parameters[place - self._first]]
        return [] if (term := self.term_named(written)) is None else list(map(self.of_column, term.columns))

    def hint_for(self, written: str) -> str:
        if own := self.matches(written):
            return f"Its coefficients are {listed(own)}."
        close = get_close_matches(written.strip("`")[:200], [name[:200] for name in self.parameters], n=1)
        return f"Did you mean `{listed(close)}`?" if close else f"The fit has {listed(self.parameters)}."

    def of_column(self, column: int) -> str:
        return self.parameters[column + 1 - self._first]


def parse_claims(text: object, names: Names) -> list[Claim]:
    if not isinstance(text, str):
        raise ClaimError(f'A claim is text, such as "a + 2 * b = 1"; got {type(text).__name__}.')
    if len(text) > MAX_LENGTH:
        raise ClaimError(f"The claim has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    with np.errstate(all="ignore"):
        return _Parser(text, names).claims()


class _Token(NamedTuple):
    kind: str  # "number", "name", or the symbol itself; "" at the end
    start: int
    stop: int


class _Parser:
    """Each rule gives a sum as its weights, with its constant last."""

    def __init__(self, text: str, names: Names) -> None:
        self._text, self._names, self._at = text, names, 0
        self._tokens = [*self._scan(), _Token("", len(text), len(text))]

    def _scan(self) -> Iterator[_Token]:
        text, start = self._text, 0
        while (start := len(text) - len(text[start:].lstrip())) < len(text):
            if number := _NUMBER.match(text, start):
                token = _Token("number", start, number.end())
            elif symbol := _SYMBOL.match(text, start):
                token = _Token(symbol[0], start, symbol.end())
            else:
                token = _Token("name", start, self._end_of_name(start))
            yield token
            start = token.stop

    def _end_of_name(self, start: int) -> int:
        """A name runs on through its brackets and colons, as `log(x):g[T.b]` does."""
        text, end = self._text, start
        while True:
            if part := _NAME_PART.match(text, end) or (end > start and _LEVEL.match(text, end)):
                end = part.end()
            elif text.startswith("(", end):
                end = self._end_of_call(end)
            elif end > start:
                return end
            else:
                raise self._unreadable(start, f"{quoted(text[start])} cannot stand here")

    def _end_of_call(self, start: int) -> int:
        depth = 0
        for found in _IN_CALL.finditer(self._text, start):
            if not (depth := depth + {"(": 1, ")": -1}.get(found[0], 0)):
                return found.end()
        raise self._unreadable(start, "a bracket is never closed")

    def claims(self) -> list[Claim]:
        found = self._equation()
        while self._take(","):
            found += self._equation()
        if (token := self._tokens[self._at]).kind in ("<", ">", "<=", ">=", "!="):
            raise self._unreadable(token.start, "only equalities are tested; for one side, halve the p-value")
        self._expect("")
        return found

    def _equation(self) -> list[Claim]:
        first, following = self._tokens[self._at], self._tokens[min(self._at + 1, len(self._tokens) - 1)]
        if first.kind == "name" and following.kind in ("", ",") and (claims := self._whole_term(first)):
            self._at += 1
            return claims
        sides = [self._side()]
        while self._take("=", "=="):
            sides.append(self._side())
        sides += [("0", np.zeros(self._names.size + 1))] if len(sides) == 1 else []
        return [self._claim(f"{left} = {right}", a - b) for (left, a), (right, b) in pairwise(sides)]

    def _whole_term(self, token: _Token) -> list[Claim]:
        term = (
            None
            if self._names.place_of(self._written(token)) is not None
            else self._names.term_named(self._written(token))
        )
        if term is None:
            return []
        return [
            Claim(f"{self._names.of_column(k)} = 0", np.eye(1, self._names.size, k + 1)[0], 0.0, term)
            for k in term.columns
        ]

    def _claim(self, text: str, difference: Array) -> Claim:
        if not np.isfinite(difference).all():
            raise ClaimError(f"The claim {quoted(text)} divides by zero, or has too large a number.")
        if not difference[:-1].any():
            raise ClaimError(
                f"The claim {quoted(text)} says nothing about a coefficient. Put a name like 2015 in backticks."
            )
        return Claim(text, difference[:-1], -float(difference[-1]))

    def _side(self) -> tuple[str, Array]:
        start, total = self._tokens[self._at].start, self._sum(0)
        return self._text[start : self._tokens[self._at - 1].stop], total

    def _sum(self, depth: int) -> Array:
        if depth > MAX_NESTING:
            raise ClaimError(f"The claim's brackets are nested more than {MAX_NESTING} deep.")
        total = self._product(depth)
        while sign := self._take("+", "-"):
            total = total + self._product(depth) if sign == "+" else total - self._product(depth)
        return total

    def _product(self, depth: int) -> Array:
        total = self._power(depth)
        while sign := self._take("*", "/"):
            factor = self._power(depth)
            if factor[:-1].any() and (sign == "/" or total[:-1].any()):
                raise self._not_linear("it multiplies coefficients, or divides by one. For a / b = 2, write a = 2 * b")
            total = (
                total / factor[-1] if sign == "/" else factor * total[-1] if factor[:-1].any() else total * factor[-1]
            )
        return total

    def _power(self, depth: int) -> Array:
        sign = 1.0
        while symbol := self._take("+", "-"):
            sign = -sign if symbol == "-" else sign
        base = self._atom(depth)
        if self._take("^", "**"):
            if (exponent := self._atom(depth))[:-1].any() or base[:-1].any():
                raise self._not_linear("it has a power of a coefficient")
            base[-1] **= exponent[-1]
        return sign * base

    def _atom(self, depth: int) -> Array:
        token, found = self._tokens[self._at], np.zeros(self._names.size + 1)
        if self._take("number"):
            found[-1] = float(self._written(token))
        elif self._take("name"):
            found[self._place_of(token)] = 1.0
        else:
            self._expect("(")
            found = self._sum(depth + 1)
            self._expect(")")
        return found

    def _place_of(self, token: _Token) -> int:
        written = self._written(token)
        if (place := self._names.place_of(written)) is not None:
            return place
        if self._tokens[self._at].kind == "name":
            raise self._unreadable(token.stop, "a name with spaces or symbols needs backticks")
        if (call := re.fullmatch(r"[\w.]+\((.+)\)", written)) and self._names.place_of(call[1]) is not None:
            raise self._not_linear(f"it has a function of a coefficient, and the fit has no term {quoted(written)}")
        raise ClaimError(f"There is no coefficient {quoted(written.strip('`'))}. {self._names.hint_for(written)}")

    def _written(self, token: _Token) -> str:
        return self._text[token.start : token.stop]

    def _take(self, *kinds: str) -> str:
        kind = self._tokens[self._at].kind
        self._at += kind in kinds
        return kind if kind in kinds else ""

    def _expect(self, kind: str) -> None:
        if (token := self._tokens[self._at]).kind != kind:
            problem = f"{quoted(self._written(token))} was not expected" if token.kind else "it ends too soon"
            raise self._unreadable(token.start, problem)
        self._at += 1

    def _unreadable(self, place: int, problem: str) -> ClaimError:
        return ClaimError(
            f"The claim {quoted(self._text)} cannot be parsed at character {place + 1}: {problem}. Write it as "
            '"a + 2 * b = 1", with odd names in backticks.'
        )

    def _not_linear(self, problem: str) -> ClaimError:
        return ClaimError(f"The claim {quoted(self._text)} is not linear: {problem}.")
