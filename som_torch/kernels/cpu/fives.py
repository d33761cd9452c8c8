"""The inner loops: a tile, with one point in each lane, against five other points at a time."""

from typing import Any

import numpy as np

from som_torch.kernels.cpu.access import columns, item, load, prefetch, store
from som_torch.kernels.cpu.codebook import Norm, fold_present
from som_torch.kernels.cpu.launch import Array, piece
from som_torch.kernels.cpu.memory import LINE
from som_torch.kernels.cpu.simd import BYTES, full, lanes_of, multiply_add


@piece
def fill_tile(x: Array, first: int, scale: Any, shift: Array, tile: Array) -> None:
    """``x * scale - shift`` from row `first`, one a column. Past its end, the last row repeats."""
    lanes, features = lanes_of(tile), x.shape[1]
    side = lanes * LINE // BYTES
    for lane in range(0, lanes, side):
        for col in range(0, features, side):
            square = columns(x, (first + lane, col), tile)
            for k in range(side):
                if col + k < features:
                    store(tile, (col + k, lane), square[k] * scale - item(shift, (col + k,)))
            # The same share of the next tile's rows, but in the order in which they are stored.
            for line in range(0, side * side, LINE * lanes_of(x) // BYTES):
                prefetch(x, (first + lanes + lane, col * side + line))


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


@piece
def _fold_pair(p: Norm, so_far: Any, values: Any, point: Any, tile_misses: bool) -> Any:
    # Testing an operand and not the gap takes one comparison for many products.
    return fold_present(p, so_far, values - point, values if tile_misses else full(values, point))


@piece
def _five_folds(p: Norm, tile: Array, points: Array, rows: Any, tile_misses: bool) -> Any:
    r0, r1, r2, r3, r4 = rows
    s0 = s1 = s2 = s3 = s4 = full(tile, 0)
    for k in range(points.shape[1]):
        values = load(tile, (k, 0))
        s0 = _fold_pair(p, s0, values, item(points, (r0, k)), tile_misses)
        s1 = _fold_pair(p, s1, values, item(points, (r1, k)), tile_misses)
        s2 = _fold_pair(p, s2, values, item(points, (r2, k)), tile_misses)
        s3 = _fold_pair(p, s3, values, item(points, (r3, k)), tile_misses)
        s4 = _fold_pair(p, s4, values, item(points, (r4, k)), tile_misses)
    return s0, s1, s2, s3, s4


@piece
def five_norms(p: Norm, tile: Array, points: Array, rows: Any, tile_misses: bool) -> Any:
    """The `fold` of the gaps between each column of `tile` and five `rows` of `points`.

    Values may be missing in the tile if `tile_misses`, and else in the points.
    """
    # With constants, each norm gets a loop of its own.
    if p is None:
        return _five_folds(None, tile, points, rows, tile_misses)
    if p == 1:
        return _five_folds(1.0, tile, points, rows, tile_misses)
    if p == 2:
        return _five_folds(2.0, tile, points, rows, tile_misses)
    return _five_folds(np.inf, tile, points, rows, tile_misses)
