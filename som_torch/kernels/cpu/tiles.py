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
    Norm,
    fold,
    measure,
)
from som_torch.kernels.cpu.launch import Array, allocating_piece, piece
from som_torch.kernels.cpu.memory import empty
from som_torch.kernels.cpu.simd import (
    LANES,
    bits,
    five_products,
    full,
    item,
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
    row: Array
    """The row under a second look, in one piece."""
    limits: Array
    winners: Array


@allocating_piece
def new_scratch(book: Codebook) -> Scratch:
    features, units = len(book.shift), len(book.half_squares)
    tile = empty((features + 1, LANES), np.float32)
    store(tile, (features, 0), full(tile, 0))
    return Scratch(
        tile,
        empty((book.pairs.shape[1], LANES), np.int32),
        empty((units, LANES), np.float32),
        empty((units // 5, LANES), np.float32),
        empty(units // 5, np.int64),
        empty((1, features), book.weight.dtype),
        empty(LANES, np.float32),
        empty(LANES, np.float32),
    )


@piece
def _group(first: int) -> tuple[int, int, int, int, int]:
    return first, first + 1, first + 2, first + 3, first + 4


@piece
def _keep(five: Any, group: int, scores: Array, lows: Array, best: Any) -> Any:
    for index in range(5):
        store(scores, (5 * group + index, 0), five[index])
    low = min(min(min(five[0], five[1]), min(five[2], five[3])), five[4])
    store(lows, (group, 0), low)
    return min(low, best)


@piece
def _from_products(five: Any, step: Any, halves: Array, unit: int) -> Any:
    return (
        item(halves, (unit,)) - single(five[0]) * step,
        item(halves, (unit + 1,)) - single(five[1]) * step,
        item(halves, (unit + 2,)) - single(five[2]) * step,
        item(halves, (unit + 3,)) - single(five[3]) * step,
        item(halves, (unit + 4,)) - single(five[4]) * step,
    )


@piece
def _score_by_products(book: Codebook, scratch: Scratch) -> Any:
    """Score by ``|w|^2 / 2 - x.w``."""
    tile, pairs, scores, lows = scratch.tile, scratch.pairs, scratch.scores, scratch.lows
    features = len(book.shift)
    even = odd = full(tile, TINY)
    for k in range(0, features, 2):
        even, odd = fold(None, even, load(tile, (k, 0))), fold(None, odd, load(tile, (k + 1, 0)))
    length = sqrt(even + odd)
    reach = length * math.sqrt(book.radius)
    error = (reach * 2 + book.radius) * roundoff(features) + TINY
    best, halves = full(tile, np.inf), book.half_squares
    if book.precision == COARSE:
        gain, step, rounded = STEPS / length, reach * (1 / STEPS**2), book.pairs
        for k in range(len(pairs)):
            first, second = load(tile, (2 * k, 0)), load(tile, (2 * k + 1, 0))
            store(pairs, (k, 0), paired(first * gain, second * gain))
        for group in range(len(lows)):
            unit = 5 * group
            sums = five_products(pairs, 0, rounded, _group(unit))
            best = _keep(_from_products(sums, step, halves, unit), group, scores, lows, best)
        # Each value is off by half a step, in the row and in the unit, for each of two scores.
        return reach * (2.1 * math.sqrt(features) / STEPS) + error + best
    values, scaled = tile[:features], book.scaled
    for group in range(len(lows)):
        unit = 5 * group
        products = five_products(values, 0, scaled, _group(unit))
        best = _keep(_from_products(products, 1, halves, unit), group, scores, lows, best)
    return error + best


@piece
def roundoff(terms: int) -> float:
    """One float32 rounding for each term of a sum, and a few for the copies and for the bound."""
    return (terms + 8) * 2.0**-24


@piece
def _fold_gap(p: Norm, so_far: Any, gap: Any) -> Any:
    """`fold`, less missing values: `max` drops a NaN on its left."""
    if p is None:
        return fold(None, so_far, gap)
    if p == np.inf:
        return max(abs(gap), so_far)
    return max(gap * gap if p == 2 else abs(gap), 0) + so_far


@piece
def _five_folds(p: Norm, tile: Array, scaled: Array, unit: int) -> Any:
    s0 = s1 = s2 = s3 = s4 = full(tile, 0)
    for k in range(scaled.shape[1]):
        values = load(tile, (k, 0))
        s0 = _fold_gap(p, s0, values - item(scaled, (unit, k)))
        s1 = _fold_gap(p, s1, values - item(scaled, (unit + 1, k)))
        s2 = _fold_gap(p, s2, values - item(scaled, (unit + 2, k)))
        s3 = _fold_gap(p, s3, values - item(scaled, (unit + 3, k)))
        s4 = _fold_gap(p, s4, values - item(scaled, (unit + 4, k)))
    return s0, s1, s2, s3, s4


@piece
def five_norms(p: Norm, tile: Array, points: Array, first: int) -> Any:
    """The `fold` of the gaps between each column of `tile` and five `points` from `first`."""
    # With constants, each norm gets a loop of its own.
    if p is None:
        return _five_folds(None, tile, points, first)
    if p == 1:
        return _five_folds(1.0, tile, points, first)
    if p == 2:
        return _five_folds(2.0, tile, points, first)
    return _five_folds(np.inf, tile, points, first)


@piece
def _score_by_differences(p: float, book: Codebook, scratch: Scratch) -> Any:
    tile, scores, lows, scaled = scratch.tile, scratch.scores, scratch.lows, book.scaled
    units, features = book.weight.shape
    best = full(tile, np.inf)
    for group in range(len(lows)):
        best = _keep(five_norms(p, tile, scaled, 5 * group), group, scores, lows, best)
    for unit in range(units, len(scores)):
        store(scores, (unit, 0), full(tile, np.inf))
    size = poison = full(tile, 0)
    for k in range(features):
        values = load(tile, (k, 0))
        size = _fold_gap(p, size, values)
        poison = values * 0 + poison
    error = (size + book.radius) * (4 * roundoff(1 if p == np.inf else features)) + TINY
    # An empty row scores 0 everywhere; the second look must see it even with a single unit.
    return where(size == 0, np.inf, error + best if book.masked else error + best + poison)


@piece
def _score(p: Norm, book: Codebook, scratch: Scratch) -> Any:
    """Fill in `scores` and `lows`. Returns the highest score that a winner can have."""
    if p is None:
        return _score_by_products(book, scratch)
    return _score_by_differences(p, book, scratch)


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
def copy_row(rows: Array, lane: int, masked: bool, copy: Array) -> bool:
    """Returns whether the row has a winner: it has a value, and no inf and no unmasked NaN."""
    finite = missing = 0
    for k in range(rows.shape[1]):
        value = copy[0, k] = rows[lane, k]
        finite += abs(value) < np.inf
        missing += value != value
    return finite > 0 and finite + (missing if masked else 0) == rows.shape[1]


@piece
def _second_look(rows: Array, lane: int, book: Codebook, scratch: Scratch, groups: int) -> int:
    """Measure a row's candidates and correct its winner. Returns how many there were."""
    weight, scores, limit, row = book.weight, scratch.scores, scratch.limits[lane], scratch.row
    winner, best, looks = -1, np.inf, 0
    for index in range(groups if copy_row(rows, lane, book.masked, row) else 0):
        group = scratch.near[index]
        if scratch.lows[group, lane] > limit:
            continue
        for unit in range(5 * group, min(5 * group + 5, len(weight))):
            if not scores[unit, lane] > limit:
                size, looks = measure(row, 0, weight, unit, book.scale, book.p), looks + 1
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
    else:
        groups, doubts = _short_list(_score(book.p, book, scratch), scratch)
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
