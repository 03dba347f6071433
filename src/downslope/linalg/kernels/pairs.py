"""Arithmetic on lanes in two precisions, so that one kernel serves both.

A table of shape (rows, LANES) holds floats. One of shape (rows, 2, LANES) holds pairs: a float and its rounding
error, which together have 106 bits. + - * / take floats, lanes and pairs, and give the widest of their operands.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from downslope.linalg.kernels.lanes import LANES, VECTOR, Lanes, in_every_lane

Parts = list[Any]  # LLVM's vectors: one, or a pair's two


class _Pairs(types.Type):
    def __init__(self) -> None:
        super().__init__("Pairs")


_BOTH = ir.LiteralStructType([VECTOR, VECTOR])
register_model(_Pairs)(lambda manager, pairs: models.PrimitiveModel(manager, pairs, _BOTH))


def _kind_in(table: Any) -> Any:
    return _Pairs() if table.ndim == 3 else Lanes()


def _widest(*kinds: Any) -> Any:
    return _Pairs() if _Pairs() in kinds else Lanes()


def _parts(builder: Any, value: Any, kind: Any) -> Parts:
    """As that kind has them."""
    if value.type == _BOTH:
        parts = [builder.extract_value(value, k) for k in (0, 1)]
    else:
        parts = [value if value.type == VECTOR else in_every_lane(builder, value), ir.Constant(VECTOR, None)]
    return parts if kind == _Pairs() else parts[:1]


def _joined(builder: Any, parts: Parts) -> Any:
    if len(parts) == 1:
        return parts[0]
    return builder.insert_value(builder.insert_value(ir.Constant(_BOTH, None), parts[0], 0), parts[1], 1)


def _llvm(builder: Any, name: str, *vectors: Any) -> Any:
    signature = ir.FunctionType(VECTOR, [VECTOR] * len(vectors))
    return builder.call(get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f64"), vectors)


def _tidy(builder: Any, high: Any, low: Any) -> Parts:
    total = builder.fadd(high, low)
    return [total, builder.fsub(low, builder.fsub(total, high))]


def _untidy_sum(builder: Any, a: Parts, b: Parts) -> Parts:
    total = builder.fadd(a[0], b[0])
    of_b = builder.fsub(total, a[0])
    error = builder.fadd(builder.fsub(a[0], builder.fsub(total, of_b)), builder.fsub(b[0], of_b))
    return [total, builder.fadd(error, builder.fadd(a[1], b[1]))]


def _sum(builder: Any, a: Parts, b: Parts) -> Parts:
    return _tidy(builder, *_untidy_sum(builder, a, b))


def _difference(builder: Any, a: Parts, b: Parts) -> Parts:
    return _sum(builder, a, list(map(builder.fneg, b)))


def _untidy_product(builder: Any, a: Parts, b: Parts) -> Parts:
    high = builder.fmul(a[0], b[0])
    error = _llvm(builder, "fma", a[0], b[0], builder.fneg(high))
    return [high, _llvm(builder, "fma", a[0], b[1], _llvm(builder, "fma", a[1], b[0], error))]


def _product(builder: Any, a: Parts, b: Parts) -> Parts:
    return _tidy(builder, *_untidy_product(builder, a, b))


def _quotient(builder: Any, a: Parts, b: Parts) -> Parts:
    rough = builder.fdiv(a[0], b[0])
    left = _difference(builder, a, _product(builder, [rough, ir.Constant(VECTOR, None)], b))
    return _tidy(builder, rough, builder.fdiv(left[0], b[0]))


def _operator_type(_context: Any) -> Any:
    def result(a: Any, b: Any) -> Any:
        kinds = {a, b} - {types.float64}
        return _widest(a, b) if kinds and kinds <= {Lanes(), _Pairs()} else None

    return result


def _operate(
    name: str, on_pairs: Callable[..., Parts], _context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    a, b = (_parts(builder, value, signature.return_type) for value in values)
    if len(a) == 1:
        return getattr(builder, name)(a[0], b[0], flags=["contract"])
    return _joined(builder, on_pairs(builder, a, b))


def _define(symbol: Any, name: str, on_pairs: Callable[..., Parts]) -> None:
    type_callable(symbol)(_operator_type)
    for left in (Lanes, _Pairs, types.Float):
        for right in (Lanes, _Pairs) if left is types.Float else (Lanes, _Pairs, types.Float):
            lower_builtin(symbol, left, right)(partial(_operate, name, on_pairs))


_define(operator.add, "fadd", _sum)
_define(operator.sub, "fsub", _difference)
_define(operator.mul, "fmul", _product)
_define(operator.truediv, "fdiv", _quotient)


def _addresses(context: Any, builder: Any, table: Any, value: Any, row: Any) -> Parts:
    first = builder.bitcast(context.make_array(table)(context, builder, value).data, VECTOR.as_pointer())
    row = builder.mul(row, row.type(count := table.ndim - 1))
    return [builder.gep(first, [builder.add(row, row.type(k))]) for k in range(count)]


@intrinsic
def get(_context: Any, table: Any, _row: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _joined(builder, [builder.load(at, align=8) for at in _addresses(context, builder, table, *values)])

    return _kind_in(table)(table, types.intp), generate


@intrinsic
def put(_context: Any, table: Any, _row: Any, number: Any) -> Any:
    """In the table's own precision."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        addresses = _addresses(context, builder, table, *values[:2])
        for part, at in zip(_parts(builder, values[2], _kind_in(table)), addresses):
            builder.store(part, at, align=8)

    return types.void(table, types.intp, number), generate


@intrinsic
def spread(_context: Any, table: Any, _row: Any, _lane: Any) -> Any:
    """One lane of a row, in every lane."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        rows = _addresses(context, builder, table, *values[:2])
        cells = [builder.gep(builder.bitcast(at, ir.DoubleType().as_pointer()), [values[2]]) for at in rows]
        return _joined(builder, [in_every_lane(builder, builder.load(cell)) for cell in cells])

    return _kind_in(table)(table, types.intp, types.intp), generate


@intrinsic
def like(_context: Any, table: Any, number: Any) -> Any:
    """In the table's precision."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _joined(builder, _parts(builder, values[1], _kind_in(table)))

    return _kind_in(table)(table, number), generate


@intrinsic
def plus_product(_context: Any, total: Any, _a: Any, _b: Any) -> Any:
    """total + a * b, in pairs. The trailing part may grow beyond the leading one's rounding; adding 0.0 tidies it."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        first, a, b = (_parts(builder, value, total) for value in values)
        return _joined(builder, _untidy_sum(builder, first, _untidy_product(builder, a, b)))

    return total(total, total, total), generate


@intrinsic
def where_above(_context: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a > b as floats."""
    kind = _widest(then, otherwise)

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        above = builder.fcmp_ordered(">", *(_parts(builder, value, Lanes())[0] for value in values[:2]))
        choices = zip(*(_parts(builder, value, kind) for value in values[2:]))
        return _joined(builder, [builder.select(above, *both) for both in choices])

    return kind(a, b, then, otherwise), generate


def _in_floats(name: str) -> Any:
    def typed(_context: Any, number: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return _llvm(builder, name, *_parts(builder, values[0], Lanes()))

        return Lanes()(number), generate

    typed.__name__ = name
    return intrinsic(typed)


root, magnitude = _in_floats("sqrt"), _in_floats("fabs")
