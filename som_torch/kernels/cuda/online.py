"""The sequential rule in one launch, with one program for each map."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from som_torch.kernels import reference
from som_torch.kernels.cuda.launch import launch, norm_code
from som_torch.kernels.cuda.search import INF, fold

# Weights that one program keeps in registers. A larger map stays in memory and goes by blocks.
BLOCK_VALUES = 8192
EDGE = tl.constexpr(reference.EDGE)
MIN_SIGMA = tl.constexpr(reference.MIN_SIGMA)


@triton.jit
def _direction(rows: tl.tensor) -> Any:
    """Rows at unit length, and the added axis of `reference.directions`."""
    square = fold(rows, 2)
    return rows / tl.sqrt(tl.where(square == 0, 1.0, square))[:, None], square == 0


@triton.jit
def _sizes(
    block: tl.tensor, sample: tl.tensor, live: tl.tensor, P: tl.constexpr, ANGULAR: tl.constexpr
) -> Any:
    if ANGULAR:
        units, zero_unit = _direction(block)
        towards, zero_sample = _direction(sample)
        sizes = fold(units - towards, 2) + (zero_unit != zero_sample).to(block.dtype)
    else:
        sizes = fold(tl.where(sample == sample, sample - block, 0.0), P)
    return tl.where(live & (sizes == sizes), sizes, INF)


@triton.jit
def _gains(
    positions: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    winner: tl.tensor,
    rates: tl.tuple,
    period: tl.tuple,
    PROFILE: tl.constexpr,
) -> Any:
    lr, sigma = rates
    gaps = tl.zeros(index.shape, lr.dtype)
    for axis in tl.static_range(2):
        own = tl.load(positions + 2 * index + axis, live, other=0)
        gap = tl.abs(own - tl.load(positions + 2 * winner + axis))
        gap = tl.where(period[axis] > 0, tl.minimum(gap, period[axis] - gap), gap)
        gaps += gap * gap
    sigma = tl.maximum(sigma, MIN_SIGMA)
    r2 = gaps / (sigma * sigma)
    inside = live & (r2 <= (PROFILE[3] + EDGE) * (PROFILE[3] + EDGE))
    r2 = tl.minimum(r2, PROFILE[3] * PROFILE[3])
    height = tl.exp(-PROFILE[2] * r2) * (1 + PROFILE[0] * tl.sqrt(r2) + PROFILE[1] * r2)
    return tl.where(inside, tl.minimum(lr * height, 1.0), 0.0)


@triton.jit
def _moved(block: tl.tensor, sample: tl.tensor, gains: tl.tensor) -> Any:
    return block + gains[:, None] * tl.where(sample == sample, sample - block, 0.0)


@triton.jit(do_not_specialize=["steps", "units"])
def _scan(
    weight: tl.tensor,
    samples: tl.tensor,
    lr: tl.tensor,
    sigma: tl.tensor,
    positions: tl.tensor,
    winners: tl.tensor,
    distances: tl.tensor,
    steps: tl.tensor,
    units: tl.tensor,
    row_period: tl.tensor,
    col_period: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RESIDENT: tl.constexpr,
    PROFILE: tl.constexpr,
    P: tl.constexpr,
    ANGULAR: tl.constexpr,
) -> None:
    which, period = tl.program_id(0).to(tl.int64), (row_period, col_period)
    index, k = tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    pointers = weight + (which * units + index[:, None]) * D + k
    if RESIDENT:
        block = tl.load(pointers, (index < units)[:, None] & (k < D), other=0)
    for step in range(steps):
        sample = tl.load(samples + (which * steps + step) * D + k, k < D, other=0)
        rates = tl.load(lr + step), tl.load(sigma + step)
        if RESIDENT:
            least, winner = tl.min(
                _sizes(block, sample, index < units, P, ANGULAR), 0, return_indices=True
            )
            gains = _gains(positions, index, index < units, winner, rates, period, PROFILE)
            block = _moved(block, sample, gains)
        else:
            least, winner = tl.full((), INF, sample.dtype), tl.zeros((), tl.int32)
            for first in range(0, units, BLOCK):
                live = first + index < units
                part = tl.load(
                    pointers + tl.cast(first, tl.int64) * D, live[:, None] & (k < D), other=0
                )
                size, place = tl.min(_sizes(part, sample, live, P, ANGULAR), 0, return_indices=True)
                winner, least = (
                    tl.where(size < least, first + place, winner),
                    tl.minimum(size, least),
                )
            for first in range(0, units, BLOCK):
                live = first + index < units
                gains = _gains(positions, first + index, live, winner, rates, period, PROFILE)
                at, moving = (
                    pointers + tl.cast(first, tl.int64) * D,
                    (gains != 0)[:, None] & (k < D),
                )
                tl.store(at, _moved(tl.load(at, moving, other=0), sample, gains), moving)
            # Other threads of this program read these weights in the next step.
            tl.debug_barrier()
        tl.store(winners + which * steps + step, winner)
        tl.store(distances + which * steps + step, tl.sqrt(least) if P == 2 else least)
    if RESIDENT:
        tl.store(pointers, block, (index < units)[:, None] & (k < D))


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
    samples = samples if order is None else samples[:, order]
    (maps, units, features), steps = weight.shape, samples.shape[1]
    moved = weight.clone(memory_format=torch.contiguous_format)
    winners, distances = (
        weight.new_empty((maps, steps), dtype=torch.int64),
        weight.new_empty(maps, steps),
    )
    width = triton.next_power_of_2(features)
    block = min(triton.next_power_of_2(units), max(1, BLOCK_VALUES // width))
    inputs = (tensor.contiguous() for tensor in (samples.to(weight), lr, sigma, positions))
    launch(
        _scan,
        maps,
        moved,
        *inputs,
        winners,
        distances,
        steps,
        units,
        *map(float, period),
        D=features,
        WIDTH=width,
        BLOCK=block,
        RESIDENT=units <= block,
        PROFILE=tuple(map(float, profile)),
        P=norm_code(p),
        ANGULAR=angular,
        num_warps=max(1, min(8, block * width // 512)),
        num_stages=1,
    )
    return moved, winners, distances
