"""A wide vector type for numba, which LLVM maps to the registers of any processor.

Loops that LLVM vectorizes by itself keep one accumulator in flight and reach a fraction of the
machine's rate. With this type a kernel reads like scalar code and holds many. Arithmetic,
comparisons, `abs`, `min` and `max` work lane by lane, and a scalar operand fills every lane.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.cpython.unsafe import numbers
from numba.extending import lower_builtin, models, register_model, type_callable

from som_torch.kernels.cpu.launch import Array, intrinsic, piece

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


def _fill(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    value = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    return _shuffle(builder, first, empty, [0] * vector.lanes)


def _shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    order = list(order)
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(order)), order)
    return builder.shuffle_vector(first, second, mask)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    ]
    item = cgutils.get_item_pointer(context, builder, array_type, array, index, wraparound=False)
    return builder.bitcast(item, pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any, suffix: str = "") -> Any:
    """Call the LLVM intrinsic that is overloaded on its last argument, a vector."""
    vector = arguments[-1].type
    name = f"llvm.{name}.v{vector.count}f{32 if vector.element == ir.FloatType() else 64}{suffix}"
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=("reassoc", "nnan", "nsz"))


def _loader(lanes: int) -> Any:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        half = array.dtype == types.uint16
        vector = Vector(types.float32 if half else array.dtype, lanes)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            wanted = context.get_value_type(vector)
            stored = ir.VectorType(ir.HalfType(), vector.lanes) if half else wanted
            value = builder.load(_address(context, builder, signature, arguments, stored), align=1)
            return builder.fpext(value, wanted) if half else value

        return (vector(array, index), emit) if array.layout == "C" else None

    return load


load = _loader(0)
"""The vector that starts at ``array[index]``, unchecked. uint16 is read as float16."""
load_wide = _loader(WIDE)
"""Likewise, with `WIDE` lanes."""
load_line = _loader(LINE_LANES)
"""Likewise, with `LINE_LANES`."""


@intrinsic
def load_like(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Likewise, with the type of the vector `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        return builder.load(address, align=1)

    return (like(array, index, like), emit) if array.layout == "C" else None


@intrinsic
def lanes_of(_: Any, array: Any) -> Any:
    """How many values `load` takes, as a constant that spares divisions."""
    return types.intp(array), lambda *_: cgutils.intp_t(Vector(array.dtype).lanes)


@intrinsic
def count_ones(_: Any, value: Any) -> Any:
    return value(value), lambda _, builder, __, arguments: builder.ctpop(*arguments)


def _first_lanes(context: Any, builder: Any, count: Any, kind: Any, lanes: int) -> Any:
    end = _fill(context, builder, count, kind, Vector(types.int32, lanes))
    return builder.icmp_signed("<", end.type(list(range(lanes))), end)


def _load_masked(builder: Any, address: Any, mask: Any, stored: Any) -> Any:
    operands = address, cgutils.int32_t(1), mask, stored(None)
    return _call(builder, "masked.load", stored, *operands, suffix=".p0")


@intrinsic
def load_doubles(_: Any, array: Any, index: Any, count: Any) -> Any:
    """`SHORT` lanes of float64: `count` values from ``array[index]``, and then zeros."""
    vector = Vector(types.float64, SHORT)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = context.get_value_type(Vector(array.dtype, SHORT))
        wanted = _first_lanes(context, builder, arguments[2], count, SHORT)
        address = _address(context, builder, signature, arguments, stored)
        value = _load_masked(builder, address, wanted, stored)
        return builder.fpext(value, context.get_value_type(vector))

    return (vector(array, index, count), emit) if array.layout == "C" else None


@intrinsic
def item(_: Any, array: Any, index: Any) -> Any:
    """``array[index]`` without the test for a negative index, which short loops would feel."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(array.dtype)
        return builder.load(_address(context, builder, signature, arguments, kind))

    return array.dtype(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write from ``array[index]`` on, unchecked. float64 is rounded for a float32 array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = context.get_value_type(Vector(array.dtype, value.lanes))
        address = _address(context, builder, signature, arguments, stored)
        builder.store(builder.fptrunc(arguments[2], stored), address, align=1)
        return context.get_dummy_value()

    fits = value.dtype == array.dtype or (value.dtype, array.dtype) == (
        types.float64,
        types.float32,
    )
    return (types.none(array, index, value), emit) if fits else None


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to read ``array[index]`` into the second-level cache. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, cgutils.int8_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])
        return context.get_dummy_value()

    return types.none(array, index), emit


@intrinsic
def columns(_: Any, array: Any, index: Any, like: Any) -> Any:
    """The columns of the square at ``array[index]``, with as many as `like` has in a cache line.

    Past the array's ends, rows repeat the last one and columns are zero.
    """
    side = 512 // like.dtype.bitwidth
    vector = Vector(array.dtype, side)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored, (row, col) = (
            context.get_value_type(vector),
            cgutils.unpack_tuple(builder, arguments[1]),
        )
        shape = context.make_array(array)(context, builder, arguments[0]).shape
        rows, cols = cgutils.unpack_tuple(builder, shape)
        wanted = _first_lanes(context, builder, builder.sub(cols, col), types.intp, side)
        lines = []
        for line in range(side):
            at, last = builder.add(row, row.type(line)), builder.sub(rows, row.type(1))
            at = builder.select(builder.icmp_signed("<", at, last), at, last)
            place = arguments[0], context.make_tuple(builder, index, (at, col))
            address = _address(context, builder, signature, place, stored)
            lines.append(_load_masked(builder, address, wanted, stored))
        return context.make_tuple(builder, signature.return_type, _transposed(builder, lines))

    result = types.UniTuple(vector, side)
    return (result(array, index, like), emit) if array.layout == "C" else None


def _transposed(builder: Any, lines: list[Any]) -> list[Any]:
    """Shuffles within four lanes, and of whole fours, are the cheap ones on every processor."""
    side = len(lines)

    def mixed(first: Any, second: Any, picks: Sequence[int]) -> Any:
        run = len(picks)
        order = [at + p % run + p // run * side for at in range(0, side, run) for p in picks]
        return _shuffle(builder, first, second, order)

    result = []
    for a, b, c, d in zip(*[iter(lines)] * 4, strict=True):
        pairs = [(mixed(a, b, p), mixed(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
        result += [mixed(*pair, p) for pair in pairs for p in ((0, 1, 4, 5), (2, 3, 6, 7))]
    for size in (4, 8)[: side // 8]:
        low = [*range(size), *range(2 * size, 3 * size)]
        for i in (i for i in range(side) if not i & size):
            pair = result[i], result[i + size]
            result[i], result[i + size] = mixed(*pair, low), mixed(*pair, [p + size for p in low])
    return result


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
        offset = _fill(context, builder, ir.FloatType()(3 << 22), types.float32, first)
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
        operands = arguments[0], _fill(context, builder, arguments[1], factor, values)
        if values.dtype != types.int32:
            product = builder.fmul(*operands, flags=["contract"])
            return builder.fadd(product, arguments[2], flags=["contract"])
        narrow, wide = (ir.VectorType(ir.IntType(size), 2 * LANES) for size in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(v, narrow), wide) for v in operands))
        halves = (_shuffle(builder, products, products, range(i, 2 * LANES, 2)) for i in (0, 1))
        return builder.add(builder.add(*halves), arguments[2])

    return values(values, factor, so_far), emit


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the type that `load` gives for the array or vector `like`."""
    dtype = types.float32 if like.dtype == types.uint16 else like.dtype
    vector = like if isinstance(like, Vector) else Vector(dtype)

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


def _lanewise(name: str, builder: Any, value: Any) -> Any:
    result = _call(builder, name, value.type, value)
    result.fastmath.clear()  # NaN must pass through
    return result


sqrt = _unary(partial(_lanewise, "sqrt"))
lowest = _unary(lambda b, v: _call(b, "vector.reduce.fmin", v.type.element, v), reduces=True)
total = _unary(
    lambda b, v: _call(b, "vector.reduce.fadd", v.type.element, v.type.element(0), v), reduces=True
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
        return emit_value(builder, *(_fill(context, builder, *each, vector) for each in operands))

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
        return _call(builder, "minnum", arguments[0].type, *arguments)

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


@piece
def five_products(matrix: Array, column: int, factors: Array, rows: Any) -> Any:
    """For five `rows` r, the vector ``factors[r] @ matrix[:, column : column + LANES]``."""
    r0, r1, r2, r3, r4 = rows
    s0 = s1 = s2 = s3 = s4 = full(matrix, 0)
    for k in range(len(matrix)):
        values = load(matrix, (k, column))
        s0 = multiply_add(values, item(factors, (r0, k)), s0)
        s1 = multiply_add(values, item(factors, (r1, k)), s1)
        s2 = multiply_add(values, item(factors, (r2, k)), s2)
        s3 = multiply_add(values, item(factors, (r3, k)), s3)
        s4 = multiply_add(values, item(factors, (r4, k)), s4)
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
