"""Images to pooled codes in one pass. Each program keeps one tile of patches in cache."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from som_torch.kernels.cuda.launch import launch, resident_programs
from som_torch.kernels.cuda.search import (
    DEPTH,
    INF,
    OPTIONS,
    ROWS,
    UNITS,
    add_products,
    codebook,
    fold,
    load_block,
    search,
)


@triton.jit
def _pixels(
    corners: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    WINDOW: tl.constexpr,
) -> Any:
    """`DEPTH` features of the patches at these pointers, and which of them exist."""
    k = first + tl.arange(0, DEPTH)
    channel, row, col = k // (WINDOW[0] * WINDOW[1]), k // WINDOW[1] % WINDOW[0], k % WINDOW[1]
    offsets = (channel.to(tl.int64) * height + row) * width + col
    exists = live[:, None] & (k < WINDOW[4])[None, :]
    return tl.load(corners[:, None] + offsets[None, :], exists, other=0), exists


@triton.jit
def _products(
    rows: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
) -> Any:
    total = tl.zeros((ROWS, UNITS), tl.float32)
    for first in range(0, D, DEPTH):
        total = add_products(
            total, load_block(rows, live, first, D), matrix, index, count, first, D
        )
    return total


@triton.jit
def _fill_tile(
    source: tl.tuple,
    image: tl.tensor,
    start: tl.tensor,
    WINDOW: tl.constexpr,
    NORM: tl.constexpr,
    OUT: tl.constexpr,
) -> Any:
    """Write the features of `ROWS` patches to scratch. Returns their rows and cells (-1: none).

    WINDOW is the patch's height and width, the two strides, its length and its image's channels.
    OUT is the length after projection, or 0 for none.
    """
    images, row_cells, col_cells, center, projection, scratch, height, width, rows, cols, side = (
        source
    )
    D: tl.constexpr = WINDOW[4]
    patch = start + tl.arange(0, ROWS)
    row, col, live = patch // cols, patch % cols, patch < rows * cols
    row_cell = tl.load(row_cells + image * rows + row, live, other=-1).to(tl.int32)
    col_cell = tl.load(col_cells + image * cols + col, live, other=-1).to(tl.int32)
    live = (row_cell >= 0) & (col_cell >= 0)
    corners = images + (image * WINDOW[5] * height + row * WINDOW[2]) * width + col * WINDOW[3]

    if len(NORM) > 0:
        base = tl.load(corners, live, other=0)[:, None]
        mean, variance = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(0, D, DEPTH):
            values, exists = _pixels(corners, live, first, height, width, WINDOW)
            mean += tl.sum(tl.where(exists, values - base, 0.0), 1) / D
        for first in range(0, D, DEPTH):
            values, exists = _pixels(corners, live, first, height, width, WINDOW)
            variance += fold(tl.where(exists, values - base - mean[:, None], 0.0), 2) / D
        gain = 1 / tl.sqrt_rn(tl.where(variance + NORM[0] == 0, 1.0, variance + NORM[0]))

    tile = scratch + (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)) * (D + OUT)
    # The barriers order this program's threads: those that write a value do not all read it.
    tl.debug_barrier()
    for first in range(0, D, DEPTH):
        k = first + tl.arange(0, DEPTH)
        values, exists = _pixels(corners, live, first, height, width, WINDOW)
        if len(NORM) > 0:
            values = (values - base - mean[:, None]) * gain[:, None] + NORM[1]
            values = tl.where(
                values < NORM[2], NORM[2], tl.where(values > NORM[3], NORM[3], values)
            )
        tl.store(
            tile[:, None] + k[None, :],
            values - tl.load(center + k, k < D, other=0)[None, :],
            exists,
        )
    tl.debug_barrier()
    if OUT > 0:
        for first in range(0, OUT, UNITS):
            index = first + tl.arange(0, UNITS)
            projected = _products(tile, live, projection, index, OUT, D)
            tl.store(tile[:, None] + D + index[None, :], projected, (index < OUT)[None, :])
        tl.debug_barrier()
        tile += D
    return tile, tl.where(live, row_cell * side + col_cell, -1)


@triton.jit(do_not_specialize=["count", "units"])
def _count(
    counts: tl.tensor,
    count: tl.tensor,
    source: tl.tuple,
    weight: tl.tensor,
    center: tl.tensor,
    scale: tl.tensor,
    scaled: tl.tensor,
    sizes: tl.tensor,
    radius: tl.tensor,
    units: tl.tensor,
    WINDOW: tl.constexpr,
    NORM: tl.constexpr,
    OUT: tl.constexpr,
    D: tl.constexpr,
) -> None:
    book = weight, center, scale, scaled, sizes, radius, units
    tiles, cells = tl.cdiv(source[8] * source[9], ROWS), source[10] * source[10]
    for item in range(tl.program_id(0), count * tiles, tl.num_programs(0)):
        image = tl.cast(item // tiles, tl.int64)
        rows, cell = _fill_tile(source, image, item % tiles * ROWS, WINDOW, NORM, OUT)
        winner = search(rows, cell >= 0, book, D, 2, False)
        at = (image * cells + cell) * (units + 1) + tl.where(winner < 0, units, winner)
        tl.atomic_add(counts + at, 1, cell >= 0, sem="relaxed")


@triton.jit
def _squares(
    rows: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    weight: tl.tensor,
    sizes: tl.tensor,
    index: tl.tensor,
    units: tl.tensor,
    D: tl.constexpr,
) -> Any:
    """Squared distances to units `index`; inf for one that does not exist."""
    products = _products(rows, live, weight, index, units, D)
    own = tl.load(sizes + index, index < units, other=INF)
    return tl.maximum(size[:, None] + own[None, :] - 2 * products, 0.0)


@triton.jit
def _pool(
    out: tl.tensor, codes: tl.tensor, cell: tl.tensor, exists: tl.tensor, MAXIMUM: tl.constexpr
) -> None:
    """Merge each patch's codes into its cell, at pointers `out`."""
    if MAXIMUM:
        tl.atomic_max(out, codes, (cell >= 0)[:, None] & exists[None, :], sem="relaxed")
    else:
        # The first patch of each cell adds the sum of all, so no sum depends on thread order.
        same, patch = cell[:, None] == cell[None, :], tl.arange(0, ROWS)
        leads = (cell >= 0) & (tl.min(tl.where(same, patch[None, :], ROWS), 1) == patch)
        sums = tl.dot(
            same.to(tl.float32), tl.where(exists[None, :], codes, 0.0), input_precision="tf32x3"
        )
        writes = leads[:, None] & exists[None, :]
        tl.store(out, tl.load(out, writes, other=0) + sums, writes)


@triton.jit(do_not_specialize=["count", "units"])
def _encode(
    pooled: tl.tensor,
    count: tl.tensor,
    source: tl.tuple,
    spoiled: tl.tensor,
    weight: tl.tensor,
    sizes: tl.tensor,
    units: tl.tensor,
    parameter: tl.tensor,
    WINDOW: tl.constexpr,
    NORM: tl.constexpr,
    OUT: tl.constexpr,
    D: tl.constexpr,
    ENCODING: tl.constexpr,
    MAXIMUM: tl.constexpr,
) -> None:
    cells = source[10] * source[10]
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        image = tl.cast(item, tl.int64)
        for start in range(0, source[8] * source[9], ROWS):
            rows, cell = _fill_tile(source, image, start, WINDOW, NORM, OUT)
            size = tl.zeros((ROWS,), tl.float32)
            for first in range(0, D, DEPTH):
                size += fold(load_block(rows, cell >= 0, first, D), 2)
            live = (cell >= 0) & (size < INF)
            tl.store(spoiled + image * cells + cell, 1, (cell >= 0) & ~live)
            size = tl.where(live, size, 0.0)

            # The triangle needs a patch's mean distance first, and the softmax its denominator.
            summed, least = tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), INF, tl.float32)
            if ENCODING != "threshold":
                for first in range(0, units, UNITS):
                    index = first + tl.arange(0, UNITS)
                    squares = _squares(rows, live, size, weight, sizes, index, units, D)
                    if ENCODING == "triangle":
                        summed += tl.sum(
                            tl.where((index < units)[None, :], tl.sqrt(squares), 0.0), 1
                        )
                    else:
                        lower = tl.minimum(least, tl.min(squares, 1))
                        shares = tl.sum(tl.exp((lower[:, None] - squares) / parameter), 1)
                        summed, least = summed * tl.exp((lower - least) / parameter) + shares, lower

            for first in range(0, units, UNITS):
                index = first + tl.arange(0, UNITS)
                at = (image * cells + cell)[:, None] * units
                if ENCODING == "threshold":
                    products = _products(rows, live, weight, index, units, D)
                    out = pooled + 2 * at + index[None, :]
                    _pool(
                        out + units,
                        tl.maximum(-products - parameter, 0.0),
                        cell,
                        index < units,
                        MAXIMUM,
                    )
                    codes = tl.maximum(products - parameter, 0.0)
                else:
                    squares = _squares(rows, live, size, weight, sizes, index, units, D)
                    out = pooled + at + index[None, :]
                    if ENCODING == "triangle":
                        codes = tl.maximum((summed / units)[:, None] - tl.sqrt(squares), 0.0)
                    else:
                        codes = tl.exp((least[:, None] - squares) / parameter) / summed[:, None]
                _pool(out, codes, cell, index < units, MAXIMUM)


def _launch(
    kernel: Any,
    out: Tensor,
    patches: tuple[Tensor, Tensor, Tensor, int],
    window: Sequence[Any],
    *arguments: Any,
    **constants: Any,
) -> None:
    images, row_cells, col_cells, side = patches
    size, stride, norm, center, projection = window
    count, channels, height, width = images.shape
    length, projected = channels * math.prod(size), 0 if projection is None else len(projection)
    programs = resident_programs(images.device) if count else 0
    scratch = images.new_empty(programs * ROWS.value, length + projected)
    tensors = (
        images,
        row_cells,
        col_cells,
        center,
        center if projection is None else projection,
        scratch,
    )
    shape = height, width, row_cells.shape[1], col_cells.shape[1], side
    launch(
        kernel,
        programs,
        out,
        count,
        (*(tensor.contiguous() for tensor in tensors), *shape),
        *arguments,
        WINDOW=(*size, *stride, length, channels),
        NORM=tuple(norm),
        OUT=projected,
        D=projected or length,
        **constants,
        **OPTIONS,
    )


def patch_counts(
    images: Tensor, row_cells: Tensor, col_cells: Tensor, side: int, weight: Tensor, *window: Any
) -> Tensor:
    counts = images.new_zeros((len(images), side * side, len(weight) + 1), dtype=torch.int32)
    _launch(_count, counts, (images, row_cells, col_cells, side), window, *codebook(weight, 2))
    return counts.float()


def patch_codes(
    images: Tensor, row_cells: Tensor, col_cells: Tensor, side: int, weight: Tensor, *rest: Any
) -> Tensor:
    *window, encoding, parameter, maximum = rest
    units = len(weight)
    pooled = images.new_zeros((len(images), side * side, units * (1 + (encoding == "threshold"))))
    spoiled = images.new_zeros((len(images), side * side, 1), dtype=torch.int32)
    arguments = spoiled, weight.contiguous(), weight.square().sum(1), units, float(parameter)
    patches = images, row_cells, col_cells, side
    _launch(_encode, pooled, patches, window, *arguments, ENCODING=encoding, MAXIMUM=maximum)
    return pooled.masked_fill_(spoiled > 0, math.nan)
