"""The nearest unit: float32 scores for a tile of rows, then a second look where they are close.

Scores come from centered, scaled copies and carry a known rounding error. A row whose two best
scores differ by more than that error is settled. For any other row, the units within the error
are measured again by float64 differences of the original values.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.launch import Array, as_array, kernel, piece, run_parts
from som_torch.kernels.cpu.simd import (
    LANES,
    aligned,
    bits,
    five_from,
    five_products,
    full,
    load,
    sqrt,
    store,
    trailing_zeros,
    where,
)


class Codebook(NamedTuple):
    weight: Array
    center: Array
    scale: float
    scaled: Array
    """float32 ``(weight - center) * scale``, within -1 to 1."""
    half_squares: Array
    radius: float
    """The largest `fold` of a scaled unit."""
    p: float
    masked: bool


@piece
def fold(p: float, so_far: Any, gap: Any) -> Any:
    """Add one coordinate to a p-norm (squared for p = 2), for scalars and vectors alike."""
    if p == 2:
        return gap * gap + so_far
    if p == 1:
        return abs(gap) + so_far
    return max(so_far, abs(gap))


@functools.partial(piece, fastmath={"reassoc", "contract"})
def measure(rows: Array, row: int, weight: Array, unit: int, scale: float, p: float) -> float:
    """The float64 `fold` of a row's scaled differences from a unit, less any missing ones."""
    size = 0.0
    for k in range(weight.shape[1]):
        gap = (np.float64(rows[row, k]) - weight[unit, k]) * scale
        size = fold(p, size, gap if gap == gap else 0.0)
    return size


@kernel
def prepare(weight: Array, p: float, masked: bool) -> Codebook:
    units, features = weight.shape
    low, high = weight[0].copy(), weight[0].copy()
    mean = np.zeros(features)
    for unit in range(units):
        for k in range(features):
            value = weight[unit, k]
            low[k], high[k] = min(low[k], value), max(high[k], value)
            mean[k] += value * (1 / units)
    center = np.empty(features, weight.dtype)
    peak = 0.0
    for k in range(features):
        center[k] = mean[k]
        peak = max(peak, np.float64(high[k]) - center[k], np.float64(center[k]) - low[k])
    scale = math.ldexp(1.0, -max(-1000, math.frexp(peak)[1]))

    scaled = np.empty((units, features), np.float32)
    half_squares = np.empty(units, np.float32)
    origin = np.zeros((1, features), np.float32)
    radius = 0.0
    for unit in range(units):
        for k in range(features):
            scaled[unit, k] = (np.float64(weight[unit, k]) - center[k]) * scale
        size = measure(origin, 0, scaled, unit, 1.0, p)
        half_squares[unit] = size / 2
        radius = max(radius, size)
    return Codebook(weight, center, scale, scaled, half_squares, radius, p, masked)


@piece
def _rank(ranking: Any, score: Any, scores: Array, unit: int) -> Any:
    best, second, winner = ranking
    store(scores, (unit, 0), score)
    return min(score, best), min(max(score, best), second), where(score < best, unit, winner)


@piece
def rank_by_products(tile: Array, book: Codebook, scores: Array) -> Any:
    """Rank by ``|w|^2 / 2 - x.w``. Returns the ranking and the error of a score difference."""
    units, halves = len(book.scaled), book.half_squares
    ranking = full(tile, np.inf), full(tile, np.inf), full(tile, 0)
    for unit in range(0, units, 5):
        products = five_products(tile, 0, book.scaled, five_from(unit, units))
        ranking = _rank(ranking, halves[unit] - products[0], scores, unit)
        if unit + 1 < units:
            ranking = _rank(ranking, halves[unit + 1] - products[1], scores, unit + 1)
        if unit + 2 < units:
            ranking = _rank(ranking, halves[unit + 2] - products[2], scores, unit + 2)
        if unit + 3 < units:
            ranking = _rank(ranking, halves[unit + 3] - products[3], scores, unit + 3)
        if unit + 4 < units:
            ranking = _rank(ranking, halves[unit + 4] - products[4], scores, unit + 4)
    size = full(tile, 0)
    for k in range(len(tile)):
        size = fold(2, size, load(tile, (k, 0)))
    return ranking, sqrt(size * book.radius) * 2 + book.radius


@piece
def _gap(tile: Array, k: int, value: float, masked: bool) -> Any:
    gap = load(tile, (k, 0)) - value
    return where(gap == gap, gap, 0) if masked else gap


@piece
def _rank_by_differences(tile: Array, book: Codebook, scores: Array) -> Any:
    ranking = full(tile, np.inf), full(tile, np.inf), full(tile, 0)
    for unit in range(len(book.scaled)):
        score = full(tile, 0)
        for k in range(len(tile)):
            score = fold(book.p, score, _gap(tile, k, book.scaled[unit, k], book.masked))
        ranking = _rank(ranking, score, scores, unit)
    size = poison = full(tile, 0)
    for k in range(len(tile)):
        value = _gap(tile, k, 0, book.masked)
        size, poison = fold(book.p, size, value), value * 0 + poison  # `max` can drop a NaN
    # An empty row scores 0 everywhere; the second look must see it even with a single unit.
    return ranking, where(size == 0, np.inf, (size + poison + book.radius) * 4)


@piece
def _second_look(rows: Array, lane: int, book: Codebook, scores: Array, limit: float) -> int:
    present = 0
    for k in range(rows.shape[1]):
        if np.isfinite(rows[lane, k]):
            present += 1
        elif not (book.masked and np.isnan(rows[lane, k])):
            return -1
    winner, best = -1, np.inf
    for unit in range(len(book.weight) if present else 0):
        if not scores[unit, lane] > limit:
            size = measure(rows, lane, book.weight, unit, book.scale, book.p)
            if size < best or winner < 0:
                winner, best = unit, size
    return winner


@piece
def search_scratch(book: Codebook) -> Array:
    return aligned(len(book.weight) + 2, LANES, np.float32)


@piece
def settle(ranked: Any, rows: Array, book: Codebook, scratch: Array) -> Array:
    """The winners of up to `LANES` `rows`, from the ranking of their centered, scaled copies."""
    (best, second, winner), magnitude = ranked
    # One rounding for each term of a sum, and a few for the copies and for this bound.
    limit = magnitude * ((rows.shape[1] + 8) * 2.0**-24) + 1e-30 + best
    winners, limits = scratch[-1], scratch[-2]
    store(winners, (0,), winner)
    store(limits, (0,), limit)
    doubts = ~bits(limit < second)
    while doubts and trailing_zeros(doubts) < len(rows):
        lane = trailing_zeros(doubts)
        winners[lane] = _second_look(rows, lane, book, scratch, limits[lane])
        doubts &= doubts - 1
    return winners


@kernel
def _nearest(start: int, stop: int, x: Array, book: Codebook, out: tuple[Array, Array]) -> None:
    winners, distances = out
    weight, center, scale, p = book.weight, book.center, book.scale, book.p
    tile = aligned(x.shape[1], LANES, np.float32)
    tile[:] = 0
    scratch = search_scratch(book)
    for first in range(start, stop, LANES):
        rows = x[first : min(first + LANES, stop)]
        for lane in range(len(rows)):
            for k in range(len(tile)):
                tile[k, lane] = (np.float64(rows[lane, k]) - center[k]) * scale
        if p == 2 and not book.masked:
            ranked = rank_by_products(tile, book, scratch)
        else:
            ranked = _rank_by_differences(tile, book, scratch)
        found = settle(ranked, rows, book, scratch)
        for lane in range(len(rows)):
            winner = winners[first + lane] = int(found[lane])
            size = measure(rows, lane, weight, winner, scale, p) if winner >= 0 else np.nan
            distances[first + lane] = (math.sqrt(size) if p == 2 else size) / scale


def nearest(x: Tensor, weight: Tensor, p: float, masked: bool) -> tuple[Tensor, Tensor]:
    rows = as_array(x)
    out = np.empty(len(rows), np.int64), np.empty(len(rows), rows.dtype)
    book = prepare(as_array(weight), float(p), masked)
    work = (len(weight) + 64) * (rows.shape[1] + 8)
    run_parts(_nearest, len(rows), work, rows, book, out, multiple=LANES)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


@kernel
def _directions(start: int, stop: int, x: Array, out: Array) -> None:
    origin = np.zeros((1, x.shape[1]), x.dtype)
    for row in range(start, stop):
        scale, square = 1.0, measure(x, row, origin, 0, 1.0, 2.0)
        if not 1e-200 < square < 1e200:
            scale = 1e150 if square < 1 else 1e-160
            square = measure(x, row, origin, 0, scale, 2.0)
        gain = 1 / math.sqrt(square) if square else 0.0
        for k in range(x.shape[1]):
            out[row, k] = x[row, k] * scale * gain
        out[row, -1] = square == 0


def directions(x: Tensor) -> Tensor:
    out = np.empty((len(x), x.shape[1] + 1))
    run_parts(_directions, len(x), 60 * x.shape[1], as_array(x), out)
    return torch.from_numpy(out)
