"""Decorrelating features."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from som_torch.checks import check_count, check_finite, check_number, check_option
from som_torch.inputs import as_rows, as_tensor
from som_torch.kernels.reference import block_rows, widest
from som_torch.precision import FullPrecision
from som_torch.source import batch_rows, batches_of


class Whiten(FullPrecision):
    """``(x - mean) @ matrix.T`` over the last axis, with unit covariance once fitted.

    Each principal direction is divided by ``sqrt(variance + eps)``; one in which the data does not
    vary at all is dropped. ``"zca"`` rotates the result back, so that a patch still looks like
    one. ``"pca"`` keeps the leading `components`, in order. Before `fit` it changes no values.

    >>> x = torch.randn(5000, 3) @ torch.tensor([[2.0, 1, 0], [0, 1, 0], [0, 1, 3]])
    >>> torch.allclose(Whiten(3).fit(x)(x).T.cov(), torch.eye(3), atol=1e-3)
    True
    """

    mean: Tensor
    matrix: Tensor

    def __init__(
        self,
        in_features: int,
        method: str = "zca",
        eps: float = 1e-5,
        components: int | None = None,
    ) -> None:
        super().__init__()
        check_option("method", method, ("zca", "pca"))
        self.in_features = check_count("in_features", in_features)
        self.out_features = (
            in_features if components is None else check_count("components", components)
        )
        if self.out_features > in_features:
            raise ValueError(f"components must be at most {in_features}, got {components}")
        if method == "zca" and self.out_features != in_features:
            raise ValueError(f"only method='pca' can reduce to components={components}")
        self.method, self.eps = method, check_number("eps", eps)
        self.register_buffer("mean", torch.zeros(in_features))
        self.register_buffer("matrix", torch.eye(self.out_features, in_features))

    @torch.no_grad()
    def fit(self, x: Any) -> Self:
        """Fit in one pass over ``(..., in_features)`` values or any iterable of such batches."""
        device, wide = self.mean.device, widest(self.mean.device)
        count, mean = 0, torch.zeros_like(self.mean, dtype=wide)
        scatter = mean.new_zeros(self.in_features, self.in_features)
        batches = batches_of(x)
        for batch in [as_tensor(x)] if batches is None else batches:
            for rows in batch_rows(batch, self.in_features).split(
                block_rows(self.in_features, self.mean)
            ):
                if not len(rows):
                    continue
                check_finite("x", rows, first_row=count)
                # Merging centered blocks (Chan et al.) stays accurate at any offset.
                rows = rows.to(wide).to(device)
                own_mean = rows.mean(0)
                centered, shift, total = rows - own_mean, own_mean - mean, count + len(rows)
                scatter += centered.T @ centered + shift.outer(shift) * (count * len(rows) / total)
                mean, count = mean + shift * (len(rows) / total), total
        if not count:
            raise ValueError("the training set is empty: it has 0 rows")

        variances, axes = (part.flip(-1) for part in torch.linalg.eigh(scatter.cpu() / count))
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        # Variance below this is the rounding of the inputs, which must not be amplified.
        noise = (variances[0] + mean.square().max().cpu() / 100) * 1e-12
        gains = torch.where(variances > noise, (variances + self.eps).rsqrt(), 0)
        matrix = (axes * gains).T[: self.out_features]
        self.matrix.copy_(axes @ matrix if self.method == "zca" else matrix)
        self.mean.copy_(mean)
        return self

    def forward(self, x: Tensor) -> Tensor:
        centered = as_rows(x, self.in_features) - self.mean
        with torch.autocast(x.device.type, enabled=False):
            result = F.linear(centered, self.matrix.to(centered.dtype))
        result = result.reshape(*x.shape[:-1], self.out_features)
        return result.to(x.dtype) if x.is_floating_point() else result

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.method!r}, eps={self.eps}, components={self.out_features}"
        )
