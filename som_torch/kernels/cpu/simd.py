"""A wide vector type for numba, which LLVM maps to the registers of any processor.

Loops that LLVM vectorizes by itself keep one accumulator in flight and reach a fraction of the
machine's rate. With this type a kernel reads like scalar code and holds many. Arithmetic,
comparisons, `abs`, `min` and `max` work lane by lane, and a scalar operand fills every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.cpython.unsafe import numbers
from numba.extending import models, overload, register_model

from som_torch.kernels.cpu.launch import Array, piece

# numba's stubs keep the typing context as a parameter, which callers do not pass.
intrinsic: Any = extending.intrinsic
trailing_zeros: Any = numbers.trailing_zeros

FEATURES: str = cpu_target.target_context.codegen().magic_tuple()[2]
# Five accumulators and an operand must fit the register file: 32 x 64 bytes with AVX-512,
# 16 x 32 with AVX2 and 32 x 16 with NEON.
BYTES = 256 if "+avx512f" in FEATURES else 64
LANES = BYTES // 4
"""Lanes of a float32 vector; a float64 one has half as many."""


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = 0) -> None:
        self.dtype = dtype
        self.lanes = lanes or BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _fill(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    value = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    zeros = ir.Constant(ir.VectorType(cgutils.int32_t, vector.lanes), None)
    return builder.shuffle_vector(first, empty, zeros)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    ]
    item = cgutils.get_item_pointer(context, builder, array_type, array, index, wraparound=False)
    return builder.bitcast(item, pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic that is overloaded on its last argument, a vector."""
    vector = arguments[-1].type
    name = f"llvm.{name}.v{vector.count}f{32 if vector.element == ir.FloatType() else 64}"
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=("reassoc", "nnan", "nsz"))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at ``array[index]``, unchecked. uint16 is read as float16."""
    half = array.dtype == types.uint16
    vector = Vector(types.float32 if half else array.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wanted = context.get_value_type(vector)
        stored = ir.VectorType(ir.HalfType(), vector.lanes) if half else wanted
        value = builder.load(_address(context, builder, signature, arguments, stored), align=1)
        return builder.fpext(value, wanted) if half else value

    return vector(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=1)
        return context.get_dummy_value()

    return (types.none(array, index, value), emit) if value == Vector(array.dtype) else None


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the type that `load` gives for the array or vector `like`."""
    vector = Vector(types.float32 if like.dtype == types.uint16 else like.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fill(context, builder, arguments[1], value, vector)

    return vector(like, value), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else other

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _fill(context, builder, arguments[1], chosen, vector)
        second = _fill(context, builder, arguments[2], other, vector)
        return builder.select(arguments[0], first, second)

    return vector(mask, chosen, other), emit


@intrinsic
def bits(_: Any, mask: Any) -> Any:
    """A comparison's result as an integer, with lane 0 in the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        packed = builder.bitcast(arguments[0], ir.IntType(mask.lanes))
        return packed if mask.lanes == 64 else builder.zext(packed, ir.IntType(64))

    return types.int64(mask), emit


def _unary(emit_value: Callable[[Any, Any], Any], reduces: bool = False) -> Any:
    @intrinsic
    def apply(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_value(builder, arguments[0])

        return (vector.dtype if reduces else vector)(vector), emit

    return apply


def _lanewise(name: str) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        result = _call(builder, name, value.type, value)
        result.fastmath.clear()  # NaN must pass through
        return result

    return _unary(emit)


sqrt, _absolute = _lanewise("sqrt"), _lanewise("fabs")
lowest = _unary(lambda b, v: _call(b, "vector.reduce.fmin", v.type.element, v), reduces=True)
total = _unary(
    lambda b, v: _call(b, "vector.reduce.fadd", v.type.element, v.type.element(0), v), reduces=True
)


@overload(abs)
def _abs(value: Any) -> Any:
    def lanewise(value: Any) -> Any:
        return _absolute(value)

    return lanewise if isinstance(value, Vector) else None


def _binary(function: Any, emit_value: Callable[..., Any], compares: bool = False) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first = _fill(context, builder, arguments[0], left, vector)
            return emit_value(builder, first, _fill(context, builder, arguments[1], right, vector))

        return (Vector(types.boolean, vector.lanes) if compares else vector)(left, right), emit

    @overload(function, jit_options={"forceinline": True})
    def _(left: Any, right: Any) -> Any:
        def lanewise(left: Any, right: Any) -> Any:
            return apply(left, right)

        return lanewise if isinstance(left, Vector) or isinstance(right, Vector) else None


_binary(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_binary(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_binary(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_binary(operator.truediv, lambda b, x, y: b.fdiv(x, y))
_binary(operator.lt, lambda b, x, y: b.fcmp_ordered("<", x, y), compares=True)
_binary(operator.eq, lambda b, x, y: b.fcmp_ordered("==", x, y), compares=True)
# Both give their second operand if either is NaN, as the x86 instructions do.
_binary(min, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
_binary(max, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@piece
def exp(x: Any) -> Any:
    """``e ** x`` for x <= 0, as a series for x / 64 squared six times. Below -40 it is 4e-18."""
    x = max(-40, x) * (1 / 64)
    series = full(x, 1)
    for order in range(12, 1, -1):
        series = series * (x * (1 / order)) + 1
    # Squaring e ** x - 1 keeps the low bits that adding 1 first would lose.
    excess = series * x
    for _ in range(2):
        excess = excess * (excess + 2)
    power = excess + 1
    for _ in range(4):
        power = power * power
    return power


@piece
def five_products(matrix: Array, column: int, factors: Array, rows: Any) -> Any:
    """For five `rows` r, the vector ``factors[r] @ matrix[:, column : column + LANES]``."""
    r0, r1, r2, r3, r4 = rows
    s0 = s1 = s2 = s3 = s4 = full(matrix, 0)
    for k in range(len(matrix)):
        values = load(matrix, (k, column))
        s0 = values * factors[r0, k] + s0
        s1 = values * factors[r1, k] + s1
        s2 = values * factors[r2, k] + s2
        s3 = values * factors[r3, k] + s3
        s4 = values * factors[r4, k] + s4
    return s0, s1, s2, s3, s4


@piece
def five_from(first: int, count: int) -> tuple[int, int, int, int, int]:
    """Five indices from `first`; those past the end repeat the last."""
    last = count - 1
    return (
        first,
        min(first + 1, last),
        min(first + 2, last),
        min(first + 3, last),
        min(first + 4, last),
    )


@piece
def aligned(rows: int, cols: int, dtype: Any) -> Array:
    """An empty array that starts on a cache line: a load that straddles two costs double."""
    flat = np.empty(rows * cols + 16, dtype)
    skip = (-np.int64(flat.ctypes.data) % 64) // flat.itemsize
    return flat[skip : skip + rows * cols].reshape(rows, cols)
