"""The nearest unit, on tensor cores, with the same second look as the CPU kernel takes.

Three TF32 products stand for each float32 one. Rows whose two best scores lie within the rounding
error of that are settled by float64 differences.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from som_torch.kernels.cuda.launch import launch, norm_code
from som_torch.kernels.reference import power_of_two

# Two stages of these tiles fit the 99 KB of shared memory that consumer cards have.
ROWS = tl.constexpr(64)
UNITS = tl.constexpr(64)
DEPTH = tl.constexpr(32)
OPTIONS = {"num_warps": 4, "num_stages": 2}
INF = tl.constexpr(float("inf"))


@triton.jit
def term(gap: tl.tensor, P: tl.constexpr) -> Any:
    return gap * gap if P == 2 else tl.abs(gap)


@triton.jit
def merge(a: tl.tensor, b: tl.tensor, P: tl.constexpr) -> Any:
    return tl.maximum(a, b) if P == 0 else a + b


@triton.jit
def fold(gaps: tl.tensor, P: tl.constexpr) -> Any:
    """The p-norm of each row, squared for p = 2."""
    return tl.max(term(gaps, P), 1) if P == 0 else tl.sum(term(gaps, P), 1)


@triton.jit
def load_block(rows: tl.tensor, live: tl.tensor, first: tl.tensor, D: tl.constexpr) -> Any:
    """`DEPTH` features of the rows at these pointers, and zeros beyond them."""
    k = first + tl.arange(0, DEPTH)
    return tl.load(rows[:, None] + k[None, :], live[:, None] & (k < D)[None, :], other=0)


@triton.jit
def _scaled_block(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    center: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
) -> Any:
    k = first + tl.arange(0, DEPTH)
    shift = tl.load(center + k, k < D, other=0)
    return ((load_block(rows, live, first, D) - shift[None, :]) * tl.load(scale)).to(tl.float32)


@triton.jit
def add_products(
    total: tl.tensor,
    block: tl.tensor,
    matrix: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    D: tl.constexpr,
) -> Any:
    """Add a block's products with rows `index` of the ``(count, D)`` matrix."""
    other = load_block(matrix + index.to(tl.int64) * D, index < count, first, D)
    return tl.dot(block, tl.trans(other), total, input_precision="tf32x3")


@triton.jit
def _scores(
    rows: tl.tensor,
    live: tl.tensor,
    index: tl.tensor,
    book: tl.tuple,
    D: tl.constexpr,
    P: tl.constexpr,
    MASKED: tl.constexpr,
) -> Any:
    _, center, scale, scaled, sizes, _, units = book
    scores = tl.zeros((ROWS, UNITS), tl.float32)
    if P == 2 and not MASKED:
        for first in range(0, D, DEPTH):
            block = _scaled_block(rows, live, first, center, scale, D)
            scores = add_products(scores, block, scaled, index, units, first, D)
        scores = tl.load(sizes + index, index < units, other=0)[None, :] * 0.5 - scores
    else:
        for k in range(D):
            value = (tl.load(rows + k, live, other=0) - tl.load(center + k)) * tl.load(scale)
            unit = tl.load(scaled + index.to(tl.int64) * D + k, index < units, other=0)
            gap = value.to(tl.float32)[:, None] - unit[None, :]
            scores = merge(scores, term(tl.where(gap == gap, gap, 0.0), P), P)
    return tl.where((index < units)[None, :], scores, INF)


@triton.jit
def _measure(
    rows: tl.tensor,
    live: tl.tensor,
    unit: tl.tensor,
    book: tl.tuple,
    D: tl.constexpr,
    P: tl.constexpr,
) -> Any:
    """The float64 `fold` of each row's scaled differences from its unit, less any missing ones."""
    size = tl.zeros((ROWS,), tl.float64)
    for first in range(0, D, DEPTH):
        other = load_block(book[0] + unit.to(tl.int64) * D, live, first, D).to(tl.float64)
        gaps = (load_block(rows, live, first, D).to(tl.float64) - other) * tl.load(book[2])
        size = merge(size, fold(tl.where(gaps == gaps, gaps, 0.0), P), P)
    return size


@triton.jit
def search(
    rows: tl.tensor,
    live: tl.tensor,
    book: tl.tuple,
    D: tl.constexpr,
    P: tl.constexpr,
    MASKED: tl.constexpr,
) -> Any:
    """The winners of the `ROWS` rows at these pointers; -1 for one that is unusable or not live."""
    _, center, scale, _, _, radius, units = book
    size = tl.zeros((ROWS,), tl.float32)
    missing = tl.zeros((ROWS,), tl.int32)
    for first in range(0, D, DEPTH):
        raw = load_block(rows, live, first, D)
        # An inf counts as a whole row of missing values.
        missing += tl.sum((raw != raw).to(tl.int32), 1)
        missing += D * tl.max((tl.abs(raw) == INF).to(tl.int32), 1)
        block = _scaled_block(rows, live, first, center, scale, D)
        size = merge(size, fold(tl.where(block == block, block, 0.0), P), P)
    live = live & (missing < (D if MASKED else 1))

    best = tl.full((ROWS,), INF, tl.float32)
    second = tl.full((ROWS,), INF, tl.float32)
    winner = tl.zeros((ROWS,), tl.int32)
    for first in range(0, units, UNITS):
        index = first + tl.arange(0, UNITS)
        scores = _scores(rows, live, index, book, D, P, MASKED)
        least, place = tl.min(scores, 1, return_indices=True)
        next_least = tl.min(tl.where(index[None, :] == first + place[:, None], INF, scores), 1)
        second = tl.minimum(tl.minimum(second, next_least), tl.maximum(best, least))
        winner = tl.where(least < best, first + place, winner)
        best = tl.minimum(best, least)

    if P == 2 and not MASKED:
        magnitude = 2 * tl.sqrt(size * tl.load(radius)) + tl.load(radius)
    else:
        magnitude = 4 * (size + tl.load(radius))
    # Tensor cores truncate each sum, and the split drops the last two bits of each product.
    limit = best + magnitude * ((D + 16) * 2.0**-22) + 1e-30
    doubt = live & ~(limit < second)
    if tl.max(doubt.to(tl.int32), 0) > 0:
        closest = tl.full((ROWS,), INF, tl.float64)
        winner = tl.where(doubt, -1, winner)
        for first in range(0, units, UNITS):
            index = first + tl.arange(0, UNITS)
            near = ~(_scores(rows, live, index, book, D, P, MASKED) > limit[:, None])
            rivals = tl.where(
                near & doubt[:, None] & (index < units)[None, :], index[None, :], units
            )
            unit = tl.min(rivals, 1)
            while tl.min(unit, 0) < units:
                exact = _measure(rows, unit < units, unit, book, D, P)
                better = (unit < units) & ((exact < closest) | (winner < 0))
                winner, closest = tl.where(better, unit, winner), tl.where(better, exact, closest)
                unit = tl.min(tl.where(rivals > unit[:, None], rivals, units), 1)
    return tl.where(live, winner, -1)


@triton.jit(do_not_specialize=["count", "units"])
def _nearest(
    x: tl.tensor,
    winners: tl.tensor,
    distances: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    center: tl.tensor,
    scale: tl.tensor,
    scaled: tl.tensor,
    sizes: tl.tensor,
    radius: tl.tensor,
    units: tl.tensor,
    D: tl.constexpr,
    P: tl.constexpr,
    MASKED: tl.constexpr,
    MEASURED: tl.constexpr,
) -> None:
    book = weight, center, scale, scaled, sizes, radius, units
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    winner = search(x + row * D, row < count, book, D, P, MASKED)
    tl.store(winners + row, winner, row < count)
    if MEASURED:
        size = _measure(x + row * D, winner >= 0, winner, book, D, P)
        distance = (tl.sqrt(size) if P == 2 else size) / tl.load(scale)
        tl.store(distances + row, tl.where(winner >= 0, distance, float("nan")), row < count)


def codebook(weight: Tensor, p: float) -> tuple[Any, ...]:
    """The weights; their center and scale; float32 copies, with their sizes and the largest one."""
    weight = weight.contiguous()
    center = weight.mean(0, dtype=torch.float64).to(weight.dtype)
    centered = weight.double() - center
    scale = power_of_two(centered.abs().amax().to(weight.dtype))
    scaled = (centered * scale).float()
    sizes = scaled.square().sum(1) if p == 2 else torch.linalg.vector_norm(scaled, p, 1)
    return weight, center, scale, scaled, sizes, sizes.amax(), len(weight)


def nearest(
    x: Tensor, weight: Tensor, p: float, masked: bool, measured: bool
) -> tuple[Tensor, Tensor]:
    count, features = x.shape
    winners, distances = x.new_empty(count, dtype=torch.int64), x.new_empty(count * measured)
    arguments = x.contiguous(), winners, distances, count, *codebook(weight, p)
    constants = {
        "D": features,
        "P": norm_code(p),
        "MASKED": masked,
        "MEASURED": measured,
        **OPTIONS,
    }
    launch(_nearest, triton.cdiv(count, ROWS.value), *arguments, **constants)
    return winners, distances
