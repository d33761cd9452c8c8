"""Starting weights, from a sample of the training rows."""

from typing import Any

import torch
from torch import Tensor

from som_torch.checks import check_finite, check_option
from som_torch.grid import Grid
from som_torch.inputs import as_tensor
from som_torch.kernels.reference import power_of_two, widest
from som_torch.source import Block, random_order


def starting_weights(
    init: Any, sample: Block, weight: Tensor, grid: Grid, generator: torch.Generator | None
) -> Tensor:
    """Weights like `weight` for an `init` of None, a name in `STARTS`, or the values to use."""
    if init is None:
        return weight.clone()
    if not isinstance(init, str):
        given = as_tensor(init, "init").detach()
        if given.shape not in (weight.shape, (*grid.shape, weight.shape[1])):
            raise ValueError(
                f"init must have shape {tuple(weight.shape)}, got {tuple(given.shape)}"
            )
        check_finite("init", given)
        return given.reshape(weight.shape).to(weight, copy=True)
    check_option("init", init, STARTS)
    rows = sample.rows.to(widest(weight.device))
    shares = torch.ones_like(rows[:, 0]) if sample.weights is None else sample.weights
    if rows.sum().isnan():
        mean = (rows * shares[:, None]).nansum(0) / (shares @ rows.isfinite().to(rows.dtype))
        rows = torch.where(rows.isnan(), mean.nan_to_num(), rows)
    return STARTS[init](rows, shares / shares.sum(), grid, generator).to(weight)


def _pca(rows: Tensor, shares: Tensor, grid: Grid, _: torch.Generator | None) -> Tensor:
    """A sheet through the mean, with the long side along the first component."""
    mean = shares @ rows
    centered = (rows - mean).mul_(shares.sqrt()[:, None])
    scale = power_of_two(torch.linalg.vector_norm(centered, torch.inf))
    axes = _principal_axes(centered.mul_(scale).float()).to(rows.dtype) / scale

    positions = grid.positions(rows.device)
    if grid.cols >= grid.rows:
        positions = positions.flip(1)
    positions = positions - positions.mean(0)
    positions = positions / positions.abs().amax(0).clamp_min(0.5)
    # The corners of a tilted sheet can stick out of the data's range.
    return (mean + positions[:, : len(axes)] @ axes).clamp(rows.amin(0), rows.amax(0))


def _principal_axes(centered: Tensor) -> Tensor:
    """The two leading components times their deviations, by subspace iteration."""
    widest_columns = centered.square().sum(0).argsort(descending=True, stable=True)[:10]
    image = centered[:, widest_columns]
    # With ten features or fewer the first basis is complete, and the result exact.
    for _ in range(1 if centered.shape[1] <= 10 else 4):
        basis = torch.linalg.qr(centered.T @ image).Q
        image = centered @ basis
    variances, rotation = torch.linalg.eigh((image.T @ image).cpu())
    leading = (rotation * variances.clamp_min(0).sqrt()).flip(1)[:, :2]
    axes = (basis @ leading.to(basis.device)).T
    return axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()


def _sample(rows: Tensor, _: Tensor, grid: Grid, generator: torch.Generator | None) -> Tensor:
    """Distinct rows, as long as there are enough."""
    return rows[random_order(max(len(rows), grid.units), generator)[: grid.units] % len(rows)]


def _uniform(rows: Tensor, _: Tensor, grid: Grid, generator: torch.Generator | None) -> Tensor:
    """Uniform between each feature's least and greatest value."""
    device = None if generator is None else generator.device
    draws = torch.rand(grid.units, rows.shape[1], generator=generator, device=device)
    return torch.lerp(rows.amin(0), rows.amax(0), draws.to(rows))


STARTS = {"pca": _pca, "sample": _sample, "uniform": _uniform}
