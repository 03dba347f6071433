"""Eight floats as one value in Numba, which does not vectorise so short a loop by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 8  # a cache line
VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


register_model(Lanes)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, VECTOR))


def in_every_lane(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.Constant(VECTOR, None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    table = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(builder.bitcast(table.data, VECTOR.as_pointer()), [arguments[1]])


@intrinsic
def load(_context: Any, table: Any, _row: Any) -> Any:
    """A row of a contiguous float64 table of LANES columns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=8)

    return Lanes()(table, types.intp), generate


@intrinsic
def store(_context: Any, table: Any, _row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(table, types.intp, lanes), generate


@intrinsic
def plus(_context: Any, lanes: Any, _multiple: Any, _other: Any) -> Any:
    """lanes + multiple * other"""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first, multiple, other = arguments
        multiples = in_every_lane(builder, multiple)
        return builder.fadd(first, builder.fmul(multiples, other, flags=["contract"]), flags=["contract"])

    return lanes(lanes, types.float64, lanes), generate
