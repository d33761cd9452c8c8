"""The gradient of the kernels' Euclidean distances, in one matrix product."""

from typing import Any

import torch
from torch import Tensor

from som_torch import kernels
from som_torch.kernels import reference

# A row this much nearer to a unit than to the map's center loses 2 to 3 of float32's digits.
CANCELLATION = 256


class EuclideanDistances(torch.autograd.Function):
    """`reference.distances` at p = 2, for a device whose values can be read without waiting."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, masked: bool) -> Tensor:
        table = kernels.distances(x, weight, 2.0, masked)
        center = reference.center_of(weight)
        # The constant keeps the slopes of tiny data within float32.
        extent = torch.linalg.vector_norm(x - center, dim=1).add_(1e-20)
        # Not so for a row with no winner, or very near a unit: then backward works in float64.
        ctx.regular, ctx.masked = bool((table.amin(1) * CANCELLATION > extent).all()), masked
        slopes = (
            table.reciprocal() if ctx.regular else table.double().reciprocal().nan_to_num_(0, 0)
        )
        ctx.save_for_backward(x, weight, center.to(slopes.dtype), slopes)
        return table

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        x, weight, center, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # a higher derivative will follow
            table = reference.distances(x, weight, 2, ctx.masked)
            return torch.autograd.grad(table, x, upstream, create_graph=True)[0], None, None
        shares = upstream * slopes
        with torch.autocast("cpu", enabled=False):
            gradient = (x - center) * shares.sum(1, keepdim=True) - shares @ (weight - center)
        if not ctx.regular:
            present = x.isfinite() & reference.usable_rows(x, ctx.masked)[:, None]
            gradient = torch.where(present, gradient, 0)
        return gradient.to(x.dtype), None, None
