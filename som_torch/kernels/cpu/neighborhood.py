"""Neighborhood weights, and the batch rule's step, which visits only the units that won rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.launch import Array, as_array, kernel, piece, run_parts
from som_torch.kernels.cpu.simd import (
    LANES,
    aligned,
    bits,
    exp,
    five_from,
    five_products,
    full,
    load,
    sqrt,
    store,
    where,
)
from som_torch.kernels.reference import EDGE, MIN_MASS, MIN_SIGMA, separable

DOUBLES = LANES // 2
# Targets whose neighborhood weights are held at once.
TARGETS = 50


@piece
def _wrapped(gap: Any, period: float) -> Any:
    return min(abs(gap), period - abs(gap)) if period else gap


@piece
def influence(down: Any, across: Any, sigma: float, period: Any, profile: Any) -> Any:
    """Whether any lane is within reach, and the neighborhood weights at these grid offsets."""
    linear, quadratic, falloff, reach = profile
    down, across = _wrapped(down, period[0]), _wrapped(across, period[1])
    r2 = (down * down + across * across) * (1 / max(sigma, MIN_SIGMA) ** 2)
    inside = r2 < (reach + EDGE) ** 2
    if not bits(inside):
        return False, full(r2, 0)
    r2 = min(r2, reach * reach)
    height = exp(r2 * -falloff)
    if linear or quadratic:
        height = height * (sqrt(r2) * linear + r2 * quadratic + 1)
    return True, where(inside, height, 0)


@kernel
def _spread(start: int, stop: int, places: Any, values: Array, rule: Any, out: Array) -> None:
    """``out[group] = H @ values[bounds[group] : bounds[group + 1]]``, over blocks of targets.

    `targets` and `sources` hold positions as two rows; `sources` has a vector's room to spare.
    """
    targets, sources, bounds = places
    sigma, period, profile = rule
    blocks = -(-targets.shape[1] // TARGETS)
    heights = aligned(TARGETS, sources.shape[1], np.float64)
    for item in range(start, stop):
        group, first = item // blocks, item % blocks * TARGETS
        count = min(TARGETS, targets.shape[1] - first)
        begin, size = bounds[group], bounds[group + 1] - bounds[group]
        low, high = size, 0
        for target in range(count):
            for k in range(0, size, DOUBLES):
                down = load(sources, (0, begin + k)) - targets[0, first + target]
                across = load(sources, (1, begin + k)) - targets[1, first + target]
                reached, height = influence(down, across, sigma, period, profile)
                store(heights, (target, k), height)
                if reached:
                    low, high = min(low, k), max(high, min(k + DOUBLES, size))
        near, factors = values[begin + low : begin + high], heights[:, low:]
        for k in range(0, values.shape[1], DOUBLES):
            for target in range(0, count, 5):
                five = five_from(target, count)
                sums = five_products(near, k, factors, five)
                for index in range(5):
                    store(out, (group, first + five[index], k), sums[index])


@kernel
def _positions(rows: Array, cols: Array, sites: Array, spare: int) -> Array:
    positions = np.zeros((2, len(sites) + spare))
    for index, site in enumerate(sites):
        positions[0, index], positions[1, index] = rows[site // len(cols)], cols[site % len(cols)]
    return positions


@kernel
def _gather_hits(totals: Array, features: int, sites: Array) -> tuple[Array, Array]:
    """The sites of the units that won something, and their totals padded to whole vectors."""
    hits, count = np.empty(len(sites), np.int64), 0
    for unit in range(len(sites)):
        for k in range(features, totals.shape[1]):
            if totals[unit, k]:
                hits[count] = unit
                count += 1
                break
    values = aligned(count, totals.shape[1] + -totals.shape[1] % DOUBLES, np.float64)
    for index in range(count):
        for k in range(totals.shape[1]):
            values[index, k] = totals[hits[index], k]
        values[index, totals.shape[1] :] = 0
        hits[index] = sites[hits[index]]
    return hits[:count], values


@kernel
def _step(start: int, stop: int, weight: Array, spread: Any, floor: float, out: Array) -> None:
    totals, sites, masked = spread
    features = weight.shape[1]
    for unit in range(start, stop):
        row = totals[sites[unit]]
        mass = row[features]
        gain = 1 / max(mass, floor) if mass > MIN_MASS else 0.0
        for k in range(features):
            if masked:
                mass = row[features + k]
                gain = 1 / max(mass, floor) if mass > MIN_MASS else 0.0
            before = weight[unit, k]
            after = out.dtype.type(before + (row[k] - mass * before) * gain)
            out[unit, k] = after if abs(after) < np.inf else before


def pull(
    weight: Tensor,
    totals: Tensor,
    lr: Tensor,
    sigma: Tensor,
    rows: Tensor,
    cols: Tensor,
    sites: Tensor,
    period: Sequence[float],
    profile: Sequence[float],
) -> Tensor:
    rule = float(sigma), tuple(map(float, period)), tuple(map(float, profile))
    before, down, across, at = map(as_array, (weight, rows, cols, sites))
    (units, features), zero = before.shape, np.zeros(1)

    def spread(targets: Array, sources: Array, bounds: Array, values: Array) -> Array:
        out = np.empty((len(bounds) - 1, targets.shape[1], values.shape[1]))
        items = len(out) * -(-targets.shape[1] // TARGETS)
        work = 2 * targets.shape[1] * (values.size + 50 * len(values)) / items
        run_parts(_spread, items, work, (targets, sources, bounds), values, rule, out)
        return out

    hits, values = _gather_hits(as_array(totals), features, at)
    width = values.shape[1]
    if separable(profile) and len(down) > 1:
        # Along each row of the lattice, then between the rows that hold anything.
        bounds = np.searchsorted(hits, np.arange(len(down) + 1) * len(across))
        filled = np.flatnonzero(bounds[1:] > bounds[:-1])
        targets = _positions(zero, across, np.arange(len(across)), 0)
        sources = _positions(zero, across, hits % len(across), DOUBLES)
        values = spread(targets, sources, np.append(bounds[filled], len(hits)), values)
        targets = _positions(down, zero, np.arange(len(down)), 0)
        sources = _positions(down, zero, filled, DOUBLES)
        values = values.reshape(len(filled), len(across) * width)
    else:
        targets, sources = _positions(down, across, at, 0), _positions(down, across, hits, DOUBLES)
        at = np.arange(units)
    values = spread(targets, sources, np.array([0, len(values)]), values).reshape(-1, width)

    after = np.empty_like(before)
    floor = 1 / float(lr) if float(lr) else np.inf
    masked = totals.shape[1] > features + 1
    run_parts(_step, units, 30 * features, before, (values, at, masked), floor, after)
    return torch.from_numpy(after)
