"""Turning a square of cells from rows into columns within vector registers, which Numba would do cell by cell."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

SIDE = 4
_DOUBLES = ir.VectorType(ir.DoubleType(), SIDE)


def _picked(builder: Any, two: list[Any], places: list[int]) -> Any:
    return builder.shuffle_vector(*two, ir.Constant(ir.VectorType(ir.IntType(32), SIDE), places))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    pairs = [[_picked(builder, two, [k, k + 4, k + 2, k + 6]) for two in (rows[:2], rows[2:])] for k in (0, 1)]
    return [_picked(builder, pairs[k], [half, half + 1, half + 4, half + 5]) for half in (0, 2) for k in (0, 1)]


def _vector_at(builder: Any, address: Any, steps: int, stride: Any, vector: Any = _DOUBLES) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(stride, stride.type(steps))), vector.as_pointer())


@intrinsic
def turn(_context: Any, kind: Any, _source: Any, _stride: Any, _origin: Any, _target: Any, _target_stride: Any) -> Any:
    """Four rows of four floats of that kind, less four origins, become four columns. These are addresses and bytes."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        _, source, stride, origin, target, target_stride = values
        stored = ir.VectorType(context.get_value_type(kind.dtype), SIDE)
        origins = builder.load(_vector_at(builder, origin, 0, stride), align=8)
        rows = [builder.load(_vector_at(builder, source, k, stride, stored), align=4) for k in range(SIDE)]
        shifted = [builder.fsub(builder.fpext(row, _DOUBLES), origins) for row in rows]
        for k, column in enumerate(_transposed(builder, shifted)):
            builder.store(column, _vector_at(builder, target, k, target_stride), align=8)

    return types.void(kind, *[types.intp] * 5), generate
