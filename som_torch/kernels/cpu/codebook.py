"""A map's weights, prepared for the search at one of two precisions."""

import math
from typing import Any, NamedTuple

import numpy as np

from som_torch.kernels.cpu.access import load_doubles
from som_torch.kernels.cpu.launch import Array, allocating_piece, piece
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.simd import FEATURES, SHORT, full, lowest, total, where
from som_torch.kernels.cpu.threads import Team, divide, run_parts

COARSE, FINE = range(2)
"""Scores from int16 products, or in float32."""

STEPS = 32_000
"""The length of a vector in int16, at which no value and no product of two overflows."""

TINY = 1e-30
"""Added to squares, it covers whatever underflows in float32."""

# x86 multiplies int16 pairs at up to twice its float32 rate. Other processors gain nothing.
_HAS_PAIRS = "+avx2" in FEATURES


Norm = float | None
"""The p of a p-norm. None is a plain 2, and gets kernels that hold no code for the others."""


def as_norm(p: float, masked: bool) -> Norm:
    return None if p == 2 and not masked else float(p)


class Codebook(NamedTuple):
    weight: Array
    p: Norm
    masked: bool
    precision: int
    scale: Any
    shift: Array
    """``row * scale - shift`` is centered on the map, and of a size near 1."""
    scaled: Array
    """The units in that form and in float32, if `precision` is `FINE`."""
    pairs: Array
    """If it is `COARSE`, the same in int16, with the longest unit at `STEPS`."""
    starts: Array
    """Half of each unit's square if `p` is None, or 0. Padded with inf to a multiple of five."""
    radius: float
    """The largest `fold` of a scaled unit."""


@piece
def fold(p: Norm, so_far: Any, gap: Any) -> Any:
    """Add one coordinate to a p-norm (squared for p = 2), for scalars and vectors alike."""
    if p is None or p == 2:
        return gap * gap + so_far
    if p == 1:
        return abs(gap) + so_far
    return max(so_far, abs(gap))


# For scalar loops, which run on vectors only if their sums may be reordered.
fold_in_any_order = piece(fold.py_func, fastmath={"reassoc", "contract"})


@piece
def unfolded(p: Norm, size: float) -> float:
    """The p-norm itself, from its `fold`."""
    return math.sqrt(size) if p is None or p == 2 else size


@piece
def first_precision(weight: Array, p: Norm) -> int:
    """The precision that is fastest on ordinary data."""
    units, features = weight.shape
    pays = units >= 32 and 6 <= features <= 1 << 16
    return COARSE if _HAS_PAIRS and pays and p is None else FINE


@piece
def measure(rows: Array, row: int, weight: Array, unit: int, scale: float, p: Norm) -> float:
    """The float64 `fold` of a row's scaled differences from a unit, less any missing ones."""
    features = weight.shape[1]
    whole = (features - 1) // SHORT * SHORT
    gap = load_doubles(rows, (row, whole), features - whole)
    gap = gap - load_doubles(weight, (unit, whole), features - whole)
    size = fold_present(p, full(gap, 0), gap * scale, gap)
    for k in range(0, whole, SHORT):
        gap = load_doubles(rows, (row, k), SHORT) - load_doubles(weight, (unit, k), SHORT)
        size = fold_present(p, size, gap * scale, gap)
    return total(size) if p is None or p <= 2 else -lowest(0 - size)


@piece
def fold_present(p: Norm, so_far: Any, gap: Any, value: Any) -> Any:
    """`fold`, less the lanes in which `value` is missing."""
    return fold(p, so_far, gap if p is None else where(value == value, gap, 0))


@piece
def power_of_two(peak: float, like: Array) -> float:
    """The one that brings `peak` near 1, within the range of the type of `like`."""
    most = 120 if like.itemsize == 4 else 1000
    return math.ldexp(1.0, max(-most, min(most, -math.frexp(peak)[1])))


@allocating_piece
def _frame(weight: Array) -> tuple[Any, Array]:
    """The scale and the shift. Any would be right, so a few scattered units decide them."""
    units, features = weight.shape
    picks = min(units, 16)
    shift = zeros(features, weight.dtype)
    for pick in range(picks):
        unit = int(pick * 0.618 % 1 * units)
        for k in range(features):
            shift[k] += weight[unit, k] * weight.dtype.type(1 / picks)
    peak = 0.0
    for unit in (0, units // 2, units - 1):
        peak = max(peak, measure(weight, unit, shift.reshape(1, features), 0, 1.0, np.inf))
    scale = weight.dtype.type(power_of_two(peak, weight))
    for k in range(features):
        shift[k] *= scale
    return scale, shift


@piece
def _scale_units(start: int, stop: int, weight: Array, frame: Any, p: Norm, out: Any) -> None:
    (scale, shift), (scaled, sizes) = frame, out
    for unit in range(start, stop):
        size = np.float32(0)
        for k in range(len(shift)):
            value = np.float32(weight[unit, k] * scale - shift[k])
            # Without room for all units, only the sizes are wanted.
            if len(scaled):
                scaled[unit, k] = value
            size = fold_in_any_order(p, size, value)
        sizes[unit] = size


@piece
def _round_units(start: int, stop: int, weight: Array, frame: Any, gain: Any, out: Array) -> None:
    scale, shift = frame
    for unit in range(start, stop):
        out[unit, -1] = 0
        for k in range(len(shift)):
            out[unit, k] = np.int32(np.rint(np.float32(weight[unit, k] * scale - shift[k]) * gain))


@allocating_piece
def prepare(team: Team, weight: Array, p: Norm, masked: bool, precision: int) -> Codebook:
    units, features = weight.shape
    frame = scale, shift = _frame(weight)
    parts = divide(team, units, 8.0 * features, 1)
    padded = units + -units % 5
    scaled = empty((padded if precision == FINE else 0, features), np.float32)
    sizes = zeros(padded, np.float32)
    run_parts(_scale_units, parts, (weight, frame, p, (scaled, sizes)))
    for unit in range(units, len(scaled)):
        for k in range(features):
            scaled[unit, k] = scaled[units - 1, k]
    radius = TINY
    for unit in range(len(sizes)):
        radius = max(radius, sizes[unit] + TINY if sizes[unit] < np.inf else np.inf)
        sizes[unit] = np.inf if unit >= units else sizes[unit] / 2 if p is None else 0

    # Any int16 is a number, so the padding may stay unwritten.
    rounded = empty((padded if precision == COARSE else 0, features + features % 2), np.int16)
    if precision == COARSE:
        gain = np.float32(STEPS / math.sqrt(radius))
        run_parts(_round_units, parts, (weight, frame, gain, rounded))
    pairs = rounded.view(np.int32)
    return Codebook(weight, p, masked, precision, scale, shift, scaled, pairs, sizes, radius)
