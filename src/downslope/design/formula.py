"""The formula's term algebra: `y ~ a * b - a:b` becomes lists of terms, once the columns are known."""

import ast
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from downslope.design.calls import NAME, NUMBER, STRING
from downslope.design.variables import Variable, column_variable, parse_variable
from downslope.errors import FormulaError
from downslope.structs import Frozen
from downslope.tables.detection import spelt
from downslope.tables.lags import columns_read, steps_to
from downslope.text import quoted

MAX_LENGTH = 100_000
MAX_NESTING = 30
MAX_WIDTH = 5_000
MAX_ORDER = 10  # variables in one interaction
MAX_FACTORS = 20
NAME_PARTS = 4  # words in a column's name such as a-b-c-d, for telling it from terms

Term = tuple[Variable, ...]
# A Variable, ".", or (operator, operands). The operands of "+" and "*" are (sign, node) pairs: for "*", a sign is
# * or /. Those of "^" are a node and a number.
Node = Any

_TOKEN = re.compile(rf"{NUMBER}(?!\w)|{NAME}|{STRING}|\*\*|\d\w*|\S")
_POWER_HINT = "For a power, write I(x^2) or poly(x, 2); for all interactions of two, (a + b + c)^2."
_PARTS_HINT = (
    "Write absorbed factors as y ~ x | firm + year, instruments as y ~ x | price ~ cost, and both as "
    "y ~ x | firm | price ~ cost. Clusters are the option cluster."
)
_FACTORS_HINT = "After |, join factors with +, and write a pair as state^year. For a slope by level, put g:x before |."
_SHELL_HINT = (
    " In a shell, put the formula in single quotes: inside double quotes, the shell removes names in backticks."
)


class Formula(Frozen):
    text: str
    responses: tuple[Variable, ...]
    right: Node
    intercept: bool
    variables: tuple[Variable, ...]  # all that are written, even those taken away
    squared: tuple[Variable, ...]  # those crossed with themselves, as in x * x
    nested: tuple[tuple[Variable, ...], ...]  # those of each run of terms with a / in it
    absorbed: tuple[Term, ...] = ()
    instrumented: tuple[Term, ...] = ()
    instruments: tuple[Term, ...] = ()
    by: Term = ()  # the keys of groups, which are no part of the text

    def grouped_by(self, keys: Term) -> Formula:
        for lag in (name for variable in self.variables for name in variable.inputs):
            if not all(step.keys.by for step in steps_to(lag)):
                raise FormulaError(
                    f"{lag} would take values from other groups' rows. Say within which rows it counts, as in "
                    f"lag(x, by={'^'.join(spelt(key.inputs[0]) for key in keys)}); likewise for lead and diff."
                )
        return replace(self, variables=tuple(dict.fromkeys(self.variables + keys)), by=keys)

    @cached_property
    def names(self) -> list[str]:
        inputs = [name for variable in self.variables for name in variable.inputs]
        return list(dict.fromkeys(column for name in inputs for column in columns_read(name)))

    @cached_property
    def unspaced(self) -> list[str]:
        """Each run of names and operators without a space between them, such as x-z, and its shorter runs."""
        found = []
        for run in re.findall(r"[\w.]+(?:[-+*:/][\w.]+)+", re.sub(r"`[^`]*`|(?<=\w)\([^()]*\)", " ", self.text)):
            parts = re.split(r"([-+*:/])", run)
            spans = [(k, k + length) for k in range(0, len(parts), 2) for length in range(3, 2 * NAME_PARTS, 2)]
            found += ["".join(parts[start:stop]) for start, stop in spans if stop <= len(parts)]
        return found

    def uses_pi(self) -> bool:
        names = (getattr(node, "id", "") for variable in self.variables for node in ast.walk(variable.tree))
        return "pi" in self.text and "pi" in names

    def terms(self, rest: list[str]) -> list[Term]:
        """In formulaic's order: by degree, then as written. `rest` are the columns that `.` stands for."""
        terms = sorted(_expand(self.right, rest).values(), key=len)
        for response in self.responses:
            if (response,) in (*terms, *self.absorbed, *self.instrumented, *self.instruments):
                raise FormulaError(f"{response.label} is on both sides of the formula. Remove it from the right.")
        uses = Counter(map(frozenset, (*terms, *self.instrumented, *self.instruments)) if self.instruments else ())
        if twice := [term for term in (*self.instrumented, *self.instruments) if uses[frozenset(term)] > 1]:
            raise FormulaError(
                f"{term_label(twice[0])} is in two parts of the formula. In y ~ x | price ~ cost, write each term "
                "once: x is its own instrument, and price is a regressor."
            )
        return [*terms, *self.instrumented]


def term_label(term: Term) -> str:
    return ":".join(variable.label for variable in term)


@lru_cache(32)  # a loop over tables or days parses its formula once
def parse(text: str) -> Formula:
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"The formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Try `y ~ .`")
    return _Parser(text).formula()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text))
        self._at = 0
        self._squared: list[Variable] = []
        self._nested: list[tuple[Variable, ...]] = []
        self._written: list[Variable] = []
        self._intercept = True

    def formula(self) -> Formula:
        tokens = [token[0] for token in self._tokens]
        depths = accumulate({"(": 1, ")": -1}.get(token, 0) for token in tokens)
        parts = "".join(token for token, depth in zip(tokens, depths) if token in ("~", "|") and depth <= 0)
        if "|" in parts and parts not in ("~|", "~|~", "~||~"):
            raise FormulaError(f"{_PARTS_HINT} Got {quoted(self._text)}.")
        if "~" not in tokens or parts.startswith("~~"):
            raise FormulaError(f'A formula has one ~, as in "price ~ area + district"; got {quoted(self._text)}.')
        responses = [self._atom(0)]
        while self._take("+"):
            responses.append(self._atom(0))
        if self._peek() in ("-", "*", "/", ":") or not all(isinstance(node, Variable) for node in responses):
            raise self._error("The left side must be a column or a call; write arithmetic as I(a / b).")
        self._expect("~")
        right = self._sum(0)
        intercept = self._intercept
        absorbed = self._factors() if parts in ("~|", "~||~") else ()
        instrumented, instruments = (self._terms_after(mark) if parts.endswith("|~") else () for mark in "|~")
        self._expect("")
        return Formula(
            self._text.strip(),
            tuple(dict.fromkeys(responses)),
            right,
            intercept,
            tuple(dict.fromkeys(self._written)),
            tuple(self._squared),
            tuple(self._nested),
            absorbed,
            instrumented,
            instruments,
        )

    def _factors(self) -> tuple[Term, ...]:
        """As in `| firm + state^year`."""
        self._expect("|")
        if self._take("0"):
            return ()
        factors = [self._factor()]
        while self._take("+"):
            factors.append(self._factor())
        if self._peek() in ("[", "*", "/", "-"):
            raise self._error(_FACTORS_HINT)
        if len(distinct := _collect(factors)) > MAX_FACTORS:
            raise FormulaError(f"The formula absorbs more than {MAX_FACTORS} factors, which is the limit.")
        return tuple(distinct.values())

    def _factor(self) -> Term:
        variables: list[Variable] = []
        while not variables or self._take("^", ":"):
            if self._peek() in ("(", ".") or (variable := self._atom(0)).size or next(variable.bases(), None):
                raise self._error(_PARTS_HINT if "~" in self._text.partition("|")[2] else _FACTORS_HINT)
            variables.append(variable)
        return tuple(dict.fromkeys(variables))

    def _terms_after(self, mark: str) -> tuple[Term, ...]:
        self._expect(mark)
        node = self._sum(1)
        if (terms := _expand(node, [])).keys() != _expand(node, [""]).keys() or not terms:
            raise self._error("Name the instrumented terms and their instruments one by one, without a dot.")
        return tuple(sorted(terms.values(), key=len))

    def _sum(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise FormulaError(f"The formula's brackets are nested more than {MAX_NESTING} deep.")
        operands, sign = [], self._take("-") or "+"
        while sign:
            if self._peek() in ("0", "1") and depth == 0:
                self._intercept = (self._take("0", "1") == "1") == (sign == "+")
            else:
                operands.append((sign, self._product(depth)))
            sign = self._take("+", "-")
            if sign == "+" and self._peek() == "-" and self._peek(1) == "1":
                sign = self._take("-")
        return "+", operands

    def _product(self, depth: int) -> Node:
        operands, sign, first = [], "*", len(self._written)
        while sign:
            operands.append((sign, self._interaction(depth)))
            sign = self._take("*", "/")
        if any(sign == "/" for sign, _ in operands):
            self._nested.append(tuple(self._written[first:]))
        self._note_repeats([operand for _, operand in operands])
        return operands[0][1] if len(operands) == 1 else ("*", operands)

    def _interaction(self, depth: int) -> Node:
        operands = [self._power(depth)]
        while self._take(":"):
            operands.append(self._power(depth))
        self._note_repeats(operands)
        return operands[0] if len(operands) == 1 else (":", operands)

    def _note_repeats(self, operands: list[Node]) -> None:
        if len(operands) > 1:
            written = Counter(operand for operand in operands if isinstance(operand, Variable))
            self._squared += [variable for variable, count in written.items() if count > 1]

    def _power(self, depth: int) -> Node:
        base = self._atom(depth)
        if not self._take("^", "**"):
            return base
        if not re.fullmatch("[1-9]|10", self._peek()) or len(_expand(base, ["", " "])) < 2:
            raise self._error(_POWER_HINT)
        return "^", (base, int(self._take(self._peek())))

    def _atom(self, depth: int) -> Node:
        if self._take("."):
            return "."
        if self._take("("):
            inner = self._sum(depth + 1)
            self._expect(")")
            return inner
        token = self._peek()
        if re.fullmatch(NUMBER, token) and self._peek(1) == "|":
            raise self._error(f"There are no random effects. {_PARTS_HINT}")
        if re.fullmatch(NUMBER, token):
            raise self._error("The only numbers among terms are + 0 and + 1; write arithmetic as I(2 * x) or I(x / 2).")
        if not re.fullmatch(NAME, token):
            if token in ("", "+", "-", "~", "*", ":", ")", "|"):
                raise self._error("A term is missing." + _SHELL_HINT)
            raise self._unexpected()
        if self._peek(1) == "(" and not token.startswith("`"):
            variable = parse_variable(self._call())
        else:
            self._at += 1
            variable = column_variable(token.strip("`"))
        self._written.append(variable)
        return variable

    def _call(self) -> str:
        first, depth = self._tokens[self._at], 0
        for self._at in range(self._at + 1, len(self._tokens)):  # noqa: B020
            depth += {"(": 1, ")": -1}.get(self._peek(), 0)
            if self._peek() == "(" and self._peek(1) == ")":
                raise self._error("A call has nothing in its brackets." + _SHELL_HINT)
            if depth == 0:
                self._at += 1
                return self._text[first.start() : self._tokens[self._at - 1].end()]
        raise self._error("A bracket is never closed.")

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead][0] if self._at + ahead < len(self._tokens) else ""

    def _take(self, *wanted: str) -> str:
        token = self._peek() if self._peek() in wanted else ""
        self._at += 1 if token else 0
        return token

    def _expect(self, token: str) -> None:
        if self._peek() != token:
            raise self._unexpected()
        self._at += 1

    def _unexpected(self) -> FormulaError:
        token = self._peek()
        if token in ("^", "**"):
            return self._error(_POWER_HINT)
        if token in ("|", "~"):
            return self._error(_PARTS_HINT)
        if token in ("<", ">", "=", "!", "&"):
            return self._error("Put a condition inside I(), as in I(x > 3).")
        if token in ("", "`"):
            return self._error(f"A {'backtick' if token else 'bracket'} is never closed.")
        return self._error(
            f"{quoted(token)} was not expected. Join terms with +, and put a name with spaces or symbols in "
            "backticks: `floor area`."
        )

    def _error(self, problem: str) -> FormulaError:
        place = self._tokens[self._at].start() if self._at < len(self._tokens) else len(self._text)
        return FormulaError(f"Cannot read the formula {quoted(self._text)} at character {place + 1}. {problem}")


Terms = dict[frozenset[Variable], Term]  # a:b and b:a are one term, named as it was first written


def _expand(node: Node, rest: list[str]) -> Terms:
    if isinstance(node, Variable):
        return _collect([(node,)])
    if node == ".":
        return _collect((column_variable(name),) for name in rest)
    operator, operands = node
    if operator == "+":
        terms: Terms = {}
        for sign, operand in operands:
            for members, term in _expand(operand, rest).items():
                if sign == "+":
                    terms.setdefault(members, term)
                else:
                    terms.pop(members, None)
            _limit(len(terms))
        return terms
    if operator == "^":
        base = terms = _expand(operands[0], rest)
        for _ in range(operands[1] - 1):
            terms = _joined("*", terms, base)
        return terms
    signed = operands if operator == "*" else [(":", operand) for operand in operands]
    terms = _expand(signed[0][1], rest)
    for sign, operand in signed[1:]:
        terms = _joined(sign, terms, _expand(operand, rest))
    return terms


def _joined(sign: str, first: Terms, second: Terms) -> Terms:
    left, right = list(first.values()), list(second.values())
    _limit(len(left) * len(right) // MAX_ORDER)  # no term comes up more often than that
    outer = [tuple(variable for term in left for variable in term)] if sign == "/" else left
    crossed = [tuple(dict.fromkeys(a + b)) for a in outer for b in right]
    return _collect(crossed if sign == ":" else left + crossed if sign == "/" else left + right + crossed)


def _collect(found: Iterable[Term]) -> Terms:
    terms: Terms = {}
    for term in found:
        if len(term) > MAX_ORDER:
            raise FormulaError(f"An interaction has more than {MAX_ORDER} variables, which is the limit.")
        terms.setdefault(frozenset(term), term)
    _limit(len(terms))
    return terms


def _limit(count: int) -> None:
    if count > MAX_WIDTH:
        raise FormulaError(
            f"The formula has more than {MAX_WIDTH:,} terms, which is the limit. Use fewer interactions."
        )
