"""The sequential rule, with a map's units across the lanes of a vector."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.launch import Array, as_array, kernel, piece, run_parts
from som_torch.kernels.cpu.neighborhood import influence
from som_torch.kernels.cpu.search import fold
from som_torch.kernels.cpu.simd import BYTES, aligned, full, load, lowest, sqrt, store, where

# What a block of units holds after its weights. A lane without a unit has a penalty of inf.
ROW, COL, INDEX, PENALTY = range(4)


@piece
def _block_distances(blocks: Array, block: int, sample: Array, p: float, angular: bool) -> Any:
    size = full(blocks, 0)
    if not angular:
        for k in range(len(sample)):
            if sample[k] == sample[k]:
                size = fold(p, size, load(blocks, (block, k, 0)) - sample[k])
        return size
    length = 0.0
    for k in range(len(sample)):
        size = fold(2, size, load(blocks, (block, k, 0)))
        length += np.float64(sample[k]) * sample[k]
    shrink_units = where(size == 0, 0, 1 / sqrt(size))
    shrink_sample = 1 / math.sqrt(length) if length else 0.0
    # The added axis of `reference.directions`.
    size = abs(where(size == 0, 1, full(size, 0)) - (length == 0))
    for k in range(len(sample)):
        size = fold(2, size, load(blocks, (block, k, 0)) * shrink_units - sample[k] * shrink_sample)
    return size


@piece
def _winner(blocks: Array, sample: Array, p: float, angular: bool) -> tuple[int, float]:
    extras = len(sample)
    best, winner = full(blocks, np.inf), full(blocks, 0)
    for block in range(len(blocks)):
        size = _block_distances(blocks, block, sample, p, angular)
        size = size + load(blocks, (block, extras + PENALTY, 0))
        winner = where(size < best, load(blocks, (block, extras + INDEX, 0)), winner)
        best = min(size, best)
    least = lowest(best)
    return int(lowest(where(best == least, winner, np.inf))), least


@piece
def _move(
    blocks: Array, sample: Array, at: Array, lr: float, sigma: float, period: Any, profile: Any
) -> None:
    extras = len(sample)
    for block in range(len(blocks)):
        down = load(blocks, (block, extras + ROW, 0)) - at[0]
        across = load(blocks, (block, extras + COL, 0)) - at[1]
        reached, height = influence(down, across, sigma, period, profile)
        if not reached:
            continue
        gain = min(height * lr, 1)
        for k in range(len(sample)):
            if sample[k] == sample[k]:
                values = load(blocks, (block, k, 0))
                store(blocks, (block, k, 0), (sample[k] - values) * gain + values)


@kernel
def _scan(start: int, stop: int, inputs: Any, rule: Any, out: Any) -> None:
    weight, samples, lr, sigma, positions = inputs
    period, profile, p, angular = rule
    moved, winners, distances = out
    _, units, features = weight.shape
    lanes = BYTES // weight.itemsize
    count = -(-units // lanes)
    blocks = aligned(count * (features + 4), lanes, weight.dtype).reshape(count, -1, lanes)
    for unit in range(count * lanes):
        block, lane = divmod(unit, lanes)
        for k in range(features):
            blocks[block, k, lane] = 0
        blocks[block, features + ROW, lane] = positions[min(unit, units - 1), 0]
        blocks[block, features + COL, lane] = positions[min(unit, units - 1), 1]
        blocks[block, features + INDEX, lane] = unit
        blocks[block, features + PENALTY, lane] = 0 if unit < units else np.inf

    for index in range(start, stop):
        for unit in range(units):
            block, lane = divmod(unit, lanes)
            for k in range(features):
                blocks[block, k, lane] = weight[index, unit, k]
        for step in range(samples.shape[1]):
            sample = samples[index, step]
            winner, size = _winner(blocks, sample, p, angular)
            winners[index, step] = winner
            distances[index, step] = math.sqrt(size) if p == 2 else size
            if lr[step]:
                _move(blocks, sample, positions[winner], lr[step], sigma[step], period, profile)
        for unit in range(units):
            block, lane = divmod(unit, lanes)
            for k in range(features):
                moved[index, unit, k] = blocks[block, k, lane]


def scan(
    weight: Tensor,
    samples: Tensor,
    lr: Tensor,
    sigma: Tensor,
    positions: Tensor,
    period: Sequence[float],
    profile: Sequence[float],
    p: float,
    angular: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    steps = samples.shape[:2]
    moved, distances = weight.new_empty(weight.shape), samples.new_empty(steps)
    winners = samples.new_empty(steps, dtype=torch.int64)
    inputs = tuple(map(as_array, (weight, samples, lr, sigma, positions)))
    rule = tuple(map(float, period)), tuple(map(float, profile)), float(p), angular
    out = tuple(map(as_array, (moved, winners, distances)))
    work = steps[1] * (4000 + 4 * weight.shape[1] * weight.shape[2])
    run_parts(_scan, len(weight), work, inputs, rule, out)
    return moved, winners, distances
