"""Reading and writing vectors in arrays. Nothing here checks an index."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from som_torch.kernels.cpu.launch import intrinsic
from som_torch.kernels.cpu.simd import (
    LINE_LANES,
    SHORT,
    WIDE,
    Vector,
    emit_call,
    emit_fill,
    emit_shuffle,
)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    ]
    item = cgutils.get_item_pointer(context, builder, array_type, array, index, wraparound=False)
    return builder.bitcast(item, pointee.as_pointer())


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


def _first_lanes(context: Any, builder: Any, count: Any, kind: Any, lanes: int) -> Any:
    end = emit_fill(context, builder, count, kind, Vector(types.int32, lanes))
    return builder.icmp_signed("<", end.type(list(range(lanes))), end)


def _load_masked(builder: Any, address: Any, mask: Any, stored: Any) -> Any:
    operands = address, cgutils.int32_t(1), mask, stored(None)
    return emit_call(builder, "masked.load", stored, *operands, suffix=".p0")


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
        return emit_shuffle(builder, first, second, order)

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
