"""A float32 copy of a float64 map, which rules out most units for the sequential rule."""

from typing import NamedTuple

import numpy as np

from som_torch.kernels.cpu.access import (
    item,
    load,
    load_wide,
    store,
)
from som_torch.kernels.cpu.codebook import TINY, Norm, fold, fold_present, unfolded
from som_torch.kernels.cpu.launch import Array, allocating_piece, piece
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.simd import (
    LANES,
    WIDE,
    bits,
    count_ones,
    full,
    lowest,
    total,
    trailing_zeros,
)
from som_torch.kernels.cpu.tiles import roundoff


class Screen(NamedTuple):
    copies: Array
    """``(groups, features, WIDE)``, with a zero feature to make them even, and then the penalty."""
    sample: Array
    sizes: Array


@allocating_piece
def new_screen(groups: int, units: int, features: int) -> Screen:
    even = features + features % 2
    copies = zeros((groups, even + 1, WIDE), np.float32)
    for unit in range(units, groups * WIDE):
        copies[unit // WIDE, even, unit % WIDE] = np.inf
    return Screen(copies, zeros(even + LANES, np.float32), empty(groups * WIDE, np.float32))


@piece
def _screen_sizes(screen: Screen, p: Norm) -> None:
    (copies, sample, sizes), features = screen, screen.copies.shape[1] - 1
    for group in range(len(copies)):
        # Two sums, because each must wait for its last addition.
        even = odd = load_wide(copies, (group, features, 0))
        for k in range(0, features, 2):
            first, second = full(even, item(sample, (k,))), full(even, item(sample, (k + 1,)))
            even = fold_present(p, even, first - load_wide(copies, (group, k, 0)), first)
            odd = fold_present(p, odd, second - load_wide(copies, (group, k + 1, 0)), second)
        store(sizes, (group * WIDE,), max(even, odd) if p is not None and p > 2 else even + odd)


@piece
def sift(screen: Screen, sample: Array, p: Norm) -> tuple[bool, int, float, float]:
    """Whether the winner is certain, the winner, its size, and the most that one's size can be."""
    sizes, lengths = screen.sizes, full(screen.sample, TINY)
    for k in range(0, len(sample), LANES):
        values = load(screen.sample, (k,))
        lengths = fold_present(p, lengths, values, values)
    _screen_sizes(screen, p)
    best = full(sizes, np.inf)
    for unit in range(0, len(sizes), LANES):
        best = min(load(sizes, (unit,)), best)
    least = np.float64(lowest(best))
    # Rounding the sample and a unit near it moves their distance by a share of its length.
    reach = unfolded(p, least + TINY) * (1 + 2 * roundoff(len(sample)))
    limit = fold(p, 0.0, reach + unfolded(p, np.float64(total(lengths))) * roundoff(0))
    close = winner = 0
    for first in range(0, len(sizes), WIDE):
        group = load_wide(sizes, (first,))
        equal = bits(group == least)
        winner += (first + trailing_zeros(equal)) * (equal != 0)
        close += count_ones(~bits(limit < group))
    # The size is reported too, so it must be nearly right.
    return close == 1 and limit < least * 1.001, winner, least, limit
