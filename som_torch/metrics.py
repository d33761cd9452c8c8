"""A map's two errors as torchmetrics metrics, which add up over batches and processes."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from som_torch.som import SOM


class _Reference:
    """Keeps the map out of the metric's `state_dict`, and a clone measuring the live map."""

    def __init__(self, som: SOM) -> None:
        self.som = som

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Reference":
        # In a copy of a whole model, the map has been copied too.
        return _Reference(memo.get(id(self.som), self.som))


class _MapError(Metric):
    higher_is_better = False
    is_differentiable = False
    full_state_update = False
    mean_of: str
    total: Tensor
    count: Tensor

    def __init__(self, som: SOM, **options: Any) -> None:
        super().__init__(**options)
        self._map = _Reference(som)
        self.add_state("total", torch.zeros((), device=som.weight.device), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros_like(self.total).long(), dist_reduce_fx="sum")
        self.to(som.weight.device)

    def update(self, x: Tensor) -> None:
        """Add a batch of ``(..., in_features)`` inputs."""
        som = self._map.som
        if rows := x.numel() // som.in_features:
            self.total += getattr(som, self.mean_of)(x) * rows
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
