"""The text of a call such as `log(x)`, as a tree. Python's `ast` only parses it, and nothing is evaluated."""

import ast
import copy
import math
import re
from functools import reduce
from typing import Any

from downslope.errors import FormulaError
from downslope.tables.lags import PanelKeys, lagged
from downslope.text import quoted

MAX_DEPTH = 100
MAX_NODES = 2000  # in a lag; each diff() doubles what it holds
MAX_LAG = 1_000_000
LAG_FUNCTIONS = ("lag", "lead", "diff")
NAME = r"`[^`]+`|[^\W\d][\w.]*"
STRING = r"\"[^\"]*\"|'[^']*'"
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
PI = ("pi", "np.pi", "math.pi")

# As words, & and | bind less tightly than comparisons, as in R: `a > 1 & b > 2` then needs no brackets.
_AS_PYTHON = {"^": "**", "&": " and ", "&&": " and ", "|": " or ", "||": " or ", "!": " not "}


def parse_call(source: str) -> ast.expr:
    """Names are swapped for placeholders first, since a column may be called `class` or `Sepal.Length`."""
    names: list[str] = []

    def placeholder(match: re.Match[str]) -> str:
        if match["name"] and match["name"] not in ("True", "False"):
            names.append(match["name"])
            return f" _{len(names) - 1} "
        if match["other"] and not (match[0] in "[]" and re.search(r"cut\s*\(|knots", source)):
            raise FormulaError(f"{quoted(source)}: {match['other']!r} cannot be used in a formula.")
        return " " if match[0].isspace() else _AS_PYTHON.get(match[0], match[0])

    pattern = rf"{STRING}|{NUMBER}|(?P<name>{NAME})|!=|&&?|\|\|?|[-+*/^(),=<>!~\s]|(?P<other>.)"
    try:
        tree = ast.parse(re.sub(pattern, placeholder, source).strip(), mode="eval").body
    except FormulaError:
        raise
    except SyntaxError, ValueError, RecursionError, MemoryError:
        hint = (
            "Write & | ~ for and, or, not."
            if {"and", "or", "not"} & set(names)
            else "Put names with spaces or symbols in backticks."
        )
        raise FormulaError(f"{quoted(source)} cannot be read. {hint}") from None
    _require_shallow(tree, source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names[int(node.id[1:])]
        elif isinstance(node, ast.keyword) and node.arg:
            node.arg = names[int(node.arg[1:])]
        elif isinstance(node, ast.Compare) and _starts_with_not(node):
            raise FormulaError(
                f"{quoted(source)}: ~ could be meant for the whole comparison or for its left side. Add brackets, "
                "as in ~(x > 3)."
            )
    if re.search("[&|!]", source):
        _require_shallow(tree := _Symbols().visit(tree), source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(_kept_together, [node.left, *node.comparators])
    return tree


def _kept_together(side: ast.expr) -> ast.expr:
    """A saved model reads a term's name again, in which Python would drop the brackets of `(a & b) == c`."""
    return ast.Call(ast.Name("I"), [side], []) if _is_joined(side) or ast.unparse(side).startswith("~") else side


def _is_joined(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _starts_with_not(comparison: ast.Compare) -> bool:
    return any(
        isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert) and node.col_offset == comparison.col_offset
        for node in ast.walk(comparison.left)
    )


def _require_shallow(tree: ast.AST, source: str) -> None:
    level = [tree]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return
    raise FormulaError(f"{quoted(source)} is nested, or chains operations, more than {MAX_DEPTH} deep.")


class _Symbols(ast.NodeTransformer):
    """Back from the words to & | ~, which is how a term's name spells them."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda left, right: ast.BinOp(left, symbol, right), map(self.visit, node.values))

    def visit_Not(self, _: ast.Not) -> ast.Invert:
        return ast.Invert()


def function_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return re.sub(r"^(np|numpy|math)\.", "", node.func.id)
    return None


def column_of(node: ast.Name) -> str:
    return getattr(node, "lagged", None) or (node.id[1:-1] if node.id.startswith("`") else node.id)


def is_column(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id not in PI


def arguments(call: ast.expr, options: list[str]) -> tuple[ast.expr, dict[str, Any]]:
    """The first argument, and the options' values: constants, lists of them, or columns for `by` and `time`."""
    assert isinstance(call, ast.Call)
    given = dict(zip(options, call.args[1:])) | {keyword.arg or "": keyword.value for keyword in call.keywords}
    values = {option: _value(node, option) for option, node in given.items() if option in options}
    if not call.args or len(values) != len(call.args) - 1 + len(call.keywords) or None in values.values():
        usage = ", ".join(["x", *(f"{option}=..." for option in options)])
        hint = ", with text in quotes" if "ref" in options else ""
        hint += ", where by is a column or a^b, and time is a column" if "time" in options else ""
        raise FormulaError(f"{quoted(ast.unparse(call))}: write {function_of(call)}({usage}){hint}.")
    return call.args[0], values


def _value(node: ast.expr, option: str) -> Any:
    if option == "by":
        return _parse_unit_columns(node)
    if option == "time":
        return column_of(node) if isinstance(node, ast.Name) else constant_of(node) if _is_text(node) else None
    if option not in ("edges", "knots"):
        return constant_of(node)
    items = node.args if isinstance(node, ast.Call) and function_of(node) == "c" else getattr(node, "elts", [])
    values = tuple(map(constant_of, items))
    return values if values and None not in values else None


def _parse_unit_columns(node: ast.expr) -> tuple[str, ...] | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        left, right = _parse_unit_columns(node.left), _parse_unit_columns(node.right)
        return left + right if left and right else None
    return (name,) if (name := _value(node, "time")) else None


def _is_text(node: ast.expr) -> bool:
    return isinstance(constant_of(node), str)


def constant_of(node: ast.expr) -> str | float | None:
    match node:
        case ast.Constant(str() as text):
            return text
        case ast.Constant(int() | float() as number) if abs(number) < 1e308:
            return number
        case ast.Name("inf" | "Inf" | "np.inf" | "math.inf"):
            return math.inf
        case ast.UnaryOp(ast.USub(), operand) if isinstance(size := constant_of(operand), int | float):
            return -size
    return None


def with_lagged_columns(tree: ast.expr) -> ast.expr:
    """Without lag(), lead() and diff(): the lag of any arithmetic is that arithmetic on lagged columns."""
    return _Unlag().visit(copy.deepcopy(tree))


class _Unlag(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := function_of(node)) not in LAG_FUNCTIONS:
            return self.generic_visit(node)
        written, (argument, given) = ast.unparse(node), arguments(node, ["k", "by", "time"])
        if type(count := given.get("k", 1)) is not int or not 1 <= count <= MAX_LAG:
            raise FormulaError(
                f"{quoted(written)}: k must be a whole number from 1 to {MAX_LAG:,}. lag() looks back, and lead() "
                "looks ahead."
            )
        offset, keys = -count if name == "lead" else count, PanelKeys(given.get("by", ()), given.get("time"))
        if keys.time in keys.by:
            raise FormulaError(f"{quoted(written)}: by and time must be different columns.")
        now = self.visit(argument)
        nodes = list(ast.walk(before := copy.deepcopy(now)))
        if len(nodes) > MAX_NODES:
            raise FormulaError(f"{quoted(written)} has too many differences of differences.")
        if any(function_of(inner) == "scale" for inner in nodes):
            raise FormulaError(f"{quoted(written)}: put scale() outside, as in scale({name}(x)).")
        functions = [inner.func for inner in nodes if isinstance(inner, ast.Call)]
        for inner in nodes:
            if isinstance(inner, ast.Name) and is_column(inner) and not any(inner is other for other in functions):
                vars(inner)["lagged"] = made = lagged(column_of(inner), offset, keys)
                inner.id = f"`{made}`"
        return ast.BinOp(now, ast.Sub(), before) if name == "diff" else before


def conditions_in(node: ast.expr) -> tuple[list[ast.expr], set[str]]:
    """Its outermost & and |, which can have a value where a column has none; and the columns outside of those."""
    if _is_joined(node) and not any(function_of(inner) == "scale" for inner in ast.walk(node)):
        return [node], set()
    children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    parts = [conditions_in(child) for child in children if isinstance(child, ast.expr)]
    own = {column_of(node)} if isinstance(node, ast.Name) else set()
    return [condition for conditions, _ in parts for condition in conditions], own.union(*(names for _, names in parts))
