"""Passes over many rows that BLAS serves badly: sums by unit, and products with a few vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.access import load, store
from som_torch.kernels.cpu.fives import five_from, five_products
from som_torch.kernels.cpu.launch import Array, as_array, kernel, piece
from som_torch.kernels.cpu.simd import LANES, full, total
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts

# Five vectors of this many columns stay in the first-level cache while rows stream past.
COLUMNS = 1024
# Rows that are read side by side: few enough for the prefetcher to follow them all.
ROWS = 16


@piece
def _add_rows(start: int, stop: int, x: Array, winners: Array, weights: Array, out: Any) -> None:
    """An item is one slice of the rows, with totals of its own, and one range of the units."""
    totals, ranges, masked = out
    slices, units, features = len(totals), totals.shape[1], x.shape[1]
    for item in range(start, stop):
        part, share = divmod(item, ranges)
        low, high, sums = share * units // ranges, (share + 1) * units // ranges, totals[part]
        for row in range(part * len(x) // slices, (part + 1) * len(x) // slices):
            unit = winners[row]
            if low <= unit < high:
                weight = weights[row] if len(weights) else 1.0
                if masked:
                    counts = sums[unit][features:]
                    for k in range(features):
                        present = x[row, k] == x[row, k]
                        sums[unit, k] += weight * x[row, k] if present else 0.0
                        counts[k] += weight if present else 0.0
                    continue
                for k in range(features):
                    sums[unit, k] += weight * x[row, k]
                sums[unit, features] += weight


@kernel
def _unit_totals(team: Team, x: Array, winners: Array, weights: Array, out: Any) -> None:
    totals, masked = out
    # Each range reads all the winners, which pays only for long rows.
    ranges = -(-team[1] // len(totals)) if x.shape[1] >= 64 else 1
    items = len(totals) * ranges
    parts = divide(team, items, 8.0 * len(x) * (x.shape[1] + 8) / items, 1)
    run_parts(_add_rows, parts, (x, winners, weights, (totals, ranges, masked)))


def unit_totals(
    x: Tensor, winners: Tensor, sample_weight: Tensor | None, units: int, masked: bool = False
) -> Tensor:
    rows = as_array(x)
    # The shape alone sets the slices, so the order of the sums is the same on any team.
    slices = 1 << min(4, (len(rows) // (16 * units + 500)).bit_length())
    totals = np.zeros((slices, units, rows.shape[1] + (rows.shape[1] if masked else 1)))
    weights = np.empty(0) if sample_weight is None else as_array(sample_weight.double())
    _unit_totals(current_team(), rows, as_array(winners), weights, (totals, masked))
    return torch.from_numpy(totals.sum(0) if slices > 1 else totals[0])


@piece
def _project_rows(start: int, stop: int, x: Array, vectors: Array, out: Array) -> None:
    for first_row in range(start, stop, ROWS):
        for first in range(0, x.shape[1] - LANES + 1, COLUMNS):
            for vector in range(0, len(vectors), 5):
                five = five_from(vector, len(vectors))
                for row in range(first_row, min(first_row + ROWS, stop)):
                    s0 = s1 = s2 = s3 = s4 = full(vectors, 0)
                    for k in range(first, min(first + COLUMNS, x.shape[1] - LANES + 1), LANES):
                        values = load(x, (row, k))
                        s0 = values * load(vectors, (five[0], k)) + s0
                        s1 = values * load(vectors, (five[1], k)) + s1
                        s2 = values * load(vectors, (five[2], k)) + s2
                        s3 = values * load(vectors, (five[3], k)) + s3
                        s4 = values * load(vectors, (five[4], k)) + s4
                    sums = total(s0), total(s1), total(s2), total(s3), total(s4)
                    for index in range(min(5, len(vectors) - vector)):
                        out[vector + index, row] += sums[index]


@kernel
def _project(team: Team, x: Array, vectors: Array, out: Array) -> None:
    run_parts(_project_rows, divide(team, len(x), 2.0 * vectors.size, ROWS), (x, vectors, out))


@piece
def _combine_columns(start: int, stop: int, x: Array, coefficients: Array, out: Array) -> None:
    for first in range(0, len(x), ROWS):
        rows, factors = x[first : first + ROWS], coefficients[:, first : first + ROWS]
        for k in range(start, stop, LANES):
            for vector in range(0, len(out), 5):
                sums = five_products(rows, k, factors, five_from(vector, len(out)))
                for index in range(5):
                    if vector + index < len(out):
                        at = vector + index, k
                        store(out, at, load(out, at) + sums[index])


@kernel
def _combine(team: Team, x: Array, coefficients: Array, out: Array) -> None:
    whole = x.shape[1] // LANES * LANES
    # Long runs of each row keep the reads sequential.
    share = max(LANES, min(COLUMNS * 4, -(-whole // team[1] // LANES) * LANES))
    parts = divide(team, whole, 2.0 * coefficients.size, share)
    run_parts(_combine_columns, parts, (x, coefficients, out))


def _stored(x: Tensor) -> Array:
    """numba has no float16, so it travels as its bits."""
    return as_array(x).view(np.uint16) if x.dtype == torch.float16 else as_array(x)


def project(x: Tensor, vectors: Tensor) -> Tensor:
    whole = x.shape[1] // LANES * LANES
    out = vectors[:, whole:] @ x[:, whole:].float().T
    _project(current_team(), _stored(x), as_array(vectors), as_array(out))
    return out


def combine(x: Tensor, coefficients: Tensor) -> Tensor:
    whole = x.shape[1] // LANES * LANES
    out = coefficients.new_zeros((len(coefficients), x.shape[1]))
    out[:, whole:] = coefficients @ x[:, whole:].float()
    _combine(current_team(), _stored(x), as_array(coefficients), as_array(out))
    return out
