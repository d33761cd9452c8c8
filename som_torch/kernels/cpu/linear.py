"""Passes over many rows that BLAS serves badly: sums by unit, and products with a few vectors."""

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.launch import Array, as_array, kernel, run_parts
from som_torch.kernels.cpu.simd import LANES, five_from, five_products, full, load, store, total

# Five vectors of this many columns stay in the first-level cache while rows stream past.
COLUMNS = 1024
# Rows that are read side by side: few enough for the prefetcher to follow them all.
ROWS = 16


@kernel
def _add_rows(start: int, stop: int, x: Array, winners: Array, weights: Array, out: Array) -> None:
    """Each thread owns a range of units, so the order of every sum is that of the rows."""
    features = x.shape[1]
    for row in range(len(x)):
        unit = winners[row]
        if start <= unit < stop:
            weight = weights[row] if len(weights) else 1.0
            for k in range(features):
                out[unit, k] += weight * x[row, k]
            out[unit, features] += weight


def unit_totals(x: Tensor, winners: Tensor, sample_weight: Tensor | None, units: int) -> Tensor:
    totals = np.zeros((units, x.shape[1] + 1))
    weights = np.empty(0) if sample_weight is None else as_array(sample_weight.double())
    arrays = as_array(x), as_array(winners), weights, totals
    # Every part reads all the winners, which pays only for long rows.
    work = x.numel() / units if x.shape[1] >= 128 else 0
    run_parts(_add_rows, units, work, *arrays, multiple=max(1, units // torch.get_num_threads()))
    return torch.from_numpy(totals)


@kernel
def _project(start: int, stop: int, x: Array, vectors: Array, out: Array) -> None:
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
def _combine(start: int, stop: int, x: Array, coefficients: Array, out: Array) -> None:
    for first in range(0, len(x), ROWS):
        rows, factors = x[first : first + ROWS], coefficients[:, first : first + ROWS]
        for k in range(start, stop, LANES):
            for vector in range(0, len(out), 5):
                sums = five_products(rows, k, factors, five_from(vector, len(out)))
                for index in range(5):
                    if vector + index < len(out):
                        at = vector + index, k
                        store(out, at, load(out, at) + sums[index])


def _stored(x: Tensor) -> Array:
    """numba has no float16, so it travels as its bits."""
    return as_array(x).view(np.uint16) if x.dtype == torch.float16 else as_array(x)


def project(x: Tensor, vectors: Tensor) -> Tensor:
    whole = x.shape[1] // LANES * LANES
    out = vectors[:, whole:] @ x[:, whole:].float().T
    arrays = _stored(x), as_array(vectors), as_array(out)
    run_parts(_project, len(x), 2 * vectors.numel(), *arrays, multiple=ROWS)
    return out


def combine(x: Tensor, coefficients: Tensor) -> Tensor:
    whole = x.shape[1] // LANES * LANES
    out = coefficients.new_zeros((len(coefficients), x.shape[1]))
    out[:, whole:] = coefficients @ x[:, whole:].float()
    arrays = _stored(x), as_array(coefficients), as_array(out)
    # Long runs of each row keep the reads sequential.
    share = max(LANES, min(COLUMNS * 4, whole // torch.get_num_threads()) // LANES * LANES)
    run_parts(_combine, whole, 2 * coefficients.numel(), *arrays, multiple=share)
    return out
