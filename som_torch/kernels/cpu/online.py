"""The sequential rule, with a map's units across the lanes of a vector."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.kernels.cpu.access import (
    load,
    load_like,
    load_line,
    load_wide,
    prefetch,
    store,
)
from som_torch.kernels.cpu.codebook import Norm, as_norm, fold, unfolded
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.neighborhood import influence
from som_torch.kernels.cpu.screen import Screen, new_screen, sift
from som_torch.kernels.cpu.simd import (
    LINE_LANES,
    WIDE,
    bits,
    count_ones,
    full,
    lanes_of,
    lowest,
    sqrt,
    trailing_zeros,
    where,
)
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts

# What a block of units holds after its weights. A lane without a unit has a penalty of inf.
ROW, COL, INDEX, PENALTY = range(4)


@piece
def _block_distances(blocks: Array, block: int, sample: Array, p: Norm, angular: bool) -> Any:
    size = full(blocks, 0)
    if not angular:
        for k in range(len(sample)):
            if p is None or sample[k] == sample[k]:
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
def _winner(blocks: Array, screen: Screen, sample: Array, p: Norm, angular: bool) -> Any:
    extras, lanes, limit = len(sample), lanes_of(blocks), np.inf
    if len(screen.copies):
        certain, unit, size, limit = sift(screen, sample, p)
        if certain:
            return unit, size
    best, winner = full(blocks, np.inf), full(blocks, 0)
    for first in range(0, len(blocks), WIDE // lanes):
        near = ~bits(limit < load_wide(screen.sizes, (first * lanes,))) if limit < np.inf else -1
        for block in range(first, min(first + WIDE // lanes, len(blocks)) if near else 0):
            if np.uint64(near >> (block - first) * lanes) << np.uint64(WIDE - lanes):
                sizes = _block_distances(blocks, block, sample, p, angular)
                sizes = sizes + load(blocks, (block, extras + PENALTY, 0))
                winner = where(sizes < best, load(blocks, (block, extras + INDEX, 0)), winner)
                best = min(sizes, best)
    least = lowest(best)
    return int(lowest(where(best == least, winner, np.inf))), least


@piece
def _pull_lanes(blocks: Array, copies: Array, unit: int, gain: Any, sample: Array, p: Norm) -> None:
    """Move as many units, from this one, as `gain` has lanes."""
    (block, lane), (group, place) = divmod(unit, lanes_of(blocks)), divmod(unit, WIDE)
    for k in range(len(sample)):
        if p is None or sample[k] == sample[k]:
            values = load_like(blocks, (block, k, lane), gain)
            values = (sample[k] - values) * gain + values
            store(blocks, (block, k, lane), values)
            if len(copies):
                store(copies, (group, k, place), values)


@piece
def _move(blocks: Array, copies: Array, gains: Array, sample: Array, step: Any, p: Norm) -> None:
    """Where a neighborhood covers little of a block, only the cache lines within it move."""
    extras, lanes, (at, lr, sigma, period, profile) = len(sample), lanes_of(blocks), step
    for block in range(len(blocks)):
        down = load(blocks, (block, extras + ROW, 0)) - at[0]
        across = load(blocks, (block, extras + COL, 0)) - at[1]
        reached, height = influence(down, across, sigma, period, profile)
        if not reached:
            continue
        gain = min(height * lr, 1)
        if len(sample) < 8 or 2 * count_ones(reached) > lanes:
            _pull_lanes(blocks, copies, block * lanes, gain, sample, p)
            continue
        store(gains, (0,), gain)
        while reached:
            lane = trailing_zeros(reached) & -LINE_LANES
            _pull_lanes(blocks, copies, block * lanes + lane, load_line(gains, (lane,)), sample, p)
            reached &= ~(((1 << LINE_LANES) - 1) << lane)


@allocating_piece
def _steps(blocks: Array, screen: Screen, inputs: Any, rule: Any, p: Norm, out: Any) -> None:
    (samples, order, lr, sigma, positions), (period, profile, angular) = inputs, rule
    sample, gains = empty(samples.shape[1], blocks.dtype), empty(blocks.shape[2], blocks.dtype)
    for step in range(len(order)):
        row, soon = samples[order[step]], order[min(step + 4, len(order) - 1)]
        for k in range(len(sample)):
            sample[k], screen.sample[k] = row[k], row[k]
        for k in range(0, len(sample) + LINE_LANES, LINE_LANES):
            prefetch(samples, (soon, k))
        winner, size = _winner(blocks, screen, sample, p, angular)
        out[0][step], out[1][step] = winner, unfolded(p, size)
        if lr[step]:
            rates = positions[winner], lr[step], sigma[step], period, profile
            _move(blocks, screen.copies, gains, sample, rates, p)


@allocating_piece
def _scan_maps(start: int, stop: int, inputs: Any, rule: Any, p: Norm, out: Any) -> None:
    weight, samples, order, lr, sigma, positions = inputs
    moved, winners, distances = out
    (_, units, features), lanes = weight.shape, lanes_of(weight)
    count = -(-units // lanes)
    blocks = zeros((count, features + 4, lanes), weight.dtype)
    for unit in range(count * lanes):
        block, lane = divmod(unit, lanes)
        blocks[block, features + ROW, lane] = positions[min(unit, units - 1), 0]
        blocks[block, features + COL, lane] = positions[min(unit, units - 1), 1]
        blocks[block, features + INDEX, lane] = unit
        blocks[block, features + PENALTY, lane] = 0 if unit < units else np.inf
    screened = weight.itemsize == 8 and count > 2 and not rule[2]
    screen = new_screen(-(-units // WIDE) if screened else 0, units, features)

    for index in range(start, stop):
        for unit in range(units):
            block, lane = divmod(unit, lanes)
            for k in range(features):
                blocks[block, k, lane] = weight[index, unit, k]
                if screened:
                    screen.copies[unit // WIDE, k, unit % WIDE] = weight[index, unit, k]
        steps, found = (
            (samples[index], order, lr, sigma, positions),
            (winners[index], distances[index]),
        )
        _steps(blocks, screen, steps, rule, p, found)
        for unit in range(units):
            block, lane = divmod(unit, lanes)
            for k in range(features):
                moved[index, unit, k] = blocks[block, k, lane]


@kernel
def _scan(team: Team, inputs: Any, rule: Any, p: Norm, out: Any) -> None:
    (maps, units, features), steps = inputs[0].shape, len(inputs[2])
    parts = divide(team, maps, steps * (4000 + 4.0 * units * features), 1)
    run_parts(_scan_maps, parts, (inputs, rule, p, out))


def scan(
    weight: Tensor,
    samples: Tensor,
    lr: Tensor,
    sigma: Tensor,
    positions: Tensor,
    period: Sequence[float],
    profile: Sequence[float],
    p: float,
    masked: bool,
    angular: bool,
    order: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    order = torch.arange(len(lr)) if order is None else order
    steps = len(samples), len(order)
    moved, distances = weight.new_empty(weight.shape), weight.new_empty(steps)
    winners = samples.new_empty(steps, dtype=torch.int64)
    inputs = tuple(map(as_array, (weight, samples, order, lr, sigma, positions)))
    rule = tuple(map(float, period)), tuple(map(float, profile)), angular
    out = tuple(map(as_array, (moved, winners, distances)))
    _scan(current_team(), inputs, rule, as_norm(p, masked), out)
    return moved, winners, distances
