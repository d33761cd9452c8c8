"""Neighborhood weights, and the batch rule's step, which visits only the units that won rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.access import load, store
from som_torch.kernels.cpu.fives import five_from, five_products
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.simd import DOUBLES, bits, exp, full, sqrt, where
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.reference import EDGE, MIN_MASS, MIN_SIGMA, separable

# Targets whose neighborhood weights are held at once.
TARGETS = 25


class Hits(NamedTuple):
    """The units that won rows. A vector may be read past the end of any coordinates."""

    downs: Array
    acrosses: Array
    values: Array
    """Their totals as ``(vectors, hits, DOUBLES)``, which products read in order."""
    rows: Array
    """The distinct `downs`."""
    bounds: Array
    """The first hit in each of those rows, and then the number of hits."""


@piece
def _wrapped(gap: Any, period: float) -> Any:
    return min(abs(gap), period - abs(gap)) if period else gap


@piece
def influence(down: Any, across: Any, sigma: float, period: Any, profile: Any) -> Any:
    """The lanes within reach as bits, and the neighborhood weights at these grid offsets."""
    linear, quadratic, falloff, reach = profile
    down, across = _wrapped(down, period[0]), _wrapped(across, period[1])
    r2 = (down * down + across * across) * (1 / max(sigma, MIN_SIGMA) ** 2)
    inside = r2 < (reach + EDGE) ** 2
    if not bits(inside):
        return 0, full(r2, 0)
    r2 = min(r2, reach * reach)
    height = exp(r2 * -falloff)
    if linear or quadratic:
        height = height * (sqrt(r2) * linear + r2 * quadratic + 1)
    return bits(inside), where(inside, height, 0)


@piece
def _spread(targets: Any, sources: Any, values: Array, rule: Any, heights: Array, out: Any) -> bool:
    """The neighborhood-weighted sums of `values` at each target, if any source reaches any.

    `targets` and `sources` hold two coordinate arrays, and `sources` also the place of its first
    one in `values`. Sums go to the flat array in `out`, by its strides for a target and a vector.
    """
    (downs, acrosses, first), (sums, per_target, per_vector) = sources, out
    (sigma, period, profile), count, size = rule, len(targets[0]), len(downs)
    low, high = size, 0
    for target in range(count):
        for k in range(0, size, DOUBLES):
            down = load(downs, (k,)) - targets[0][target]
            across = load(acrosses, (k,)) - targets[1][target]
            reached, height = influence(down, across, sigma, period, profile)
            store(heights, (target, k), height)
            if reached:
                low, high = min(low, k), max(high, min(k + DOUBLES, size))
    if not high:
        return False
    factors = heights[:, low:]
    for vector in range(len(values)):
        near = values[vector][first + low : first + high]
        for target in range(0, count, 5):
            five = five_from(target, count)
            products = five_products(near, 0, factors, five)
            for index in range(5):
                store(sums, (five[index] * per_target + vector * per_vector,), products[index])
    return True


@piece
def _step(unit: int, totals: Array, change: Any) -> None:
    """Move a unit by its neighborhood's `totals`."""
    weight, floor, masked = change
    features = weight.shape[1]
    mass = totals[features]
    gain = 1 / max(mass, floor) if mass > MIN_MASS else 0.0
    for k in range(features if gain or masked else 0):
        if masked:
            mass = totals[features + k]
            gain = 1 / max(mass, floor) if mass > MIN_MASS else 0.0
        before = weight[unit, k]
        after = weight.dtype.type(before + (totals[k] - mass * before) * gain)
        weight[unit, k] = after if abs(after) < np.inf else before


@allocating_piece
def _pull_units(start: int, stop: int, units: Any, hits: Hits, rule: Any, change: Any) -> None:
    """Straight from the hits to the units at these coordinates."""
    width = len(hits.values) * DOUBLES
    heights = empty((TARGETS, len(hits.downs) + DOUBLES), np.float64)
    sums = empty(TARGETS * width, np.float64)
    for first in range(start, stop, TARGETS):
        last = min(first + TARGETS, stop)
        targets, sources = (
            (units[0][first:last], units[1][first:last]),
            (hits.downs, hits.acrosses, 0),
        )
        if _spread(targets, sources, hits.values, rule, heights, (sums, width, DOUBLES)):
            for unit in range(first, last):
                _step(unit, sums[(unit - first) * width :], change)


@allocating_piece
def _pull_columns(start: int, stop: int, lattice: Any, hits: Hits, rule: Any, change: Any) -> None:
    """Five columns at a time: along each row that has hits, and then between those rows."""
    rows, cols, site_units = lattice
    vectors, width, filled = len(hits.values), len(hits.values) * DOUBLES, len(hits.rows)
    origin = zeros(max(len(rows), len(cols), 5) + DOUBLES, np.float64)
    heights = empty((TARGETS, len(origin)), np.float64)
    along = empty(5 * width * filled, np.float64)
    sums = empty(TARGETS * 5 * width, np.float64)
    reaching = zeros(filled + DOUBLES, np.float64)
    for col in range(start, stop, 5):
        count, kept = min(5, stop - col), 0
        for row in range(filled):
            first, last = hits.bounds[row], hits.bounds[row + 1]
            sources = origin[: last - first], hits.acrosses[first:last], first
            out = along[kept * DOUBLES :], width * filled, DOUBLES * filled
            reaching[kept] = hits.rows[row]
            kept += _spread((origin[:count], cols[col:]), sources, hits.values, rule, heights, out)
        values = along[: count * width * filled].reshape(count * vectors, filled, DOUBLES)
        for first in range(0, len(rows), TARGETS):
            targets, out = (rows[first : first + TARGETS], origin), (sums, count * width, DOUBLES)
            if not _spread(targets, (reaching[:kept], origin, 0), values, rule, heights, out):
                continue
            for row in range(len(targets[0])):
                for index in range(count):
                    unit = site_units[first + row, col + index]
                    if unit >= 0:
                        _step(unit, sums[(row * count + index) * width :], change)


@allocating_piece
def _gather_hits(totals: Array, features: int, downs: Array, acrosses: Array) -> Hits:
    places = zeros((3, len(totals) + DOUBLES), np.float64)
    units, bounds = empty(len(totals), np.int64), empty(len(totals) + 1, np.int64)
    count = filled = 0
    for unit in range(len(totals)):
        for k in range(features, totals.shape[1]):
            if totals[unit, k]:
                if not filled or places[2, filled - 1] != downs[unit]:
                    places[2, filled], bounds[filled] = downs[unit], count
                    filled += 1
                places[0, count], places[1, count], units[count] = downs[unit], acrosses[unit], unit
                count += 1
                break
    bounds[filled] = count
    whole, rest = divmod(totals.shape[1], DOUBLES)
    values = empty((whole + 1, count, DOUBLES), np.float64)
    for hit in range(count):
        for vector in range(whole):
            store(values, (vector, hit, 0), load(totals, (units[hit], vector * DOUBLES)))
        for k in range(DOUBLES):
            values[whole, hit, k] = totals[units[hit], whole * DOUBLES + k] if k < rest else 0
    return Hits(places[0][:count], places[1][:count], values, places[2][:filled], bounds)


@kernel
def _pull(team: Team, totals: Array, lattice: Any, by_axes: bool, rule: Any, change: Any) -> bool:
    rows, cols, sites = lattice
    downs, acrosses = empty(len(sites), np.float64), empty(len(sites), np.float64)
    site_units, unit = empty((len(rows), len(cols)), np.int64), 0
    for row in range(len(rows)):
        for col in range(len(cols)):
            site_units[row, col] = -1
            if unit < len(sites) and sites[unit] == row * len(cols) + col:
                downs[unit], acrosses[unit], site_units[row, col] = rows[row], cols[col], unit
                unit += 1
    hits = _gather_hits(totals, change[0].shape[1], downs, acrosses)
    per_sum = 2.0 * totals.shape[1] + 50
    if by_axes:
        parts = divide(team, len(cols), per_sum * (len(hits.rows) + 8) * len(rows), 5)
        run_parts(_pull_columns, parts, ((rows, cols, site_units), hits, rule, change))
    else:
        parts = divide(team, len(sites), per_sum * (len(hits.downs) + 8), 5)
        run_parts(_pull_units, parts, ((downs, acrosses), hits, rule, change))
    return len(hits.downs) > 0


def pull(
    weight: Tensor,
    totals: Tensor,
    rates: Tensor,
    rows: Tensor,
    cols: Tensor,
    sites: Tensor,
    period: Sequence[float],
    profile: Sequence[float],
) -> Tensor:
    dense, (lr, sigma) = weight.contiguous(), rates.tolist()
    values, sums, *lattice = map(as_array, (dense, totals, rows, cols, sites))
    change = values, 1 / lr if lr else np.inf, sums.shape[1] > values.shape[1] + 1
    rule = sigma, tuple(period), tuple(profile)
    by_axes = separable(profile) and len(lattice[0]) > 1
    learned = _pull(current_team(), sums, tuple(lattice), by_axes, rule, change)
    if dense is not weight:
        weight.copy_(dense)
    # Autograd must know, in case a user's graph has saved these weights.
    torch.autograd.graph.increment_version(weight)
    return torch.from_numpy(np.array(learned, np.int64))
