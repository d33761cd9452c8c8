"""What a map returns for its input."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from som_torch import functional
from som_torch.kernels import is_plain, reference

OUTPUTS = ("winner", "prototype", "distance", "soft", "triangle", "threshold")


def prototypes(x: Tensor, weight: Tensor, winners: Tensor) -> Tensor:
    """The winners' weights, with a gradient that passes straight through to `x`."""
    # Reading a value costs nothing on the host, and there saves several passes over the batch.
    if is_plain(x) and len(x) and winners.min().item() >= 0:
        chosen = weight.index_select(0, winners)
    else:
        chosen = torch.where(winners[:, None] < 0, math.nan, weight[winners])
    if not x.is_floating_point():
        return chosen
    chosen = chosen.to(x.dtype)
    if functional.needs_no_gradient(x):
        return chosen
    x = torch.where(x.isfinite(), x, 0)
    return chosen + (x - x.detach())


def filters(weight: Tensor, distance: functional.Distance) -> Tensor:
    """What the threshold code multiplies by: the weights, at unit length on a cosine map."""
    return reference.directions(weight)[:, :-1].to(weight.dtype) if distance.angular else weight


def codes(
    output: str, x: Tensor, weight: Tensor, distance: functional.Distance, parameter: float
) -> Tensor:
    """The output with one value (for ``"threshold"``, two) for each unit."""
    no_gradient = functional.needs_no_gradient(x)
    # By blocks, the temporaries stay small: several times faster on a large batch.
    step = reference.block_rows(4 * len(weight), x)
    if torch.compiler.is_compiling() or len(x) <= step or (no_gradient and output == "distance"):
        return _codes(output, x, weight, distance, parameter)
    parts = (_codes(output, block, weight, distance, parameter) for block in x.split(step))
    if not no_gradient:
        return torch.cat(list(parts))
    first = next(parts)
    result = first.new_empty(len(x), first.shape[1])
    for block, part in zip(result.split(step), itertools.chain([first], parts), strict=True):
        block.copy_(part)
    return result


def _codes(
    output: str, x: Tensor, weight: Tensor, distance: functional.Distance, parameter: float
) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else weight.dtype
    if output == "threshold":
        usable = reference.usable_rows(x, distance.masked)[:, None]
        rows = torch.where(usable, functional.as_float(torch.where(x.isfinite(), x, 0)), math.nan)
        # A copy, because the update that follows must not change what backward reads.
        values = F.linear(rows, filters(weight.detach(), distance).to(rows.dtype, copy=True))
    else:
        # The other codes subtract distances from each other, which takes all their digits.
        rows = x if output == "distance" else x.to(reference.widest(x.device))
        values = functional.distances(rows, weight, distance)
    return reference.encode(output, values, parameter).to(dtype)
