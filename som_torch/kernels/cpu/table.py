"""The distances to all units, by float64 differences."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.codebook import Norm, as_norm, power_of_two, unfolded
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.simd import DOUBLES, store
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import copy_row, five_norms

# Rows that pass over each block of units while it is in the cache.
ROWS = 20


@allocating_piece
def _blocks(weight: Array) -> tuple[Array, float]:
    """``(blocks, features, DOUBLES)`` units, and the power of two that keeps squares in range."""
    units, features = weight.shape
    count, peak = -(-units // DOUBLES), 0.0
    for unit in range(units if weight.itemsize == 8 else 0):
        for k in range(features):
            peak = max(peak, abs(weight[unit, k]))
    scale = power_of_two(peak, weight)
    blocks = empty((count, features, DOUBLES), np.float64)
    for unit in range(count * DOUBLES):
        for k in range(features):
            blocks[unit // DOUBLES, k, unit % DOUBLES] = weight[min(unit, units - 1), k] * scale
    return blocks, scale


@allocating_piece
def _measure_rows(start: int, stop: int, x: Array, book: Any, p: Norm, table: Array) -> None:
    blocks, scale, units, masked = book
    rows, usable = zeros((ROWS, x.shape[1]), np.float64), empty(ROWS, np.bool_)
    sizes = empty((ROWS, len(blocks) * DOUBLES), np.float64)
    for first in range(start, stop, ROWS):
        count = min(ROWS, stop - first)
        for row in range(count):
            usable[row] = copy_row(x, first + row, masked, rows[row:])
            for k in range(x.shape[1]):
                rows[row, k] *= scale
        for block in range(len(blocks)):
            for row in range(0, count, 5):
                five = five_norms(p, blocks[block], rows, row)
                for index in range(5):
                    store(sizes, (row + index, block * DOUBLES), five[index])
        for row in range(count):
            gain = 1 / scale if usable[row] else np.nan
            for unit in range(units):
                table[first + row, unit] = unfolded(p, sizes[row, unit]) * gain


@kernel
def _measure(team: Team, x: Array, weight: Array, p: Norm, masked: bool, table: Array) -> None:
    blocks, scale = _blocks(weight)
    parts = divide(team, len(x), 2.0 * len(weight) * (x.shape[1] + 16), 5)
    run_parts(_measure_rows, parts, (x, (blocks, scale, len(weight), masked), p, table))


def distances(x: Tensor, weight: Tensor, p: float, masked: bool) -> Tensor:
    rows = as_array(x)
    table = np.empty((len(x), len(weight)), rows.dtype)
    _measure(current_team(), rows, as_array(weight), as_norm(p, masked), masked, table)
    return torch.from_numpy(table)
