"""The nearest units for one tile of rows: cheap scores for all, then a look at the close ones.

Scores come from centered, scaled copies and carry a known error. A row with only one unit within
that error of its best score is settled. For any other row, those units are measured again by
float64 differences of the original values.

Storing every score would cost more than computing it. Units are instead laid out in groups of five,
and dealt out in turn to a few classes, and only the least score of each group and class is kept. A
unit can be close only if both its group and its class are.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from som_torch.grid import MAX_UNITS
from som_torch.kernels.cpu.access import item, load, store
from som_torch.kernels.cpu.codebook import (
    COARSE,
    STEPS,
    TINY,
    Codebook,
    Norm,
    fold,
    fold_present,
    measure,
)
from som_torch.kernels.cpu.fives import five_norms, five_products
from som_torch.kernels.cpu.launch import Array, allocating_piece, piece
from som_torch.kernels.cpu.memory import empty
from som_torch.kernels.cpu.simd import (
    LANES,
    bits,
    full,
    least,
    paired,
    single,
    sqrt,
    trailing_zeros,
    where,
)

ALL_LANES = -1 if LANES == 64 else (1 << LANES) - 1


class Scratch(NamedTuple):
    tile: Array
    """The caller's centered, scaled rows, one a column, over a line of zeros."""
    pairs: Array
    groups: Array
    classes: Array
    lowest: Array
    """The least few of `classes`, in order."""
    rows: Array
    """The rows under a second look, each in one piece."""
    sizes: Array
    """The measures of the `winners` that had a second look."""
    winners: Array
    """``(ranks, LANES)``"""


@allocating_piece
def new_scratch(book: Codebook, ranks: int) -> Scratch:
    features, units = len(book.shift), len(book.starts)
    tile = empty((features + 1, LANES), np.float32)
    store(tile, (features, 0), full(tile, 0))
    classes = 20
    while classes < 4 * ranks:
        classes *= 2
    return Scratch(
        tile,
        empty((book.pairs.shape[1], LANES), np.int32),
        empty((units // 5, LANES), np.float32),
        empty((classes, LANES), np.float32),
        empty((ranks, LANES), np.float32),
        empty((LANES, features), book.weight.dtype),
        empty((ranks, LANES), np.float64),
        empty((ranks, LANES), np.float32),
    )


@piece
def _group(first: int) -> tuple[int, int, int, int, int]:
    return first, first + 1, first + 2, first + 3, first + 4


@piece
def _first_class(group: int, classes: Array) -> int:
    return 5 * (group & (len(classes) // 5 - 1))


@piece
def _keep(five: Any, group: int, groups: Array, classes: Array) -> None:
    first = _first_class(group, classes)
    for index in range(5):
        store(classes, (first + index, 0), least(five[index], load(classes, (first + index, 0))))
    store(groups, (group, 0), min(min(min(five[0], five[1]), min(five[2], five[3])), five[4]))


@piece
def _added(five: Any, factor: Any, starts: Array, unit: int) -> Any:
    return (
        single(five[0]) * factor + item(starts, (unit,)),
        single(five[1]) * factor + item(starts, (unit + 1,)),
        single(five[2]) * factor + item(starts, (unit + 2,)),
        single(five[3]) * factor + item(starts, (unit + 3,)),
        single(five[4]) * factor + item(starts, (unit + 4,)),
    )


@piece
def _score_points(tile: Array, scaled: Array, starts: Array, groups: Array, classes: Array) -> None:
    """In a plane or a space the rows fit in registers, and products overlap with minima."""
    x, y, z, last = load(tile, (0, 0)), load(tile, (1, 0)), load(tile, (2, 0)), scaled.shape[1] - 1
    for group in range(len(groups)):
        low, first = full(tile, np.inf), _first_class(group, classes)
        for index in range(5):
            unit = 5 * group + index
            score = item(starts, (unit,)) - x * item(scaled, (unit, 0))
            score = score - y * item(scaled, (unit, 1)) - z * item(scaled, (unit, last))
            store(classes, (first + index, 0), least(score, load(classes, (first + index, 0))))
            low = min(low, score)
        store(groups, (group, 0), low)


@piece
def _score_by_products(book: Codebook, scratch: Scratch) -> Any:
    """Score by ``|w|^2 / 2 - x.w``."""
    tile, pairs, groups, classes = scratch.tile, scratch.pairs, scratch.groups, scratch.classes
    features, starts = len(book.shift), book.starts
    even = odd = full(tile, TINY)
    for k in range(0, features, 2):
        even, odd = fold(None, even, load(tile, (k, 0))), fold(None, odd, load(tile, (k + 1, 0)))
    length = sqrt(even + odd)
    reach = length * math.sqrt(book.radius)
    error = (reach * 2 + book.radius) * roundoff(features) + TINY
    if book.precision == COARSE:
        gain, step, rounded = STEPS / length, reach * (-1 / STEPS**2), book.pairs
        for k in range(len(pairs)):
            first, second = load(tile, (2 * k, 0)), load(tile, (2 * k + 1, 0))
            store(pairs, (k, 0), paired(first * gain, second * gain))
        for group in range(len(groups)):
            sums = five_products(pairs, 0, rounded, _group(5 * group))
            _keep(_added(sums, step, starts, 5 * group), group, groups, classes)
        # Each value is off by half a step, in the row and in the unit, for each of two scores.
        return reach * (2.1 * math.sqrt(features) / STEPS) + error
    values, scaled = tile[:features], book.scaled
    if features in (2, 3):
        _score_points(tile, scaled, starts, groups, classes)
        return error
    for group in range(len(groups)):
        products = five_products(values, 0, scaled, _group(5 * group))
        _keep(_added(products, -1, starts, 5 * group), group, groups, classes)
    return error


@piece
def roundoff(terms: int) -> float:
    """One float32 rounding for each term of a sum, and a few for the copies and for the bound."""
    return (terms + 8) * 2.0**-24


@piece
def _score_by_differences(p: float, book: Codebook, scratch: Scratch) -> Any:
    tile, groups, scaled, features = scratch.tile, scratch.groups, book.scaled, len(book.shift)
    for group in range(len(groups)):
        norms = five_norms(p, tile, scaled, _group(5 * group), True)
        _keep(_added(norms, 1, book.starts, 5 * group), group, groups, scratch.classes)
    size = poison = full(tile, 0)
    for k in range(features):
        values = load(tile, (k, 0))
        size = fold_present(p, size, values, values)
        poison = values * 0 + poison
    error = (size + book.radius) * (4 * roundoff(1 if p == np.inf else features)) + TINY
    # An empty row scores 0 everywhere; the second look must see it even with a single unit.
    return where(size == 0, np.inf, error if book.masked else error + poison)


@piece
def _score(p: Norm, book: Codebook, scratch: Scratch) -> Any:
    """Fill in `groups` and `classes`. Returns the highest score that a winner can have."""
    classes, lowest = scratch.classes, scratch.lowest
    for index in range(len(classes)):
        store(classes, (index, 0), full(classes, np.inf))
    if p is None:
        error = _score_by_products(book, scratch)
    else:
        error = _score_by_differences(p, book, scratch)
    last = full(lowest, np.inf)
    for rank in range(len(lowest) - 1):
        store(lowest, (rank, 0), last)
    for index in range(len(classes)):
        score = load(classes, (index, 0))
        for rank in range(len(lowest) - 1):
            held = load(lowest, (rank, 0))
            store(lowest, (rank, 0), min(score, held))
            score = max(score, held)
        last = min(score, last)
    return last + error


@piece
def _only(lows: Array, limit: Any, period: int) -> Any:
    """Which lanes have exactly one of `lows` within the limit, and its index modulo `period`."""
    # Each one adds more than any index, so the sum also tells how many there were.
    summed = full(lows, -len(lows))
    for index in range(len(lows)):
        summed = where(
            limit < load(lows, (index, 0)), summed, summed + (len(lows) + index % period)
        )
    return bits(summed < len(lows)), summed


@piece
def has_winner(row: Array, masked: bool) -> bool:
    """Whether it has a value, and no inf and no unmasked NaN."""
    finite = missing = 0
    for k in range(len(row)):
        finite += abs(row[k]) < np.inf
        missing += row[k] != row[k]
    return finite > 0 and finite + (missing if masked else 0) == len(row)


@piece
def insert(size: float, unit: int, sizes: Array, winners: Array) -> None:
    """Put a unit in its place among a row's nearest, where -1 is an empty place."""
    place = len(sizes)
    while place and (winners[place - 1] < 0 or size < sizes[place - 1]):
        if place < len(sizes):
            sizes[place], winners[place] = sizes[place - 1], winners[place - 1]
        place -= 1
    if place < len(sizes):
        sizes[place], winners[place] = size, unit


@piece
def _second_look(rows: Array, doubts: int, limit: Any, book: Codebook, scratch: Scratch) -> int:
    """Measure the close units of the rows whose bits are set. Returns how many there were."""
    groups, classes, copies, winners = (
        scratch.groups,
        scratch.classes,
        scratch.rows,
        scratch.winners,
    )
    usable = looks = 0
    for lane in range(len(rows)):
        if doubts >> lane & 1:
            for k in range(rows.shape[1]):
                copies[lane, k] = rows[lane, k]
            winners[:, lane] = -1
            usable |= has_winner(copies[lane], book.masked) << lane
    for group in range(len(groups) if usable else 0):
        near = usable & ~bits(limit < load(groups, (group, 0)))
        for unit in range(5 * group, min(5 * group + 5, len(book.weight)) if near else 0):
            index = _first_class(group, classes) + unit - 5 * group
            lanes = near & ~bits(limit < load(classes, (index, 0)))
            while lanes:
                lane, lanes, looks = trailing_zeros(lanes), lanes & (lanes - 1), looks + 1
                size = measure(copies, lane, book.weight, unit, book.scale, book.p)
                insert(size, unit, scratch.sizes[:, lane], winners[:, lane])
    return looks


@piece
def search_tile(rows: Array, book: Codebook, scratch: Scratch) -> int:
    """Fill in the winners of up to `LANES` `rows`. Returns the work that int16 scores saved."""
    (units, features), ranks = book.weight.shape, len(scratch.winners)
    limit, doubts = _score(book.p, book, scratch), ALL_LANES
    if ranks == 1:
        one_group, group = _only(scratch.groups, limit, MAX_UNITS)
        one_class, offset = _only(scratch.classes, limit, 5)
        store(scratch.winners, (0, 0), group * 5 + offset)
        doubts &= ~(one_group & one_class)
    looks = _second_look(rows, doubts, limit, book, scratch) if doubts else 0
    return LANES * units * features // 2 - (looks - len(rows) * (ranks - 1)) * 6 * (features + 30)


@piece
def gives_up(book: Codebook, saved: int, failed: Array) -> bool:
    """Whether, on any thread, second looks have cost so much that float32 should start over."""
    if book.precision == COARSE and saved < -2 * LANES * book.weight.size:
        failed[0] = True
    return failed[0]
