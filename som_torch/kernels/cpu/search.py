"""The nearest units of each row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels import reference
from som_torch.kernels.cpu import table
from som_torch.kernels.cpu.access import load
from som_torch.kernels.cpu.codebook import (
    FINE,
    Codebook,
    Norm,
    as_norm,
    first_precision,
    measure,
    prepare,
    unfolded,
)
from som_torch.kernels.cpu.few_rows import search_few
from som_torch.kernels.cpu.fives import fill_tile
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel
from som_torch.kernels.cpu.memory import zeros
from som_torch.kernels.cpu.simd import LANES, bits, trailing_zeros
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import gives_up, new_scratch, search_tile

# Insertion takes time in the square of the ranks; past this, sorting all distances is faster.
MOST_RANKS = 32
# Room for no distances, made once because a small search would feel it.
_NOTHING = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0)}


@allocating_piece
def _search_rows(start: int, stop: int, x: Array, book: Codebook, out: Any, flags: Any) -> None:
    (winners, distances), (failed, lost) = out, flags
    scratch, saved = new_scratch(book, len(winners) // len(x)), 0
    for first in range(start, stop, LANES):
        if gives_up(book, saved, failed):
            return
        rows = x[first : min(first + LANES, stop)]
        fill_tile(x, first, book.scale, book.shift, scratch.tile)
        saved += search_tile(rows, book, scratch)
        for rank in range(len(scratch.winners)):
            places = winners[rank * len(x) + first :]
            for lane in range(len(rows)):
                places[lane] = scratch.winners[rank, lane]
        if trailing_zeros(bits(load(scratch.winners, (0, 0)) < 0)) < len(rows):
            lost[0] = True
        for row in range(first, first + len(rows) if len(distances) else 0):
            size = np.nan
            if winners[row] >= 0:
                size = measure(x, row, book.weight, winners[row], book.scale, book.p)
            distances[row] = unfolded(book.p, size) / book.scale


@kernel
def _search_many(team: Team, x: Array, weight: Array, p: Norm, masked: bool, out: Any) -> bool:
    parts = divide(team, len(x), (len(weight) + 32.0) * (x.shape[1] + 4), LANES)
    for precision in (first_precision(weight, p), FINE):
        book = prepare(team, weight, p, masked, precision)
        failed, lost = zeros(1, np.bool_), zeros(1, np.bool_)
        run_parts(_search_rows, parts, (x, book, out, (failed, lost)))
        if not failed[0]:
            break
    return not lost[0]


def _search(x: Array, weight: Tensor, p: float, masked: bool, out: Any) -> bool:
    """Fill in flat ranks, and any distances. Returns whether every row has a winner."""
    if len(x) <= LANES // 2:
        return search_few(x, as_array(weight), as_norm(p, masked), masked, out)
    return _search_many(current_team(), x, as_array(weight), as_norm(p, masked), masked, out)


def nearest(
    x: Tensor, weight: Tensor, p: float, masked: bool, measured: bool
) -> tuple[Tensor, Tensor]:
    rows = as_array(x)
    out = np.empty(len(rows), np.int64), np.empty(len(rows) if measured else 0, rows.dtype)
    _search(rows, weight, p, masked, out)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


def ranks(x: Tensor, weight: Tensor, p: float, masked: bool, k: int) -> Tensor:
    if k > MOST_RANKS:
        return reference.ranks(x, weight, p, masked, k, nearest, table.distances)
    rows = as_array(x)
    out = np.empty(k * len(rows), np.int64), _NOTHING[x.dtype]
    if not _search(rows, weight, p, masked, out):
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
