"""The nearest unit of each row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import zeros
from som_torch.kernels.cpu.simd import LANES, four_columns, prefetch, single, store
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import gives_up, new_scratch, search_tile


@piece
def _fill_tile(rows: Array, book: Codebook, tile: Array) -> None:
    scale, shift = book.scale, book.shift
    whole = len(shift) // 4 * 4 if len(rows) == LANES else 0
    for first in range(0, whole, 4):
        columns = four_columns(rows, (0, first))
        for k in range(4):
            store(tile, (first + k, 0), single(columns[k] * scale - shift[first + k]))
        for line in range(0, 4 * LANES, 64 // rows.itemsize):
            prefetch(rows, (LANES, first * LANES + line))
    for k in range(whole, len(shift)):
        for lane in range(LANES):
            tile[k, lane] = rows[min(lane, len(rows) - 1), k] * scale - shift[k]


@allocating_piece
def _search_rows(start: int, stop: int, x: Array, book: Codebook, out: Any, failed: Array) -> None:
    winners, distances = out
    scratch, saved = new_scratch(book), 0
    for first in range(start, stop, LANES):
        if gives_up(book, saved, failed):
            return
        rows = x[first : min(first + LANES, stop)]
        _fill_tile(rows, book, scratch.tile)
        saved += search_tile(rows, book, scratch)
        for lane in range(len(rows)):
            winners[first + lane] = scratch.winners[lane]
        for row in range(first, first + len(rows) if len(distances) else 0):
            size = np.nan
            if winners[row] >= 0:
                size = measure(x, row, book.weight, winners[row], book.scale, book.p)
            distances[row] = unfolded(book.p, size) / book.scale


@kernel
def _nearest(team: Team, x: Array, weight: Array, p: Norm, masked: bool, out: Any) -> None:
    parts = divide(team, len(x), (len(weight) + 32.0) * (x.shape[1] + 4), LANES)
    for precision in (first_precision(len(x), weight, p), FINE):
        book, failed = prepare(team, weight, p, masked, precision), zeros(1, np.bool_)
        run_parts(_search_rows, parts, (x, book, out, failed))
        if not failed[0]:
            return


def nearest(
    x: Tensor, weight: Tensor, p: float, masked: bool, measured: bool
) -> tuple[Tensor, Tensor]:
    rows = as_array(x)
    out = np.empty(len(rows), np.int64), np.empty(len(rows) if measured else 0, rows.dtype)
    _nearest(current_team(), rows, as_array(weight), as_norm(p, masked), masked, out)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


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
