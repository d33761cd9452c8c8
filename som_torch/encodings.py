"""What a map returns for its input."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from som_torch import functional
from som_torch.checks import all_finite
from som_torch.kernels import is_plain, reference

OUTPUTS = ("winner", "prototype", "distance", "soft", "triangle", "threshold")


def _known_finite(x: Tensor) -> bool:
    return is_plain(x) and all_finite(x.detach())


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
    if not _known_finite(x):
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
        result = _codes(output, x, weight, distance, parameter)
        # softmax and relu save their results for backward, and the caller may write to this one.
        return result.clone() if result.requires_grad and output != "distance" else result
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
        return reference.encode(output, _products(x, weight, distance), parameter).to(dtype)
    if output == "distance":
        return functional.distances(x, weight, distance).to(dtype)

    def in_float64(rows: Tensor) -> Tensor:
        table = functional.distances(rows.to(reference.widest(x.device)), weight, distance)
        return reference.encode(output, table, parameter).to(dtype)

    if not is_plain(x):
        return in_float64(x)
    table = functional.distances(x, weight, distance)
    far = _cancelling_rows(output, table.detach(), parameter)
    if not len(far):
        return reference.encode(output, table, parameter).to(dtype)
    result = reference.encode(output, table.index_fill(0, far, 1), parameter).to(dtype)
    return result.index_copy(0, far, in_float64(x[far]))


def _cancelling_rows(output: str, table: Tensor, temperature: float) -> Tensor:
    """Soft and triangle codes subtract distances, and for these rows float32 is too short."""
    if table.dtype == torch.float64:
        return table.new_empty(0, dtype=torch.int64)
    if output == "triangle":
        # A largest code below 3% of the mean would be off by more than 1e-5 of itself.
        margin = (0.97 * table.mean(1) - table.amin(1)).nan_to_num_(0, 0)
    else:
        # So would the softmax of exponents beyond 8 squared. Extreme ones leave float32's range.
        margin = (8 * math.sqrt(temperature) if 1e-30 < temperature < 1e30 else 0) - table.amin(1)
    return (margin <= 0).nonzero()[:, 0]


def _products(x: Tensor, weight: Tensor, distance: functional.Distance) -> Tensor:
    rows = functional.as_float(x)
    if not _known_finite(rows):
        usable = reference.usable_rows(rows, distance.masked)[:, None]
        rows = torch.where(usable, torch.where(rows.isfinite(), rows, 0), math.nan)
    # A copy, because the update that follows must not change what backward reads.
    copy = not functional.needs_no_gradient(x)
    return F.linear(rows, filters(weight.detach(), distance).to(rows.dtype, copy=copy))
