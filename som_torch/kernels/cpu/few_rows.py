"""The nearest units of too few rows to fill a tile, from their distances to all units."""

from typing import Any

import numpy as np

from som_torch.kernels.cpu.access import load_wide
from som_torch.kernels.cpu.codebook import Norm, measure, power_of_two, unfolded
from som_torch.kernels.cpu.launch import Array, kernel, piece
from som_torch.kernels.cpu.memory import empty
from som_torch.kernels.cpu.simd import WIDE, lowest, where
from som_torch.kernels.cpu.table import table_of
from som_torch.kernels.cpu.tiles import has_winner, insert, roundoff


@piece
def _bound(distances: Array, ranks: int, lows: Array) -> tuple[float, float]:
    """A distance within which `ranks` units lie, and a finite one of their size to scale by."""
    lows[:] = np.inf
    for unit in range(len(distances) // WIDE * WIDE, len(distances)):
        lows[unit % WIDE] = distances[unit]
    least = load_wide(lows, (0,))
    for first in range(0, len(distances) - WIDE + 1, WIDE):
        least = min(load_wide(distances, (first,)), least)
    bound = finite = 1e300
    for _ in range(ranks):
        bound = lowest(least)
        least, finite = where(least == bound, np.inf, least), bound if bound < np.inf else finite
    return bound, finite


@kernel
def _pick(table: Array, x: Array, weight: Array, p: Norm, masked: bool, out: Any) -> bool:
    (winners, distances), complete = out, True
    ranks, tiny = len(winners) // max(1, len(x)), 1e-44 if x.itemsize == 4 else 1e-322
    sizes, lows = empty(ranks, np.float64), empty(WIDE, x.dtype)
    winners[:] = -1
    for row in range(len(x)):
        sizes[0], scale = np.nan, 1.0
        if has_winner(x[row], masked):
            bound, finite = _bound(table[row], ranks, lows)
            limit = bound * (1 + 2 * roundoff(x.shape[1])) + tiny
            scale = power_of_two(finite + tiny, x)
            for unit in range(len(weight)):
                if not table[row, unit] > limit:
                    size = measure(x, row, weight, unit, scale, p)
                    insert(size, unit, sizes, winners[row :: len(x)])
        complete &= winners[row] >= 0
        if len(distances):
            distances[row] = unfolded(p, sizes[0]) / scale
    return complete


def search_few(x: Array, weight: Array, p: Norm, masked: bool, out: Any) -> bool:
    return _pick(table_of(x, weight, p, masked), x, weight, p, masked, out)
