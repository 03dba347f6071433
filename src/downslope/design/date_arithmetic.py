"""Reject terms that mistake a date for a year. In arithmetic a date is days since 1970, so `day >= 2005` means 1975."""

import ast
import re
from collections.abc import Iterator, Mapping

from downslope.design.calls import column_of, constant_of, function_of, is_column
from downslope.design.variables import Variable
from downslope.errors import FormulaError
from downslope.tables.detection import spelt
from downslope.tables.lags import origin_of
from downslope.text import quoted

CALENDAR_YEARS = range(1900, 2101)
_UNQUOTED_DATE = re.compile(r"\d+ ([-/]) \d+ \1 \d+")

Summand = tuple[float, ast.expr]  # a constant factor, and what it multiplies


def validate_date_arithmetic(variable: Variable, kinds: Mapping[str, str]) -> None:
    """Only fitting calls this, so a saved model keeps the terms that it was fitted with."""
    if not (dates := {name for name in variable.inputs if kinds[name] == "date"}):
        return
    for summands, is_comparison in _find_sums(variable.tree):
        sign, date = _count_dates(summands, dates)
        if sign and is_comparison and not any(isinstance(constant_of(node), str) for _, node in summands):
            if _UNQUOTED_DATE.search(ast.unparse(variable.tree)):
                raise FormulaError(f"{quoted(variable.label)}: put the date in quotes, as in '2024-01-31'.")
            remedy = f"Write year({date}) >= 2005 for a year, or quote a date, as in {date} >= '2005-01-01'."
            raise _create_error(variable, f"compares the date {date} with a number", remedy)
        if not is_comparison and (date := _find_year_difference(summands, dates)):
            remedy = f"For years, write year({date}) in place of {date}."
            raise _create_error(variable, f"takes the difference of the date {date} and a number", remedy)
    sign, date = _count_dates(_expand_sum(variable.tree), dates)
    if sign and variable.has_numeric_breaks:
        remedy = f"Write year({date}) in place of {date}, or quote dates, as in '2005-01-01'."
        raise _create_error(variable, f"divides the date {date} at numbers", remedy)


def _create_error(variable: Variable, problem: str, remedy: str) -> FormulaError:
    return FormulaError(f"{quoted(variable.label)} {problem}, but a date counts days since 1970. {remedy}")


def _expand_sum(node: ast.expr, factor: float = 1.0) -> list[Summand]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            return _expand_sum(left, factor) + _expand_sum(right, factor if isinstance(op, ast.Add) else -factor)
        case ast.UnaryOp(ast.UAdd() | ast.USub() as op, operand):
            return _expand_sum(operand, factor if isinstance(op, ast.UAdd) else -factor)
        case ast.BinOp(operand, ast.Div(), ast.Constant(int() | float() as divisor)) if divisor:
            return _expand_sum(operand, factor / divisor)
        case ast.BinOp(operand, ast.Mult(), ast.Constant(int() | float() as multiplier)):
            return _expand_sum(operand, factor * multiplier)
        case ast.BinOp(ast.Constant(int() | float() as multiplier), ast.Mult(), operand):
            return _expand_sum(operand, factor * multiplier)
        case ast.Call(args=[argument]) if function_of(node) == "I":
            return _expand_sum(argument, factor)
    return [(factor, node)]


def _find_sums(node: ast.expr) -> Iterator[tuple[list[Summand], bool]]:
    """Yield each outermost sum, and whether it is the difference of a comparison's sides."""
    if isinstance(node, ast.Compare):
        summands = _expand_sum(node.left) + _expand_sum(node.comparators[0], -1.0)
    else:
        summands = _expand_sum(node)
    yield summands, isinstance(node, ast.Compare)
    for _, summand in summands:
        children = summand.args if isinstance(summand, ast.Call) else ast.iter_child_nodes(summand)
        for child in [summand] if isinstance(summand, ast.Compare) else children:
            if isinstance(child, ast.expr):
                yield from _find_sums(child)


def _get_column(node: ast.expr) -> str | None:
    return column_of(node) if isinstance(node, ast.Name) and is_column(node) else None


def _count_dates(summands: list[Summand], dates: set[str]) -> tuple[int, str]:
    """Return 1 if the sum is a date, -1 if it is a negated one, or else 0; and the name of its first date column.

    A difference of dates is a number of days, and a date that the user has rescaled is a number too.
    """
    found = [(factor, name) for factor, node in summands if (name := _get_column(node)) and name in dates]
    total = sum(factor for factor, _ in found)
    return (round(total), spelt(origin_of(found[0][1]))) if abs(abs(total) - 1) < 1e-9 else (0, "")


def _find_year_difference(summands: list[Summand], dates: set[str]) -> str:
    """Return the date column of `(day - 2005) / 10`, `2024 - born` or `survey_year - born`, but not of `day - 7`."""
    for factor, node in summands:
        is_numeric_column = factor > 0 and _get_column(node) not in (None, *dates)
        if factor and (is_numeric_column or constant_of(node) in CALENDAR_YEARS):
            sign, date = _count_dates([(own / factor, summand) for own, summand in summands], dates)
            if sign < 0:
                return date
    return ""
