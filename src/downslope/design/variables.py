"""The variables of a formula: a column, or a call such as `log(x)` or `bs(x, 5)`."""

import ast
import math
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from downslope.design.bases import Polynomials, Scale, Use
from downslope.design.calls import (
    LAG_FUNCTIONS,
    arguments,
    column_of,
    conditions_in,
    function_of,
    is_column,
    parse_call,
    with_lagged_columns,
)
from downslope.design.expressions import Compiler, days_of
from downslope.design.splines import Shape, Spline
from downslope.errors import FormulaError
from downslope.structs import Frozen
from downslope.tables.detection import Want
from downslope.text import quoted

MAX_DEGREE = 30
MAX_SPLINE_COLUMNS, MAX_SPLINE_DEGREE = 200, 5


class Variable(Frozen):
    source: str  # parses back into this variable
    label: str
    tree: ast.expr  # what is computed, within any call that makes a whole term
    wants: tuple[tuple[str, Want], ...]
    texts: tuple[tuple[str, str], ...] = ()  # columns, and text they are compared with
    category: bool = False  # whatever the column holds
    lower: bool = False
    ref: str | float | None = None
    size: int = 0  # the columns of a poly or spline
    raw: bool = False
    spline: Shape | None = None
    edges: tuple[float, ...] = ()
    bins: tuple[str, ...] = ()  # the names of the stretches between them
    has_numeric_breaks: bool = False  # whether a finite edge or knot is written as a number, not as a quoted date

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)

    @cached_property
    def column(self) -> str | None:
        """The column's name, if the values are a column's own."""
        return self.wants[0][0] if isinstance(self.tree, ast.Name) and self.wants and not self.edges else None

    @cached_property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.wants))

    @property
    def conditions(self) -> tuple[list[ast.expr], Collection[str]]:
        """As `conditions_in`."""
        return conditions_in(self.tree) if "&" in self.source or "|" in self.source else ([], self.inputs)

    @property
    def function(self) -> str | None:
        return function_of(self.tree)

    @property
    def of_a_column(self) -> bool:
        """Whether this is one function of one column."""
        return isinstance(self.tree, ast.Call) and isinstance(self.tree.args[0], ast.Name)

    def bases(self) -> Iterator[Use]:
        """Each scale(), orthogonal poly() and spline, innermost first."""
        for node in reversed(list(ast.walk(self.tree))) if "scale" in self.source else ():
            if isinstance(node, ast.Call) and function_of(node) == "scale":
                yield Use(Scale, ast.unparse(node), node.args[0], 1)
        if self.size and not self.raw:
            yield Use(Spline if self.spline else Polynomials, self.source, self.tree, self.size, self.spline)


def column_variable(name: str) -> Variable:
    return Variable(f"`{name}`", name, ast.Name(f"`{name}`"), ((name, "any"),))


def parse_variable(source: str) -> Variable:
    if len(source) > 1 and source[0] == source[-1] == "`":
        return column_variable(source[1:-1])
    tree = parse_call(source)
    label = ast.unparse(tree)
    tree, options = _whole_term(tree, label)
    tree, compiler = with_lagged_columns(tree) if any(name in label for name in LAG_FUNCTIONS) else tree, Compiler()
    if options.get("lower") and not is_column(tree):
        raise FormulaError(f"{quoted(label)}: lower() takes the name of a text column.")
    if isinstance(tree, ast.Name) and options.keys() <= {"category", "ref", "lower"}:
        want: Want = "text" if options.get("lower") else "label" if options else "any"
        return Variable(label, label, tree, ((column_of(tree), want),), **options)
    compiler.value(tree)
    if not compiler.wants:
        raise FormulaError(f"{quoted(label)} uses no column.")
    wants = compiler.wants
    if options.pop("are_dates", False):
        wants = [(name, "calendar") for name, _ in wants]
    return Variable(label, label, tree, tuple(wants), tuple(compiler.texts), **options)


def _whole_term(tree: ast.expr, label: str) -> tuple[ast.expr, dict[str, Any]]:
    """What is computed within the calls that make a whole term, and the Variable's fields that they set."""
    if function_of(tree) == "poly":
        tree, given = arguments(tree, ["degree", "raw"])
        degree, raw = given.get("degree", 1), given.get("raw", False)
        if not _is_count(degree, 1, MAX_DEGREE) or type(raw) is not bool:
            raise FormulaError(
                f"{quoted(label)}: write poly(x, k) or poly(x, k, raw=True), with k from 1 to {MAX_DEGREE}."
            )
        return tree, {"size": degree, "raw": raw}
    if function_of(tree) in ("bs", "ns"):
        return _spline(tree, label)
    options: dict[str, Any] = {}
    if function_of(tree) == "C":
        tree, given = arguments(tree, ["ref"])
        options = {"category": True, "ref": given.get("ref")}
    if function_of(tree) == "lower":
        return arguments(tree, [])[0], options | {"category": True, "lower": True}
    if function_of(tree) == "cut":
        tree, given = arguments(tree, ["edges"])
        edges = given.get("edges", ())
        return tree, options | _bins(edges, label) | {"has_numeric_breaks": _has_finite_number(edges)}
    return tree, options


def _is_count(value: object, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _spline(call: ast.expr, label: str) -> tuple[ast.expr, dict[str, Any]]:
    natural = function_of(call) == "ns"
    tree, given = arguments(call, ["df", "knots"] if natural else ["df", "knots", "degree"])
    degree, knots = given.get("degree", 3), _positions(given.get("knots", ()), label)
    if not _is_count(degree, 1, MAX_SPLINE_DEGREE):
        raise FormulaError(f"{quoted(label)}: degree must be a whole number from 1 to {MAX_SPLINE_DEGREE}.")
    least = 1 if natural else degree
    size = given.get("df", least + len(knots))
    if ("df" in given) == bool(knots) or not _is_count(size, least, MAX_SPLINE_COLUMNS):
        raise FormulaError(
            f"{quoted(label)}: give either df, its number of columns, from {least} to {MAX_SPLINE_COLUMNS}; or "
            "knots=[...]."
        )
    is_numeric = _has_finite_number(given.get("knots", ()))
    return tree, {"size": size, "spline": Shape(degree, natural, knots), "has_numeric_breaks": is_numeric}


def _has_finite_number(breaks: tuple[str | float, ...]) -> bool:
    return any(not isinstance(value, str) and math.isfinite(value) for value in breaks)


def _bins(edges: tuple[str | float, ...], label: str) -> dict[str, Any]:
    if len(edges) < 2:
        raise FormulaError(f"{quoted(label)}: write cut(x, [0, 10, 50]), with at least two edges.")
    names = [f"{'(' if k else '['}{low}, {high}]" for k, (low, high) in enumerate(pairwise(edges))]
    are_dates = any(isinstance(edge, str) for edge in edges)
    return {"category": True, "edges": _positions(edges, label), "bins": tuple(names), "are_dates": are_dates}


def _positions(given: tuple[str | float, ...], label: str) -> tuple[float, ...]:
    found = [days_of(value) if isinstance(value, str) else float(value) for value in given]
    positions = tuple(math.nan if position is None else position for position in found)
    if not all(low < high for low, high in pairwise(positions)) or None in found:
        raise FormulaError(
            f"{quoted(label)}: the list must have numbers, or dates such as '2024-01-31', in rising order."
        )
    return positions
