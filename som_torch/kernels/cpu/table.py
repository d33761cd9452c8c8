"""The distances to all units, by differences, with the units across the lanes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.access import load, store
from som_torch.kernels.cpu.codebook import Norm, as_norm, fold_in_any_order, measure, unfolded
from som_torch.kernels.cpu.fives import fill_tile, five_from, five_norms
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.simd import bits, lanes_of, sqrt, trailing_zeros
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import has_winner

# Rows that pass over each tile of units: enough to pay for filling it, and still in the cache.
ROWS = 160


@piece
def _at_any_scale(x: Array, row: int, weight: Array, unit: int, p: Norm) -> float:
    scale, size = 1.0, measure(x, row, weight, unit, 1.0, p)
    if not 1e-200 < size < 1e200:
        scale = 2.0**600 if size < 1 else 2.0**-600
        size = measure(x, row, weight, unit, scale, p)
    return unfolded(p, size) / scale


@piece
def _along_rows(row: Array, units: Array, spare: Array) -> Any:
    """For a long row or two, reading the units as they lie beats turning them into a tile."""
    for unit in range(len(units)):
        size = spare.dtype.type(0)
        for k in range(len(row)):
            size = fold_in_any_order(None, size, row[k] - units[unit, k])
        spare[unit] = size
    return load(spare, (0,))


@piece
def _write(sizes: Any, at: Any, usable: bool, x: Array, weight: Array, p: Norm, out: Any) -> None:
    """One row's distances to a tile of units. Those that left the range are measured again."""
    (row, first), (table, spare) = at, out
    count = min(len(spare), len(weight) - first)
    norms = (sqrt(sizes) if p is None or p == 2 else sizes) * (1 if usable else np.nan)
    if count == len(spare):
        store(table, at, norms)
    else:
        store(spare, (0,), norms)
        for lane in range(count):
            table[row, first + lane] = spare[lane]
    odd = ~(bits((1e-28 if x.itemsize == 4 else 1e-280) < sizes) & bits(sizes < np.inf))
    while usable and trailing_zeros(odd) < count:
        unit, odd = first + trailing_zeros(odd), odd & (odd - 1)
        table[row, unit] = _at_any_scale(x, row, weight, unit, p)


@allocating_piece
def _measure_parts(
    start: int, stop: int, x: Array, weight: Array, p: Norm, masked: bool, table: Array
) -> None:
    """An item is one tile of units for one slice of the rows."""
    (units, features), lanes = weight.shape, lanes_of(weight)
    tile, origin = empty((features, lanes), weight.dtype), zeros(features, weight.dtype)
    usable, spare = empty(ROWS, np.bool_), empty(lanes, weight.dtype)
    for item in range(start, stop):
        part, block = divmod(item, -(-units // lanes))
        rows, first = x[part * ROWS : (part + 1) * ROWS], block * lanes
        out = table[part * ROWS : (part + 1) * ROWS]
        for row in range(len(rows) if item == start or not block else 0):
            usable[row] = has_winner(rows[row], masked)
        if p is None and len(rows) <= 3 and features >= 64:
            for row in range(len(rows)):
                sizes = _along_rows(rows[row], weight[first : first + lanes], spare)
                _write(sizes, (row, first), usable[row], rows, weight, p, (out, spare))
            continue
        fill_tile(weight, first, 1, origin, tile)
        for top in range(0, len(rows), 5):
            five = five_norms(p, tile, rows, five_from(top, len(rows)), False)
            for index in range(5):
                row = top + index
                if row < len(rows):
                    _write(five[index], (row, first), usable[row], rows, weight, p, (out, spare))


@kernel
def _measure(team: Team, x: Array, weight: Array, p: Norm, masked: bool, table: Array) -> None:
    lanes = lanes_of(weight)
    items = -(-len(x) // ROWS) * -(-len(weight) // lanes)
    work = (min(len(x), ROWS) + 10.0) * lanes * (x.shape[1] + 16)
    run_parts(_measure_parts, divide(team, items, work, 1), (x, weight, p, masked, table))


def table_of(x: Array, weight: Array, p: Norm, masked: bool) -> Array:
    table = np.empty((len(x), len(weight)), x.dtype)
    _measure(current_team(), x, weight, p, masked, table)
    return table


def distances(x: Tensor, weight: Tensor, p: float, masked: bool) -> Tensor:
    return torch.from_numpy(table_of(as_array(x), as_array(weight), as_norm(p, masked), masked))
