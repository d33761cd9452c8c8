"""The SVM's features as a linear operator, which never makes a standardized or float32 copy."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from som_torch import kernels
from som_torch.checks import check_finite
from som_torch.distributed import all_sum, from_first
from som_torch.kernels.reference import block_rows

SAMPLE_ROWS = 4000
DIRECTIONS = 512
# A bin that almost never fires would otherwise be scaled up into noise.
DEVIATION_FLOOR = 0.1


class DesignMatrix:
    """This process's rows of ``[(x - mean) / scale, constant]``, from float32 or float16 blocks.

    The blocks may be memory maps. They move to `device` if they fit there, and otherwise visit it
    one at a time on every pass.
    """

    def __init__(
        self, blocks: list[Tensor], standardize: bool, device: torch.device, group: Any
    ) -> None:
        self.device, self.group, self.features = device, group, blocks[0].shape[1]
        step = 128 * block_rows(self.features)
        self.blocks = [part for block in blocks for part in block.split(step)]
        size = sum(block.nbytes for block in blocks)
        if device.type == "cuda" and size < 0.6 * torch.cuda.mem_get_info(device)[0]:
            self.blocks = [block.to(device) for block in self.blocks]
        self.rows = sum(map(len, blocks))
        self.all_rows = int(all_sum(torch.tensor(self.rows, device=device), group))
        if not self.all_rows:
            raise ValueError("the training set is empty: it has 0 rows")

        # Centered features cannot stand in for a bias, so its penalty must be slight. With a
        # constant of 1, Caltech-101's many small classes lose 6 points.
        self.constant = self.features**0.5 if standardize else 1.0
        self.mean = torch.zeros(self.features, device=device)
        self.scale = torch.ones_like(self.mean)
        mean = self.combine(torch.ones(1, self.rows, device=device))[0, :-1] / self.all_rows
        if not mean.isfinite().all():
            self._name_bad_value()
        if standardize:
            squares = torch.zeros_like(mean)
            for rows in self._float_rows():
                squares += (rows - mean).square_().sum(0)
            variance = all_sum(squares, group) / self.all_rows
            scale = (variance + DEVIATION_FLOOR**2 * variance.median()).sqrt()
            self.mean, self.scale = mean, torch.where(scale > 1e-5 * mean.abs(), scale, 1)
        self.variances, self.axes = self._spectrum()

    def _visit(self) -> Iterator[Tensor]:
        return (block.to(self.device, non_blocking=True) for block in self.blocks)

    def _float_rows(self) -> Iterator[Tensor]:
        for block in self._visit():
            yield from (rows.float() for rows in block.split(block_rows(self.features, block)))

    def _name_bad_value(self) -> None:
        first = 0
        for rows in self._float_rows():
            check_finite("the features", rows, first_row=first)
            first += len(rows)
        raise ValueError("the features must be finite, and small enough to add up in float32")

    def unfold(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give the same scores on the raw features."""
        raw = weights[:, :-1] / self.scale
        return raw, self.constant * weights[:, -1] - (raw * self.mean).sum(1)

    def fold(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The inverse of `unfold`."""
        last = (bias + (weight * self.mean).sum(1)) / self.constant
        return torch.cat([weight * self.scale, last[:, None]], 1)

    def project(self, weights: Tensor) -> Tensor:
        """``weights @ X.T``, for this process's rows."""
        raw, bias = self.unfold(weights)
        return torch.cat([kernels.project(block, raw) for block in self._visit()], 1).add_(
            bias[:, None]
        )

    def combine(self, coefficients: Tensor) -> Tensor:
        """``coefficients @ X``, summed over all processes."""
        parts = coefficients.split([len(block) for block in self.blocks], 1)
        raw = torch.stack(list(map(kernels.combine, self._visit(), parts))).sum(0)
        bias = coefficients.sum(1, keepdim=True)
        result = torch.cat([(raw - bias * self.mean) / self.scale, self.constant * bias], 1)
        return all_sum(result, self.group)

    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """The leading eigenvalues and row eigenvectors of ``X.T @ X / rows``, from a sample."""
        stride = max(1, -(-self.rows // SAMPLE_ROWS))
        sample = torch.cat([block[::stride].to(self.device) for block in self.blocks]).float()
        sample = F.pad(sample.sub_(self.mean).div_(self.scale), (0, 1), value=self.constant)
        sample /= max(1, len(sample)) ** 0.5
        width = self.features + 1
        if width <= 2 * DIRECTIONS:
            variances, axes = torch.linalg.eigh((sample.T @ sample).cpu())
            variances, axes = variances.flip(0).to(self.device), axes.T.flip(0).to(self.device)
        else:
            sample = F.pad(sample, (0, 0, 0, max(0, DIRECTIONS - len(sample))))
            _, singular, axes = torch.svd_lowrank(sample, DIRECTIONS, niter=1)
            variances, axes = singular.square(), axes.T
        # Directions that the sample happens to miss are not as flat as they look.
        variances = variances.clamp_min(variances[0] * 1e-7)
        return from_first(variances, self.group), from_first(axes.contiguous(), self.group)

    def precondition(self, vectors: Tensor, stiffness: Tensor) -> Tensor:
        """Roughly ``(I + stiffness * X.T @ X / rows)^-1`` times each vector.

        Pooled features are so strongly correlated that plain L-BFGS stalls without this.
        """
        gains = 1 / (1 + stiffness * self.variances)
        # With every axis at hand there is no rest. Otherwise the gains may only be so far apart,
        # or the difference below would round to a direction that leads uphill.
        rest = gains[:, -1:] * (len(self.axes) <= self.features)
        gains = gains.maximum(rest * 1e-5)
        along = kernels.project(self.axes, vectors)
        return kernels.combine(self.axes, along * (gains - rest)) + rest * vectors
