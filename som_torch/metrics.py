"""A map's two errors as torchmetrics metrics, which add up over batches and processes."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from som_torch.som import SOM


class _MapError(Metric):
    higher_is_better = False
    is_differentiable = False
    full_state_update = False
    mean_of: str
    total: Tensor
    count: Tensor

    def __init__(self, som: SOM, **options: Any) -> None:
        super().__init__(**options)
        # Not a submodule: the map belongs to its model's state_dict, not to the metric's.
        self._error = getattr(som, self.mean_of)
        self._features = som.in_features
        self.add_state("total", torch.zeros((), device=som.weight.device), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros_like(self.total).long(), dist_reduce_fx="sum")
        self.to(som.weight.device)

    def update(self, x: Tensor) -> None:
        """Add a batch of ``(..., in_features)`` inputs."""
        if rows := x.numel() // self._features:
            self.total += self._error(x) * rows
            self.count += rows

    def compute(self) -> Tensor:
        """The mean over all rows so far."""
        return self.total / self.count


class QuantizationError(_MapError):
    """`SOM.quantization_error` of `som` over all batches. Options are those of `Metric`."""

    mean_of = "quantization_error"


class TopographicError(_MapError):
    """`SOM.topographic_error` of `som` over all batches. Options are those of `Metric`."""

    mean_of = "topographic_error"
