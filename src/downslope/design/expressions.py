"""A call's tree as an Expression, and its derivative. Every node must be on an allow-list."""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from downslope.design import arithmetic
from downslope.design.arithmetic import CALENDAR, Expression, Operand
from downslope.design.bases import Basis
from downslope.design.calls import LAG_FUNCTIONS, PI, arguments, column_of, function_of, is_column
from downslope.design.inputs import Inputs
from downslope.errors import DataError, FormulaError
from downslope.tables.columns import DAY_MILLISECONDS, as_float64
from downslope.tables.detection import Want
from downslope.tables.files.temporal_formats import PeriodKind
from downslope.tables.spellings import Dates
from downslope.text import quoted

WHOLE_TERMS = ("C", "lower", "poly", "bs", "ns", "cut")
_SLOPES: dict[str, Callable[[Expression], Expression]] = {  # of NumPy's functions of these names
    "log": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "log10": lambda x: 1 / (x * math.log(10)),
    "log2": lambda x: 1 / (x * math.log(2)),
    "exp": lambda x: Expression(np.exp, x),
    "sqrt": lambda x: 0.5 / Expression(np.sqrt, x),
    "abs": lambda x: Expression(np.sign, x),
    "sin": lambda x: Expression(np.cos, x),
    "cos": lambda x: -Expression(np.sin, x),
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_OTHER_NAMES = {"factor": "C", "as.factor": "C", "c": "C", "ln": "log", "power": "I", "shift": "lag", "cr": "ns"}


@lru_cache
def days_of(text: str) -> float | None:
    """Since 1970, if it is a date that cannot be mistaken."""
    if re.fullmatch(r"[12]\d{3}-\d\d-\d\d", text):  # without Polars, which a forked server must not run
        try:
            return float(np.datetime64(text).view(np.int64))
        except ValueError:
            return None
    days = as_float64(Dates(local=True).parse(pl.Series([text.strip()])))[0]
    return None if math.isnan(days) else float(days)


def _constant(value: float) -> Expression:
    return Expression(np.float64, value)


class Compiler:
    """Values are float64, so that no integer can overflow. Without `kinds`, it only checks and collects."""

    def __init__(self, kinds: Mapping[str, str] | None = None, learnt: Mapping[str, Basis] | None = None) -> None:
        self._kinds, self._learnt = kinds, learnt
        self.wants: list[tuple[str, Want]] = []
        self.texts: list[tuple[str, str]] = []  # each column that is compared with text, and that text

    def _column(self, node: ast.Name, want: Want) -> tuple[str, str | None]:
        """Its name and kind."""
        self.wants.append((name := column_of(node), want))
        return name, None if self._kinds is None else self._kinds[name]

    def _quantity(self, node: ast.Name, want: Want = "quantity") -> Expression:
        return Expression(arithmetic.quantity, Inputs, self._column(node, want)[0])

    def value(self, node: ast.expr) -> Expression:
        match node:
            case ast.Name(id=name):
                return _constant(math.pi) if name in PI else self._quantity(node)
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e308:
                return _constant(value)
            case ast.UnaryOp(op, operand) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self.value(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self.value(left), self.value(right))
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return Expression(arithmetic.compared, _COMPARISONS[type(op)], *self._compared(node, left, right))
            case ast.UnaryOp(ast.Invert(), operand):
                return Expression(arithmetic.negated, self.value(operand))
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                join = arithmetic.both if isinstance(op, ast.BitAnd) else arithmetic.either
                return Expression(join, self.value(left), self.value(right))
        return self._call(node)

    def _compared(self, node: ast.Compare, left: ast.expr, right: ast.expr) -> tuple[Operand, Operand]:
        is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq)
        match left, right:
            case ast.Name(), ast.Constant(str() as text) if is_column(left):
                return self._with_text(node, left, text, is_equality=is_equality)
            case ast.Constant(str() as text), ast.Name() if is_column(right):
                return self._with_text(node, right, text, is_equality=is_equality)[::-1]
            case ast.Name(), ast.Name() if is_equality and is_column(left) and is_column(right):
                (first, kind), (second, other_kind) = self._column(left, "any"), self._column(right, "any")
                if kind == other_kind == "text":
                    numbered = arithmetic.among_labels_of
                    return Expression(numbered, Inputs, first, second), Expression(numbered, Inputs, second, second)
                if "text" in (kind, other_kind):
                    raise FormulaError(f"{quoted(ast.unparse(node))} compares text with what is not text.")
                return self._quantity(left, "any"), self._quantity(right, "any")
        return self.value(left), self.value(right)

    def _with_text(
        self, node: ast.Compare, column: ast.Name, text: str, *, is_equality: bool
    ) -> tuple[Operand, Operand]:
        days = days_of(text) if re.search(r"\d", text) else None
        name, kind = self._column(column, "label" if is_equality and days is None else "calendar")
        label = unicodedata.normalize("NFC", text.strip())
        self.texts.append((name, label))
        if is_equality and kind in (None, "text", "empty"):
            return Expression(arithmetic.label_numbers, Inputs, name, [label]), 0.0
        if kind == "number" and (days is None or not isinstance(kind, PeriodKind)):
            raise FormulaError(f"{quoted(ast.unparse(node))}: that column holds numbers, so leave out the quotes.")
        if days is None:
            raise FormulaError(
                f"{quoted(ast.unparse(node))}: write a date as '2024-01-31'. Other text has no order, and is "
                "compared by == and != only."
            )
        # As days, they could differ by rounding.
        return Expression(arithmetic.milliseconds, Inputs, name, kind), float(round(days * DAY_MILLISECONDS))

    def _call(self, node: ast.expr) -> Expression:
        if (name := function_of(node)) is None:
            raise FormulaError(
                f"{quoted(ast.unparse(node))} cannot be used: only columns, numbers, + - * / ^, single comparisons and "
                "& | ~. Text can only be compared with a column."
            )
        _require_known(name)
        argument = arguments(node, [])[0]
        if name in CALENDAR:
            if not isinstance(argument, ast.Name):
                raise FormulaError(f"{name}() takes the name of a date column.")
            column, kind = self._column(argument, "calendar")
            return Expression(arithmetic.date_part, Inputs, column, name, kind)
        values = self.value(argument)
        if name == "scale" and self._learnt is not None:
            return self._learnt[ast.unparse(node)].columns(values)[0]
        return values if name in ("I", "scale") else Expression(getattr(np, name), values)

    def slope(self, node: ast.expr, column: str) -> Expression | None:
        """The derivative by this column. None where it is zero, as it is between the jumps of a comparison."""
        match node:
            case ast.Name():
                return _constant(1.0) if is_column(node) and column_of(node) == column else None
            case ast.UnaryOp(op, operand) if type(op) in _ARITHMETIC:
                inner = self.slope(operand, column)
                return None if inner is None else _ARITHMETIC[type(op)](inner)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                inner_slopes = self.slope(left, column), self.slope(right, column)
                outer = _by_each_operand(op, self.value(left), self.value(right))
                parts = [own * inner for own, inner in zip(outer, inner_slopes) if inner is not None]
                return sum(parts[1:], parts[0]) if parts else None
            case ast.Call(args=[ast.Name() as argument]) if function_of(node) in CALENDAR:
                if column_of(argument) == column:  # a season made of it is no mere jump, and would be left out
                    raise DataError(
                        f"{column} has no slope: {ast.unparse(node)} moves in steps. Compare dates with "
                        f"pairs({column!r}, data, at={{{column!r}: [a, b]}})."
                    )
            case ast.Call(args=[argument]):
                inner, name = self.slope(argument, column), function_of(node) or ""
                if inner is None or name == "I":
                    return inner
                if name == "scale" and self._learnt is not None:
                    return inner * float(self._learnt[ast.unparse(node)].slopes(np.zeros(1))[0][0])
                return inner * _SLOPES[name](self.value(argument))
        return None


def _by_each_operand(op: ast.operator, a: Expression, b: Expression) -> tuple[Operand, Operand]:
    match op:
        case ast.Mult():
            return b, a
        case ast.Div():
            return 1 / b, -a / (b * b)
        case ast.Pow():
            return b * a ** (b - 1), a**b * Expression(np.log, a)
    return 1.0, 1.0 if isinstance(op, ast.Add) else -1.0


def _require_known(name: str) -> None:
    if name in WHOLE_TERMS:
        raise FormulaError(f"{name}() makes a whole term, and cannot stand inside another call.")
    if name not in (*_SLOPES, *CALENDAR, "I", "scale"):
        known = [*_SLOPES, *CALENDAR, "I", "scale", *LAG_FUNCTIONS, *WHOLE_TERMS]
        from difflib import get_close_matches

        close = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {close[0]}()?" if close else f"There are {', '.join(known)}."
        raise FormulaError(
            f"There is no function {quoted(name)}. {hint} A column's name with brackets needs backticks."
        )
