"""The winners of one tile of rows: cheap scores for all units, then a look at the close ones.

Scores come from centered, scaled copies and carry a known error. A row with only one unit within
that error of its best score is settled. For any other row, those units are measured again by
float64 differences of the original values.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from som_torch.kernels.cpu.codebook import (
    COARSE,
    EXACT,
    STEPS,
    TINY,
    Codebook,
    fold,
    fold_in_any_order,
)
from som_torch.kernels.cpu.launch import Array, piece
from som_torch.kernels.cpu.simd import (
    LANES,
    aligned,
    bits,
    five_from,
    five_products,
    full,
    load,
    paired,
    single,
    sqrt,
    store,
    trailing_zeros,
    where,
)

ALL_LANES = -1 if LANES == 64 else (1 << LANES) - 1


class Scratch(NamedTuple):
    tile: Array
    """The caller's centered, scaled rows, one a column, over a line of zeros."""
    pairs: Array
    scores: Array
    lows: Array
    """The least score in each group of five units."""
    near: Array
    """The groups that hold a candidate for any row."""
    limits: Array
    winners: Array


@piece
def new_scratch(book: Codebook) -> Scratch:
    features, units = len(book.shift), len(book.half_squares)
    tile = aligned(features + 1, LANES, np.float32)
    store(tile, (features, 0), full(tile, 0))
    return Scratch(
        tile,
        aligned(book.pairs.shape[1], LANES, np.int32),
        aligned(units, LANES, np.float32),
        aligned(units // 5, LANES, np.float32),
        np.empty(units // 5, np.int64),
        np.empty(LANES, np.float32),
        np.empty(LANES, np.float32),
    )


@piece
def measure(rows: Array, row: int, weight: Array, unit: int, scale: float, p: float) -> float:
    """The float64 `fold` of a row's scaled differences from a unit, less any missing ones."""
    size = 0.0
    for k in range(weight.shape[1]):
        gap = (np.float64(rows[row, k]) - weight[unit, k]) * scale
        size = fold_in_any_order(p, size, gap if gap == gap else 0.0)
    return size


@piece
def _keep(five: Any, unit: int, scores: Array, lows: Array, best: Any) -> Any:
    for index in range(5):
        store(scores, (unit + index, 0), five[index])
    low = min(min(min(five[0], five[1]), min(five[2], five[3])), five[4])
    store(lows, (unit // 5, 0), low)
    return min(low, best)


@piece
def _from_products(five: Any, step: Any, halves: Array, unit: int) -> Any:
    return (
        halves[unit] - single(five[0]) * step,
        halves[unit + 1] - single(five[1]) * step,
        halves[unit + 2] - single(five[2]) * step,
        halves[unit + 3] - single(five[3]) * step,
        halves[unit + 4] - single(five[4]) * step,
    )


@piece
def _score_by_products(book: Codebook, scratch: Scratch) -> Any:
    """Score by ``|w|^2 / 2 - x.w``. Returns the highest score that a winner can have."""
    tile, pairs, scores, lows = scratch.tile, scratch.pairs, scratch.scores, scratch.lows
    units, features = book.weight.shape
    even = odd = full(tile, TINY)
    for k in range(0, features, 2):
        even, odd = fold(2, even, load(tile, (k, 0))), fold(2, odd, load(tile, (k + 1, 0)))
    length = sqrt(even + odd)
    reach = length * math.sqrt(book.radius)
    error = (reach * 2 + book.radius) * roundoff(features) + TINY
    best, halves = full(tile, np.inf), book.half_squares
    if book.precision == COARSE:
        gain, step, rounded = STEPS / length, reach * (1 / STEPS**2), book.pairs
        for k in range(len(pairs)):
            first, second = load(tile, (2 * k, 0)), load(tile, (2 * k + 1, 0))
            store(pairs, (k, 0), paired(first * gain, second * gain))
        for unit in range(0, units, 5):
            sums = five_products(pairs, 0, rounded, five_from(unit, units))
            best = _keep(_from_products(sums, step, halves, unit), unit, scores, lows, best)
        # Each value is off by half a step, in the row and in the unit, for each of two scores.
        return reach * (2.1 * math.sqrt(features) / STEPS) + error + best
    values, scaled = tile[:features], book.scaled
    for unit in range(0, units, 5):
        products = five_products(values, 0, scaled, five_from(unit, units))
        best = _keep(_from_products(products, 1, halves, unit), unit, scores, lows, best)
    return error + best


@piece
def roundoff(terms: int) -> float:
    """One float32 rounding for each term of a sum, and a few for the copies and for the bound."""
    return (terms + 8) * 2.0**-24


@piece
def _fold_gap(book: Codebook, so_far: Any, gap: Any) -> Any:
    return fold(book.p, so_far, where(gap == gap, gap, 0) if book.masked else gap)


@piece
def _score_by_differences(book: Codebook, scratch: Scratch) -> Any:
    tile, scores, lows, scaled = scratch.tile, scratch.scores, scratch.lows, book.scaled
    units, features = scaled.shape
    best = full(tile, np.inf)
    for first in range(0, units, 5):
        for unit in range(first, first + 5):
            score = full(tile, 0 if unit < units else np.inf)
            for k in range(features if unit < units else 0):
                score = _fold_gap(book, score, load(tile, (k, 0)) - scaled[unit, k])
            store(scores, (unit, 0), score)
            low = score if unit == first else min(score, load(lows, (first // 5, 0)))
            store(lows, (first // 5, 0), low)
        best = min(load(lows, (first // 5, 0)), best)
    size = poison = full(tile, 0)
    for k in range(features):
        values = load(tile, (k, 0))
        size = _fold_gap(book, size, values)
        poison = _fold_gap(book, full(tile, 0), values) * 0 + poison  # `max` can drop a NaN
    error = (size + poison + book.radius) * (4 * roundoff(features if book.p <= 2 else 1))
    # An empty row scores 0 everywhere; the second look must see it even with a single unit.
    return where(size == 0, np.inf, error + TINY + best)


@piece
def _short_list(limit: Any, scratch: Scratch) -> tuple[int, int]:
    """Name a winner for each lane. Returns the length of `near`, and the lanes in doubt as bits."""
    scores, lows, near = scratch.scores, scratch.lows, scratch.near
    count = 0
    for group in range(len(lows)):
        near[count] = group
        count += bits(limit < load(lows, (group, 0))) != ALL_LANES
    winner = candidates = full(scores, 0)
    for index in range(count):
        for offset in range(5):
            unit = 5 * near[index] + offset
            far = limit < load(scores, (unit, 0))
            winner, candidates = (
                where(far, winner, unit),
                where(far, 0, full(scores, 1)) + candidates,
            )
    store(scratch.winners, (0,), winner)
    store(scratch.limits, (0,), limit)
    return count, ~bits(candidates == 1)


@piece
def _usable(rows: Array, row: int, masked: bool) -> bool:
    finite = missing = 0
    for k in range(rows.shape[1]):
        finite += abs(rows[row, k]) < np.inf
        missing += rows[row, k] != rows[row, k]
    return finite > 0 and finite + (missing if masked else 0) == rows.shape[1]


@piece
def _second_look(rows: Array, lane: int, book: Codebook, scratch: Scratch, groups: int) -> int:
    """Measure a row's candidates and correct its winner. Returns how many there were."""
    weight, scores, limit = book.weight, scratch.scores, scratch.limits[lane]
    winner, best, looks = -1, np.inf, 0
    for index in range(groups if limit < np.inf or _usable(rows, lane, book.masked) else 0):
        group = scratch.near[index]
        if scratch.lows[group, lane] > limit:
            continue
        for unit in range(5 * group, min(5 * group + 5, len(weight))):
            if not scores[unit, lane] > limit:
                size, looks = measure(rows, lane, weight, unit, book.scale, book.p), looks + 1
                if size < best or winner < 0:
                    winner, best = unit, size
    scratch.winners[lane] = winner
    return looks


@piece
def search_tile(rows: Array, book: Codebook, scratch: Scratch) -> int:
    """Fill in the winners of up to `LANES` `rows`. Returns the work that int16 scores saved."""
    units, features = book.weight.shape
    if book.precision == EXACT:
        groups, doubts = len(scratch.near), -1
        for group in range(groups):
            scratch.near[group] = group
        store(scratch.limits, (0,), full(scratch.limits, np.inf))
    elif book.p == 2 and not book.masked:
        groups, doubts = _short_list(_score_by_products(book, scratch), scratch)
    else:
        groups, doubts = _short_list(_score_by_differences(book, scratch), scratch)
    looks = 0
    while doubts and trailing_zeros(doubts) < len(rows):
        looks += _second_look(rows, trailing_zeros(doubts), book, scratch, groups)
        doubts &= doubts - 1
    return LANES * units * features // 2 - looks * 6 * (features + 30)


@piece
def gives_up(book: Codebook, saved: int, failed: Array) -> bool:
    """Whether, on any thread, second looks have cost so much that float32 should start over."""
    if book.precision == COARSE and saved < -2 * LANES * book.weight.size:
        failed[0] = True
    return failed[0]
