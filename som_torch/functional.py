"""The map's mathematics on tensors, over the kernels. Only `ranks` waits for the device."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from som_torch import kernels
from som_torch.gradients import EuclideanDistances
from som_torch.grid import Grid, Lattice
from som_torch.kernels import reference
from som_torch.kernels.reference import block_rows, directions, power_of_two, usable_rows, widest
from som_torch.neighborhood import Profile


class Distance(NamedTuple):
    """A p-norm of differences; `angular` takes it between directions, `masked` skips NaN."""

    p: float = 2.0
    angular: bool = False
    masked: bool = False


EUCLIDEAN = Distance()
DISTANCES = {
    "euclidean": EUCLIDEAN,
    "cosine": Distance(angular=True),
    "manhattan": Distance(1.0),
    "chebyshev": Distance(math.inf),
}


def as_float(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if it needs that to stay exact."""
    if x.dtype == torch.float32:
        return x
    wide = x.dtype in (torch.float64, torch.int64, torch.int32)
    return x.to(widest(x.device) if wide else torch.float32)


def search_rows(weight: Tensor) -> int:
    """How many rows to search at once: enough to pay for preparing the map, and else a block."""
    units, features = weight.shape
    return max(block_rows(features + 4, weight), min(16 * units, 8 * block_rows(features, weight)))


def _alike(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one floating type."""
    x, weight = as_float(x), as_float(weight)
    return (x, weight) if x.dtype == weight.dtype else (x.double(), weight.double())


def _points(x: Tensor, weight: Tensor, distance: Distance) -> tuple[Tensor, Tensor]:
    """The constants between which kernels take a p-norm."""
    if x.requires_grad or weight.requires_grad:
        x, weight = x.detach(), weight.detach()
    if not x.dtype == weight.dtype == torch.float32:
        x, weight = _alike(x, weight)
    return (kernels.directions(x), kernels.directions(weight)) if distance.angular else (x, weight)


def _is_eager(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor, which at most ordinary autograd differentiates."""
    return kernels.is_plain(x) and forward_ad.unpack_dual(x).tangent is None


def needs_no_gradient(x: Tensor) -> bool:
    """Whether it is certain that nothing will differentiate with respect to `x`."""
    return not (x.requires_grad and torch.is_grad_enabled()) and _is_eager(x)


def reported(norms: Tensor, distance: Distance) -> Tensor:
    """Between unit vectors, half the squared norm is 1 - cos."""
    return norms.square() / 2 if distance.angular else norms


def nearest(
    x: Tensor, weight: Tensor, distance: Distance = EUCLIDEAN, measured: bool = True
) -> tuple[Tensor, Tensor]:
    """The winner of each of ``(rows, features)`` and its distance; -1 and NaN if it has none.

    It is faster without `measured`, which leaves the distances empty.
    """
    if not kernels.is_plain(weight) and torch.onnx.is_in_onnx_export():
        least, winners = distances(x.double(), weight, distance).min(-1)
        return torch.where(usable_rows(x, distance.masked), winners, -1), least
    x, weight = _points(x, weight, distance)
    winners, norms = kernels.nearest(x, weight, distance.p, distance.masked, measured)
    return winners, reported(norms, distance)


def distances(x: Tensor, weight: Tensor, distance: Distance = EUCLIDEAN) -> Tensor:
    """``(rows, units)`` distances, differentiable in `x`; NaN for a row with no winner.

    They come in a type at least as wide as that of `x`.
    """
    if needs_no_gradient(x):
        table = kernels.distances(*_points(x, weight, distance), distance.p, distance.masked)
        return reported(table, distance)
    x, weight = _alike(x, weight.detach())
    if distance.angular:
        usable = usable_rows(x, False)[:, None]
        x = torch.where(usable, directions(torch.where(usable, x, 0)), math.nan)
        weight = directions(weight)
    if distance.p == 2 and _is_eager(x):
        # Backward reads its own copies: the caller may write to `x`, and the map may learn.
        table = EuclideanDistances.apply(x.clone(), weight.clone(), distance.masked)
        return reported(table, distance)
    return reported(reference.distances(x, weight, distance.p, distance.masked), distance)


def ranks(x: Tensor, weight: Tensor, distance: Distance, k: int) -> Tensor:
    """The winners of all rows, then their second nearest units, and so on to the k-th, flat.

    Raises `NoWinner` if a row has none.
    """
    x, weight = _points(x, weight, distance)
    return kernels.ranks(x, weight, distance.p, distance.masked, k)


def unit_totals(
    x: Tensor, winners: Tensor, sample_weight: Tensor | None, units: int, masked: bool
) -> Tensor:
    """Each unit's sum of the rows that it won, then their count (one a feature if `masked`).

    Totals add up over batches and processes.
    """
    x = as_float(x.detach() if x.requires_grad else x)
    return kernels.unit_totals(x, winners, sample_weight, units, masked)


@functools.lru_cache(maxsize=16)
def _cpu_lattice(grid: Grid) -> Lattice:
    return grid.lattice(torch.device("cpu"))


@functools.lru_cache(maxsize=16)
def _cpu_positions(grid: Grid) -> Tensor:
    return grid.positions(torch.device("cpu"))


def pull(weight: Tensor, totals: Tensor, rates: Tensor, grid: Grid, profile: Profile) -> Tensor:
    """One mini-batch step in place, at `rates` of lr and sigma; an infinite lr is the batch map.

    Returns 1 if the totals counted any row, and else 0.
    """
    lattice = _cpu_lattice(grid) if kernels.is_plain(weight) else grid.lattice(weight.device)
    return kernels.pull(weight, totals, rates, *lattice, grid.period, list(profile))


def scan(
    weight: Tensor,
    samples: Tensor,
    lr: Tensor,
    sigma: Tensor,
    grid: Grid,
    profile: Profile,
    distance: Distance = EUCLIDEAN,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sequential rule for ``(maps, steps, D)`` samples over ``(maps, units, D)`` weights.

    An `order` picks the sample of each step. Works in the dtype of `weight`. Returns the new
    weights, and each step's winner and distance.
    """
    scale: Tensor | None = None
    if samples.dtype == torch.float64 and samples.numel():
        # Only such data can leave the range of its own squares. A power of two scales exactly.
        scale = power_of_two(weight.abs().amax().maximum(samples.nan_to_num().abs().amax()))
        weight, samples = (weight * scale).to(weight.dtype), samples * scale
    places = _cpu_positions(grid) if kernels.is_plain(weight) else grid.positions(weight.device)
    samples = samples.to(weight.device, None if samples.dtype == torch.float32 else weight.dtype)
    inputs = samples, *(tensor.to(weight) for tensor in (lr, sigma, places))
    weight, winners, norms = kernels.scan(
        weight,
        *inputs,
        grid.period,
        list(profile),
        distance.p,
        distance.masked,
        distance.angular,
        order,
    )
    if scale is not None:
        weight, norms = weight / scale, norms if distance.angular else norms / scale
    return weight, winners, reported(norms, distance)
