"""A wide vector type for numba, which LLVM maps to the registers of any processor.

Loops that LLVM vectorizes by itself keep one accumulator in flight and reach a fraction of the
machine's rate. With this type a kernel reads like scalar code and holds many. Arithmetic,
comparisons, `abs`, `min` and `max` work lane by lane, and a scalar operand fills every lane.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.cpython.unsafe import numbers
from numba.extending import lower_builtin, models, register_model, type_callable

from som_torch.kernels.cpu.launch import intrinsic, piece

trailing_zeros: Any = numbers.trailing_zeros

FEATURES: str = cpu_target.target_context.codegen().magic_tuple()[2]
# Five accumulators and an operand must fit the register file: 32 x 64 bytes with AVX-512,
# 16 x 32 with AVX2 and 32 x 16 with NEON.
BYTES = 256 if "+avx512f" in FEATURES else 64
LANES = BYTES // 4
"""Lanes of a float32 vector."""
DOUBLES = BYTES // 8
"""Lanes of a float64 vector."""
SHORT = 16
"""Lanes for a loop along one row, which may be short."""
WIDE = 64
"""Lanes that keep any of them busy in a loop with a single float32 accumulator."""
LINE_LANES = 8
"""Lanes of float64 in a cache line."""

_SERIES = tuple(1 / math.factorial(order) for order in range(13))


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


def emit_fill(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    value = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    return emit_shuffle(builder, first, empty, [0] * vector.lanes)


def emit_shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    order = list(order)
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(order)), order)
    return builder.shuffle_vector(first, second, mask)


def emit_call(
    builder: Any, name: str, result: Any, *arguments: Any, suffix: str = "", fast: bool = False
) -> Any:
    """Call the LLVM intrinsic that is overloaded on its last argument, a vector.

    If `fast`, it may work in any order, and gives any result for NaN.
    """
    vector = arguments[-1].type
    name = f"llvm.{name}.v{vector.count}f{32 if vector.element == ir.FloatType() else 64}{suffix}"
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=("reassoc", "nnan", "nsz") if fast else ())


@intrinsic
def lanes_of(_: Any, array: Any) -> Any:
    """How many values `load` takes, as a constant that spares divisions."""
    return types.intp(array), lambda *_: cgutils.intp_t(Vector(array.dtype).lanes)


@intrinsic
def count_ones(_: Any, value: Any) -> Any:
    return value(value), lambda _, builder, __, arguments: builder.ctpop(*arguments)


@intrinsic
def single(_: Any, value: Any) -> Any:
    """The vector in float32."""
    vector = Vector(types.float32, value.lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convert = builder.sitofp if value.dtype == types.int32 else builder.fptrunc
        return convert(arguments[0], context.get_value_type(vector))

    return vector(value), emit


@intrinsic
def paired(_: Any, first: Any, second: Any) -> Any:
    """Two float32 vectors rounded to int16, as one int32 vector with a pair in each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
        offset = emit_fill(context, builder, ir.FloatType()(3 << 22), types.float32, first)
        sums = [builder.fadd(value, offset, flags=["contract"]) for value in arguments]
        wide = context.get_value_type(signature.return_type)
        low, high = (builder.bitcast(value, wide) for value in sums)
        low = builder.and_(low, wide([0xFFFF] * LANES))
        return builder.or_(low, builder.shl(high, wide([16] * LANES)))

    return Vector(types.int32)(first, second), emit


@intrinsic
def multiply_add(_: Any, values: Any, factor: Any, so_far: Any) -> Any:
    """``values * factor + so_far``. An int32 holds an int16 pair, and both products are added."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = arguments[0], emit_fill(context, builder, arguments[1], factor, values)
        if values.dtype != types.int32:
            product = builder.fmul(*operands, flags=["contract"])
            return builder.fadd(product, arguments[2], flags=["contract"])
        narrow, wide = (ir.VectorType(ir.IntType(size), 2 * LANES) for size in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(v, narrow), wide) for v in operands))
        halves = (emit_shuffle(builder, products, products, range(i, 2 * LANES, 2)) for i in (0, 1))
        return builder.add(builder.add(*halves), arguments[2])

    return values(values, factor, so_far), emit


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the type that `load` gives for the array or vector `like`."""
    dtype = types.float32 if like.dtype == types.uint16 else like.dtype
    vector = like if isinstance(like, Vector) else Vector(dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_fill(context, builder, arguments[1], value, vector)

    return vector(like, value), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else other

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = emit_fill(context, builder, arguments[1], chosen, vector)
        second = emit_fill(context, builder, arguments[2], other, vector)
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


def _lanewise(name: str, builder: Any, value: Any) -> Any:
    return emit_call(builder, name, value.type, value)


sqrt = _unary(partial(_lanewise, "sqrt"))
lowest = _unary(
    lambda b, v: emit_call(b, "vector.reduce.fmin", v.type.element, v, fast=True), reduces=True
)
total = _unary(
    lambda b, v: emit_call(
        b, "vector.reduce.fadd", v.type.element, v.type.element(0), v, fast=True
    ),
    reduces=True,
)
type_callable(abs)(lambda _: lambda value: value if isinstance(value, Vector) else None)
lower_builtin(abs, Vector)(lambda _, builder, __, values: _lanewise("fabs", builder, *values))


def _binary(function: Any, emit_value: Callable[..., Any], compares: bool = False) -> None:
    def result(left: Any, right: Any) -> Vector | None:
        vector = left if isinstance(left, Vector) else right
        if not isinstance(vector, Vector):
            return None
        return Vector(types.boolean, vector.lanes) if compares else vector

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        operands = zip(arguments, signature.args, strict=True)
        return emit_value(
            builder, *(emit_fill(context, builder, *each, vector) for each in operands)
        )

    type_callable(function)(lambda _: result)
    for kinds in ((Vector, Vector), (Vector, types.Any), (types.Any, Vector)):
        lower_builtin(function, *kinds)(emit)


_binary(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_binary(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_binary(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_binary(operator.truediv, lambda b, x, y: b.fdiv(x, y))
_binary(operator.lt, lambda b, x, y: b.fcmp_ordered("<", x, y), compares=True)
_binary(operator.eq, lambda b, x, y: b.fcmp_ordered("==", x, y), compares=True)
# Both give their second operand if either is NaN, as the x86 instructions do.
_binary(min, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
_binary(max, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def least(_: Any, first: Any, second: Any) -> Any:
    """`min`, but any result for NaN. LLVM makes ``a[i] = min(a[i], b)`` a slow masked store."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_call(builder, "minnum", arguments[0].type, *arguments, fast=True)

    return first(first, second), emit


@piece
def exp(x: Any) -> Any:
    """``e ** x`` for x <= 0, as a series for x / 64 squared six times. Below -40 it is 4e-18."""
    x = max(-40, x) * (1 / 64)
    # Odd and even powers apart, which halves the chain of dependent steps.
    square, odd, even = x * x, full(x, _SERIES[11]), full(x, _SERIES[12])
    for order in range(9, 0, -2):
        odd, even = odd * square + _SERIES[order], even * square + _SERIES[order + 1]
    # Squaring e ** x - 1 keeps the low bits that adding 1 first would lose.
    excess = odd * x + even * square
    for _ in range(2):
        excess = excess * (excess + 2)
    power = excess + 1
    for _ in range(4):
        power = power * power
    return power
