"""Every operation in plain torch: the specification, and the back end for any other device."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_VALUES = 1 << 21
"""Values that one temporary may hold on a CPU: flat in the rows, and reused by the allocator."""

GPU_BLOCKS = 32
"""A GPU takes this many times more at once, or its time would go into launches."""

EDGE = 1e-4
"""Grace at a neighborhood's rim, in sigmas: hexagonal neighbors are 1 apart only to rounding."""

MIN_MASS = 1e-30
"""A unit with less neighborhood weight keeps its weights: denormals make a wrong quotient."""

MIN_SIGMA = 1e-6
"""Stands for sigma 0, at which only the winner moves and the formula would be 0 / 0."""


class NoWinner(ValueError):
    def __str__(self) -> str:
        return "a row of x is not finite, or has only NaN values"


def obstacle(device: torch.device) -> str | None:
    """Why this back end cannot serve the device, if it cannot."""
    return None


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def block_rows(values_per_row: int, like: Tensor | None = None) -> int:
    """How many rows to work on at once, on the device of `like` or else in host memory."""
    scale = GPU_BLOCKS if like is not None and like.is_cuda else 1
    return max(1, scale * BLOCK_VALUES // max(1, values_per_row))


def usable_rows(x: Tensor, masked: bool) -> Tensor:
    """Rows that have a winner: finite ones, or with `masked` those with any value and no inf."""
    return ~(x.isinf().any(-1) | x.isnan().all(-1)) if masked else x.isfinite().all(-1)


def directions(x: Tensor) -> Tensor:
    """Unit vectors whose squared distances are twice the cosine distances.

    Zero vectors point along one added axis, which puts them at distance 1 from all others.
    """
    x = x.to(widest(x.device))
    peak = x.detach().abs().amax(-1, keepdim=True)
    x = torch.cat([x / torch.where(peak > 0, peak, 1), (peak == 0).to(x.dtype)], -1)
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)


def squared_gaps(a: Tensor, b: Tensor, period: Sequence[float]) -> Tensor:
    """Squared grid distances of positions that broadcast; an axis wraps if its period is not 0."""
    total = a.new_zeros(())
    for axis, length in enumerate(period):
        gap = (a[..., axis] - b[..., axis]).abs()
        total = total + (torch.minimum(gap, length - gap) if length else gap).square()
    return total


def influence(gaps: Tensor, sigma: Tensor, profile: Sequence[float]) -> Tensor:
    """The neighborhood weight at squared grid distances `gaps`; see `neighborhood.Profile`."""
    linear, quadratic, falloff, reach = profile
    r2 = gaps / sigma.clamp_min(MIN_SIGMA).square()
    inside = r2 <= (reach + EDGE) ** 2
    r2 = r2.clamp_max(reach**2)
    height = torch.exp(-falloff * r2) * inside
    return height * (1 + linear * r2.sqrt() + quadratic * r2) if linear or quadratic else height


def normalize(patches: Tensor, norm: Sequence[float]) -> Tensor:
    """``clip((b - mean) / sqrt(variance + eps) + shift, low, high)`` over the last axis."""
    eps, shift, low, high = norm
    # Measured from its first value a flat patch is exactly zero, not rounding noise.
    patches = patches - patches[..., :1]
    patches = patches - patches.mean(-1, keepdim=True)
    variance = patches.square().mean(-1, keepdim=True) + eps
    return (patches * torch.where(variance == 0, 1, variance).rsqrt() + shift).clamp(low, high)


def unfold(images: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """``(B, C, H, W)`` to ``(B, H', W', C * size * size)``, in the order of `F.unfold`."""
    windows = images.unfold(2, size[0], stride[0]).unfold(3, size[1], stride[1])
    return windows.permute(0, 2, 3, 1, 4, 5).flatten(3)


def encode(encoding: str, values: Tensor, parameter: float) -> Tensor:
    """Codes from the distances to all units, or for ``"threshold"`` from the dot products."""
    if encoding == "soft":
        return torch.softmax(values.square().div_(-parameter), -1)
    if encoding == "triangle":
        return F.relu(values.mean(-1, keepdim=True) - values)
    if encoding == "threshold":
        return torch.cat([values, -values], -1).sub_(parameter).relu_()
    return values


def nearest(
    x: Tensor, weight: Tensor, p: float, masked: bool, measured: bool
) -> tuple[Tensor, Tensor]:
    """Each row's nearest unit under the p-norm, and its distance; -1 and NaN for unusable rows.

    Unless `measured`, the distances are empty.
    """
    wide = widest(x.device)
    # A power of two scales exactly, and keeps the squares of tiny and huge data in range.
    scale = power_of_two(weight.to(wide).abs().amax())
    units = weight.to(wide) * scale
    winners, distances = [], []
    for rows in x.split(block_rows(weight.numel() if masked else len(weight), x)):
        scaled = rows.to(wide) * scale
        if masked:
            table = torch.linalg.vector_norm((scaled[:, None] - units).nan_to_num(), p, -1)
        else:
            table = torch.cdist(scaled, units, p, compute_mode="donot_use_mm_for_euclid_dist")
        distance, winner = table.min(1)
        usable = usable_rows(rows, masked)
        winners.append(torch.where(usable, winner, -1))
        distances.append(torch.where(usable, distance / scale, math.nan).to(x.dtype))
    return torch.cat(winners), torch.cat(distances) if measured else x.new_empty(0)


def distances(x: Tensor, weight: Tensor, p: float, masked: bool) -> Tensor:
    """``(rows, units)`` p-norms, taken in float64 and differentiable in `x`; NaN if unusable."""
    usable = usable_rows(x, masked)[:, None]
    present, wide = x.isfinite() & usable, widest(x.device)
    center = center_of(weight).to(wide)
    # Centering also gives autograd its own copy, which a later update cannot touch.
    rows, units = torch.where(present, x - center, 0), weight - center
    mask, spoiled = present.to(wide), torch.where(usable, 0.0, math.nan)
    if p == 2:
        # One product gives the squares, so that the large table is passed over least.
        weighted = (mask, units.square()) if masked else (mask[:, :1], _row_squares(units))
        left = torch.cat([rows, _row_squares(rows) + spoiled, weighted[0]], 1)
        right = torch.cat([-2 * units, torch.ones_like(units[:, :1]), weighted[1]], 1)
        # Below 0 lies rounding noise, and at 0 relu hides the square root's infinite slope.
        return F.relu(left @ right.T).sqrt().to(x.dtype)
    if torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export():
        table = _by_differences(rows, units, mask, p)
    elif masked:
        step = block_rows(units.numel(), units)
        parts = zip(rows.split(step), mask.split(step), strict=True)
        table = torch.cat([_by_differences(a, units, b, p) for a, b in parts])
    else:
        table = torch.cdist(rows, units, p)
    return (table + spoiled).to(x.dtype)


def center_of(weight: Tensor) -> Tensor:
    """``(1, features)``: the median of three units, which one far unit cannot drag away."""
    first, middle, last = weight[0], weight[len(weight) // 2], weight[-1]
    return first.minimum(last).maximum(first.maximum(last).minimum(middle))[None]


def _row_squares(x: Tensor) -> Tensor:
    return x.square().sum(1, keepdim=True)


def _by_differences(x: Tensor, weight: Tensor, mask: Tensor, p: float) -> Tensor:
    gaps = (x[:, None] - weight).abs() * mask[:, None]
    return gaps.sum(-1) if p == 1 else gaps.amax(-1)


def ranks(
    x: Tensor,
    weight: Tensor,
    p: float,
    masked: bool,
    k: int,
    search: Callable[..., tuple[Tensor, Tensor]] = nearest,
    measure: Callable[..., Tensor] = distances,
) -> Tensor:
    """The winners of all rows, then their second nearest units, and so on to the k-th, flat.

    Raises `NoWinner` for an unusable row, and waits for the device to find out.
    """
    winners = search(x, weight, p, masked, False)[0]
    if len(x) and winners.min() < 0:
        raise NoWinner
    if k == 1:
        return winners
    step, found = block_rows(4 * len(weight), weight), []
    units = weight.to(widest(x.device))
    for rows, best in zip(x.split(step), winners.split(step), strict=True):
        table = measure(rows.to(units.dtype), units, p, masked).scatter_(1, best[:, None], -1.0)
        least, order = table.topk(min(k + 1, len(units)), largest=False)
        # topk orders ties as it likes.
        tied = (least[:, 1:] == least[:, :-1]).any(1)
        order[tied] = table[tied].argsort(stable=True)[:, : order.shape[1]]
        found.append(order[:, :k])
    return torch.cat(found).T.flatten()


def power_of_two(peak: Tensor) -> Tensor:
    """The finite power of two that brings `peak` nearest to 1; 1 for a peak of 0."""
    limit = int(math.log2(torch.finfo(peak.dtype).max)) - 4
    return torch.where(peak > 0, -peak.log2().ceil(), 0).clamp(-limit, limit).exp2()


def unit_totals(
    x: Tensor, winners: Tensor, sample_weight: Tensor | None, units: int, masked: bool = False
) -> Tensor:
    """Each unit's sum of the rows that it won, then their count (one a feature if `masked`)."""
    x = x.to(widest(x.device))
    rows = torch.cat([x.nan_to_num(), x.isfinite()], 1) if masked else F.pad(x, (0, 1), value=1)
    totals = rows.new_zeros((units + 1, rows.shape[1]))
    if sample_weight is not None:
        rows = rows * sample_weight[:, None]
    # Unlike index_add_, this adds in a fixed order on CUDA. Winner -1 lands in the spare row.
    return totals.index_put_((winners,), rows, accumulate=True)[:units]


def separable(profile: Sequence[float]) -> bool:
    """Whether the neighborhood is a product of one factor for each axis, as a Gaussian is."""
    linear, quadratic, falloff, _ = profile
    return falloff > 0 and not linear and not quadratic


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
    """The mini-batch and batch rule: ``w += (H @ S - (H @ n) * w) / max(H @ n, 1 / lr)``.

    `totals` holds S and then n, which is one column or one for each feature. Units sit at the
    flat, ascending `sites` of the lattice ``rows x cols``. A weight that would not stay finite is
    kept. `rates` holds lr and sigma. Returns 1 if the totals counted any row, and else 0.
    """
    (lr, sigma), learned = rates, totals[:, weight.shape[1] :].any().long()

    def spread(positions: Tensor, values: Tensor, period: Sequence[float]) -> Tensor:
        parts = positions[:, None].split(block_rows(len(positions), positions))
        gaps = (squared_gaps(part, positions, period) for part in parts)
        return torch.cat([influence(gap, sigma, profile) @ values for gap in gaps], -2)

    if separable(profile):
        lattice = totals.new_zeros((len(rows) * len(cols), totals.shape[1]))
        lattice = lattice.index_copy_(0, sites, totals).view(len(rows), len(cols), -1)
        lattice = spread(cols[:, None], lattice, period[1:]).flatten(1)
        totals = spread(rows[:, None], lattice, period[:1]).view(-1, totals.shape[1])[sites]
    else:
        totals = spread(torch.cartesian_prod(rows, cols)[sites], totals, period)
    sums, mass = totals[:, : weight.shape[1]], totals[:, weight.shape[1] :]
    moved = (weight + (sums - mass * weight) / torch.maximum(mass, 1 / lr)).to(weight.dtype)
    weight.copy_(torch.where((mass > MIN_MASS) & moved.isfinite(), moved, weight))
    return learned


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
    """The sequential rule: ``(maps, steps, D)`` samples over ``(maps, units, D)`` weights.

    Samples may be narrower than the weights, and with `masked` hold NaN for a missing value. An
    `order` picks the sample of each step. Returns the new weights, and each step's winner and
    distance (between `directions` if `angular`).
    """
    samples = samples if order is None else samples[:, order]
    weight = weight.clone(memory_format=torch.contiguous_format)
    winners = samples.new_empty(samples.shape[:2], dtype=torch.int64)
    distances = weight.new_empty(samples.shape[:2])
    for step, sample in enumerate(samples[:, :, None].unbind(1)):
        pull = (sample - weight).nan_to_num()
        gap = directions(sample) - directions(weight) if angular else pull
        distances[:, step], winners[:, step] = torch.linalg.vector_norm(gap, p, -1).min(1)
        gaps = squared_gaps(positions[winners[:, step], None], positions, period)
        weight += (lr[step] * influence(gaps, sigma[step], profile)).clamp_max(1)[..., None] * pull
    return weight, winners, distances


def pool_cells(
    codes: Tensor, row_cells: Tensor, col_cells: Tensor, side: int, maximum: bool
) -> Tensor:
    """Sum or maximum of ``(B, H, W, F)`` codes in each of ``side * side`` cells; -1 is no cell."""
    index = _cell_index(row_cells, col_cells, side)[..., None].expand(-1, -1, codes.shape[-1])
    pooled = codes.new_zeros((codes.shape[0], side * side + 1, codes.shape[-1]))
    reduce = "amax" if maximum else "sum"
    return pooled.scatter_reduce(1, index, codes.flatten(1, 2), reduce, include_self=False)[:, :-1]


def count_cells(
    winners: Tensor,
    row_cells: Tensor,
    col_cells: Tensor,
    side: int,
    units: int,
    votes: Tensor | None = None,
) -> Tensor:
    """Votes of ``(B, H, W)`` winners in each cell. One more bin, the last, counts winner -1."""
    bins = torch.where((winners < 0) | (winners >= units), units, winners).flatten(1)
    index = _cell_index(row_cells, col_cells, side) * (units + 1) + bins
    votes = torch.ones_like(index) if votes is None else votes.flatten(1)
    counts = votes.new_zeros((index.shape[0], (side * side + 1) * (units + 1)))
    counts = counts.scatter_add(1, index, votes)
    return counts.unflatten(1, (side * side + 1, units + 1))[:, :-1].float()


def _cell_index(row_cells: Tensor, col_cells: Tensor, side: int) -> Tensor:
    rows, cols = row_cells[:, :, None], col_cells[:, None, :]
    return torch.where((rows < 0) | (cols < 0), side * side, rows * side + cols).flatten(1)


def _patches(
    images: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    norm: Sequence[float],
    center: Tensor,
    projection: Tensor | None,
) -> Tensor:
    patches = unfold(images, size, stride)
    patches = (normalize(patches, norm) if norm else patches) - center
    return patches if projection is None else patches @ projection.T


def patch_counts(
    images: Tensor,
    row_cells: Tensor,
    col_cells: Tensor,
    side: int,
    weight: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    norm: Sequence[float],
    center: Tensor,
    projection: Tensor | None,
) -> Tensor:
    """Images to `count_cells` of the winners of their normalized, centered, projected patches."""
    counts = []
    for part in _image_blocks(images, weight):
        patches = _patches(images[part], size, stride, norm, center, projection)
        winners = nearest(patches.flatten(0, 2), weight, 2, False, False)[0].view(patches.shape[:3])
        counts.append(count_cells(winners, row_cells[part], col_cells[part], side, len(weight)))
    return torch.cat(counts)


def patch_codes(
    images: Tensor,
    row_cells: Tensor,
    col_cells: Tensor,
    side: int,
    weight: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    norm: Sequence[float],
    center: Tensor,
    projection: Tensor | None,
    encoding: str,
    parameter: float,
    maximum: bool,
) -> Tensor:
    """Images to `pool_cells` of the codes of the same patches. A non-finite patch gives NaN."""
    pooled = []
    for part in _image_blocks(images, weight):
        patches = _patches(images[part], size, stride, norm, center, projection)
        values = patches @ weight.T if encoding == "threshold" else torch.cdist(patches, weight)
        codes = encode(encoding, values, parameter)
        codes = torch.where(usable_rows(patches, False)[..., None], codes, math.nan)
        pooled.append(pool_cells(codes, row_cells[part], col_cells[part], side, maximum))
    return torch.cat(pooled)


def _image_blocks(images: Tensor, weight: Tensor) -> list[slice]:
    step = block_rows(math.prod(images.shape[2:]) * max(weight.shape), images)
    return [slice(start, start + step) for start in range(0, max(1, len(images)), step)]


def project(x: Tensor, vectors: Tensor) -> Tensor:
    """``vectors @ x.T`` in float32, for a few vectors and a large float32 or float16 `x`."""
    return torch.cat([vectors @ rows.float().T for rows in x.split(block_rows(x.shape[1], x))], 1)


def combine(x: Tensor, coefficients: Tensor) -> Tensor:
    """``coefficients @ x``, likewise."""
    step = block_rows(x.shape[1], x)
    total = coefficients.new_zeros((len(coefficients), x.shape[1]))
    for part, rows in zip(coefficients.split(step, 1), x.split(step), strict=True):
        total.addmm_(part, rows.float())
    return total
