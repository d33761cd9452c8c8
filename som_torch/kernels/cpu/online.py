"""The sequential rule, with a map's units across the lanes of a vector."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.codebook import TINY, Norm, as_norm, fold, fold_in_any_order, unfolded
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import empty
from som_torch.kernels.cpu.neighborhood import influence
from som_torch.kernels.cpu.simd import (
    BYTES,
    LANES,
    WIDE,
    bits,
    full,
    load,
    load_wide,
    lowest,
    single,
    sqrt,
    store,
    where,
)
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import roundoff

# What a block of units holds after its weights. A lane without a unit has a penalty of inf.
ROW, COL, INDEX, PENALTY = range(4)


@piece
def _block_distances(blocks: Array, block: int, sample: Array, p: Norm, angular: bool) -> Any:
    size = full(blocks, 0)
    if not angular:
        for k in range(len(sample)):
            if sample[k] == sample[k]:
                size = fold(p, size, load(blocks, (block, k, 0)) - sample[k])
        return size
    length = 0.0
    for k in range(len(sample)):
        size = fold(None, size, load(blocks, (block, k, 0)))
        length += np.float64(sample[k]) * sample[k]
    shrink_units = where(size == 0, 0, 1 / sqrt(size))
    shrink_sample = 1 / math.sqrt(length) if length else 0.0
    # The added axis of `reference.directions`.
    size = abs(where(size == 0, 1, full(size, 0)) - (length == 0))
    for k in range(len(sample)):
        size = fold(
            None, size, load(blocks, (block, k, 0)) * shrink_units - sample[k] * shrink_sample
        )
    return size


@piece
def _screen(copies: Array, sample: Array, p: Norm, sizes: Array) -> float:
    """Fill `sizes` from the float32 `copies`. Returns the largest one that a winner can have."""
    for group in range(len(copies)):
        size = load_wide(copies, (group, len(sample), 0))
        for k in range(len(sample)):
            if sample[k] == sample[k]:
                size = fold(p, size, sample[k] - load_wide(copies, (group, k, 0)))
        store(sizes, (group * WIDE,), size)
    best, length = full(sizes, np.inf), 0.0
    for unit in range(0, len(sizes), LANES):
        best = min(load(sizes, (unit,)), best)
    for k in range(len(sample)):
        length = fold_in_any_order(p, length, sample[k] if sample[k] == sample[k] else 0.0)
    least, length = unfolded(p, np.float64(lowest(best)) + TINY), unfolded(p, length)
    # Rounding the sample and a unit near it moves their distance by a share of its length.
    limit = least * (1 + 2 * roundoff(len(sample))) + length * roundoff(0)
    return fold(p, 0.0, limit)


@piece
def _winner(blocks: Array, screen: Any, sample: Array, p: Norm, angular: bool) -> Any:
    (copies, sizes), extras, lanes = screen, len(sample), blocks.shape[2]
    limit = _screen(copies, sample, p, sizes) if len(copies) else np.inf
    best, winner = full(blocks, np.inf), full(blocks, 0)
    for first in range(0, len(blocks), WIDE // lanes):
        near = ~bits(limit < load_wide(sizes, (first * lanes,))) if limit < np.inf else -1
        for block in range(first, min(first + WIDE // lanes, len(blocks)) if near else 0):
            if np.uint64(near >> (block - first) * lanes) << np.uint64(WIDE - lanes):
                size = _block_distances(blocks, block, sample, p, angular)
                size = size + load(blocks, (block, extras + PENALTY, 0))
                winner = where(size < best, load(blocks, (block, extras + INDEX, 0)), winner)
                best = min(size, best)
    least = lowest(best)
    return int(lowest(where(best == least, winner, np.inf))), least


@piece
def _move(blocks: Array, copies: Array, sample: Array, at: Array, lr: float, reach: Any) -> None:
    extras, (sigma, period, profile) = len(sample), reach
    for block in range(len(blocks)):
        down = load(blocks, (block, extras + ROW, 0)) - at[0]
        across = load(blocks, (block, extras + COL, 0)) - at[1]
        reached, height = influence(down, across, sigma, period, profile)
        if not reached:
            continue
        gain = min(height * lr, 1)
        group, lane = divmod(block * blocks.shape[2], WIDE)
        for k in range(len(sample)):
            if sample[k] == sample[k]:
                values = load(blocks, (block, k, 0))
                values = (sample[k] - values) * gain + values
                store(blocks, (block, k, 0), values)
                if len(copies):
                    store(copies, (group, k, lane), single(values))


@piece
def _steps(blocks: Array, screen: Any, inputs: Any, rule: Any, out: tuple[Array, Array]) -> None:
    (samples, lr, sigma, positions), (period, profile, p, angular) = inputs, rule
    for step in range(len(samples)):
        winner, size = _winner(blocks, screen, samples[step], p, angular)
        out[0][step], out[1][step] = winner, unfolded(p, size)
        if lr[step]:
            reach = sigma[step], period, profile
            _move(blocks, screen[0], samples[step], positions[winner], lr[step], reach)


@allocating_piece
def _scan_maps(start: int, stop: int, inputs: Any, rule: Any, out: Any) -> None:
    weight, samples, lr, sigma, positions = inputs
    moved, winners, distances = out
    _, units, features = weight.shape
    lanes = BYTES // weight.itemsize
    count = -(-units // lanes)
    blocks = empty((count, features + 4, lanes), weight.dtype)
    for unit in range(count * lanes):
        block, lane = divmod(unit, lanes)
        for k in range(features):
            blocks[block, k, lane] = 0
        blocks[block, features + ROW, lane] = positions[min(unit, units - 1), 0]
        blocks[block, features + COL, lane] = positions[min(unit, units - 1), 1]
        blocks[block, features + INDEX, lane] = unit
        blocks[block, features + PENALTY, lane] = 0 if unit < units else np.inf
    # Float32 copies of a float64 map rule out most blocks. Their last line is the penalty.
    groups = -(-units // WIDE) if weight.itemsize == 8 and count > 2 and not rule[3] else 0
    copies = empty((groups, features + 1, WIDE), np.float32)
    for unit in range(groups * WIDE):
        for k in range(features + 1):
            copies[unit // WIDE, k, unit % WIDE] = 0 if unit < units or k < features else np.inf
    screen = copies, empty(groups * WIDE, np.float32)

    for index in range(start, stop):
        for unit in range(units):
            block, lane = divmod(unit, lanes)
            for k in range(features):
                blocks[block, k, lane] = weight[index, unit, k]
                if groups:
                    copies[unit // WIDE, k, unit % WIDE] = weight[index, unit, k]
        _steps(
            blocks,
            screen,
            (samples[index], lr, sigma, positions),
            rule,
            (winners[index], distances[index]),
        )
        for unit in range(units):
            block, lane = divmod(unit, lanes)
            for k in range(features):
                moved[index, unit, k] = blocks[block, k, lane]


@kernel
def _scan(team: Team, inputs: Any, rule: Any, out: Any) -> None:
    (maps, units, features), steps = inputs[0].shape, inputs[1].shape[1]
    parts = divide(team, maps, steps * (4000 + 4.0 * units * features), 1)
    run_parts(_scan_maps, parts, (inputs, rule, out))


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
    rule = tuple(map(float, period)), tuple(map(float, profile)), as_norm(p, False), angular
    out = tuple(map(as_array, (moved, winners, distances)))
    _scan(current_team(), inputs, rule, out)
    return moved, winners, distances
