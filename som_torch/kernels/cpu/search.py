"""The nearest units of each row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels import reference
from som_torch.kernels.cpu import table
from som_torch.kernels.cpu.codebook import (
    EXACT,
    FINE,
    Codebook,
    Norm,
    as_norm,
    first_precision,
    measure,
    prepare,
    unfolded,
)
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import LINE, zeros
from som_torch.kernels.cpu.simd import LANES, bits, four_columns, load, prefetch, single, store
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import gives_up, new_scratch, search_tile

# Insertion takes time in the square of the ranks; past this, sorting all distances is faster.
MOST_RANKS = 64
_NOTHING = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0)}


@piece
def _fill_tile(x: Array, first: int, book: Codebook, tile: Array) -> None:
    scale, shift, features = book.scale, book.shift, x.shape[1]
    if (first + LANES - 1) * features + max(features, 4) > x.size:
        for k in range(features):
            for lane in range(LANES):
                tile[k, lane] = x[min(first + lane, len(x) - 1), k] * scale - shift[k]
        return
    for start in range(0, features, 4):
        col = max(0, min(start, features - 4))
        columns = four_columns(x, (first, col))
        for k in range(4):
            if k < features:
                store(tile, (col + k, 0), single(columns[k] * scale - shift[col + k]))
        for line in range(4 * LANES * x.itemsize // LINE):
            prefetch(x, (first + LANES, start * LANES + line * (LINE // x.itemsize)))


@allocating_piece
def _search_rows(start: int, stop: int, x: Array, book: Codebook, out: Any, flags: Any) -> None:
    (winners, distances), (failed, lost) = out, flags
    scratch, saved = new_scratch(book, len(winners) // len(x)), 0
    for first in range(start, stop, LANES):
        if gives_up(book, saved, failed):
            return
        # The last tile overlaps the one before, because a full one is faster to fill.
        origin, last = max(0, min(first, len(x) - LANES)), min(first + LANES, stop)
        if book.precision != EXACT:
            _fill_tile(x, origin, book, scratch.tile)
        saved += search_tile(x[origin:last], book, scratch)
        for rank in range(len(scratch.winners)):
            found, places = (
                scratch.winners[rank][first - origin :],
                winners[rank * len(x) + first :],
            )
            for lane in range(last - first):
                places[lane] = found[lane]
        if bits(load(scratch.winners, (0, 0)) < 0) << (64 - (last - origin)):
            lost[0] = True
        for row in range(first, last if len(distances) else 0):
            size = np.nan
            if winners[row] >= 0:
                size = measure(x, row, book.weight, winners[row], book.scale, book.p)
            distances[row] = unfolded(book.p, size) / book.scale


@kernel
def _nearest(team: Team, x: Array, weight: Array, p: Norm, masked: bool, out: Any) -> bool:
    """Fill in flat ranks, and any distances. Returns whether every row has a winner."""
    parts = divide(team, len(x), (len(weight) + 32.0) * (x.shape[1] + 4), LANES)
    for precision in (first_precision(len(x), weight, p), FINE):
        book, flags = prepare(team, weight, p, masked, precision), zeros((2, 1), np.bool_)
        run_parts(_search_rows, parts, (x, book, out, (flags[0], flags[1])))
        if not flags[0, 0]:
            break
    return not flags[1, 0]


def nearest(
    x: Tensor, weight: Tensor, p: float, masked: bool, measured: bool
) -> tuple[Tensor, Tensor]:
    rows = as_array(x)
    out = np.empty(len(rows), np.int64), np.empty(len(rows) if measured else 0, rows.dtype)
    _nearest(current_team(), rows, as_array(weight), as_norm(p, masked), masked, out)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


def ranks(x: Tensor, weight: Tensor, p: float, masked: bool, k: int) -> Tensor:
    if k > MOST_RANKS:
        return reference.ranks(x, weight, p, masked, k, nearest, table.distances)
    rows = as_array(x)
    out = np.empty(k * len(rows), np.int64), _NOTHING[x.dtype]
    if not _nearest(current_team(), rows, as_array(weight), as_norm(p, masked), masked, out):
        raise reference.NoWinner
    return torch.from_numpy(out[0])


@allocating_piece
def _scale_rows(start: int, stop: int, x: Array, out: Array) -> None:
    origin = zeros((1, x.shape[1]), x.dtype)
    for row in range(start, stop):
        scale, square = 1.0, measure(x, row, origin, 0, 1.0, None)
        if not 1e-200 < square < 1e200:
            scale = 1e150 if square < 1 else 1e-160
            square = measure(x, row, origin, 0, scale, None)
        gain = 1 / math.sqrt(square) if square else 0.0
        for k in range(x.shape[1]):
            out[row, k] = x[row, k] * scale * gain
        out[row, -1] = square == 0


@kernel
def _directions(team: Team, x: Array, out: Array) -> None:
    run_parts(_scale_rows, divide(team, len(x), 60.0 * x.shape[1], 1), (x, out))


def directions(x: Tensor) -> Tensor:
    out = np.empty((len(x), x.shape[1] + 1))
    _directions(current_team(), as_array(x), out)
    return torch.from_numpy(out)
