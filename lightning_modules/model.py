"""The networks that the jobs train, from an image to its class scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.data.images import ImageFormat, View, apply_view
from som_torch import GridPool, PatchEncoder, PowerNorm, Whiten
from som_torch.kernels.reference import block_rows
from som_torch.patches import as_pixels


class TwoLevels(nn.Module):
    """A map over patches of another map's pooled, reduced responses."""

    def __init__(
        self, lower: PatchEncoder, power: float, reduce: Whiten, upper: PatchEncoder
    ) -> None:
        super().__init__()
        if not isinstance(lower.pool, GridPool):
            raise ValueError("stack.lower.pyramid.grid must be set: the upper map needs a grid")
        self.side = math.isqrt(lower.pool.windows)
        self.lower, self.power, self.reduce, self.upper = lower, PowerNorm(power), reduce, upper

    def responses(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        """``(B, side, side, codes)``"""
        return self.power(self.lower(images, sizes)).unflatten(1, (self.side, self.side, -1))

    def reduced(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        """The responses as images with a few channels."""
        step = block_rows(self.lower.out_features, images)
        parts = [
            self.reduce(
                self.responses(part, None if sizes is None else sizes[index * step :][:step])
            )
            for index, part in enumerate(images.split(step))
        ]
        return torch.cat(parts).permute(0, 3, 1, 2)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        return self.upper(self.reduced(images, sizes))


class JoinedFeatures(nn.Module):
    """The power-normalized features of several extractors, side by side."""

    def __init__(self, branches: Sequence[nn.Module], power: float) -> None:
        super().__init__()
        self.branches, self.power = nn.ModuleList(branches), PowerNorm(power)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        return self.power(torch.cat([branch(images, sizes) for branch in self.branches], 1))


class ImageClassifier(nn.Module):
    """Images to ``(B, classes)`` scores, with all of a run's preprocessing.

    The input is a ``(B, C, H, W)`` tensor (uint8, or floats in 0 to 1) of any size and channel
    count, or a list of file paths, Pillow images or ``(C, H, W)`` tensors.

    Attributes:
        classes: The class names, in the order of the scores.
        format: The channels and size that images are brought to.
        features: The feature extractor. For an auto-encoder run it is the stack: a plain
            `nn.Sequential` that takes floats in 0 to 1.
        head: The `nn.Linear` on top.
    """

    def __init__(
        self,
        image_format: ImageFormat,
        classes: list[str],
        features: nn.Module,
        width: int,
        views: Sequence[View],
        min_size: Sequence[int] = (1, 1),
    ) -> None:
        super().__init__()
        self.min_size = tuple(min_size)
        self.format, self.classes, self.views = image_format, classes, views
        self.features, self.head = features, nn.Linear(width, len(classes))

    @property
    def batch_size(self) -> int:
        """How many images to pass at once for speed in little memory."""
        values = max(self.head.in_features, self.format.values)
        return min(8192, 2 * block_rows(values, self.head.weight) + 64)

    def roomy(self, sizes: Tensor | None) -> Tensor | None:
        """An image too thin for the patches and the pooling takes in the padding that it needs."""
        return None if sizes is None else torch.maximum(sizes, sizes.new_tensor(self.min_size))

    def encode(self, images: Tensor, sizes: Tensor | None, views: Sequence[View]) -> Tensor:
        """``(B, views, features)`` for images that are already in `format`."""
        device, sizes = self.head.weight.device, self.roomy(sizes)
        seen = [apply_view(images.to(device), sizes, view) for view in views]
        if isinstance(self.features, nn.Sequential):
            return torch.stack([self.features(as_pixels(one)) for one in seen], 1)
        return torch.stack([self.features(one, sizes) for one in seen], 1)

    def embed(self, images: Any, sizes: Tensor | None = None) -> Tensor:
        """``(B, features)``: what `head` sees. `sizes` is for a batch already in `format`."""
        if sizes is None:
            images, sizes = self.format.batch(images)
        # The head is linear, so the mean over views gives the mean of their scores.
        return self.encode(images, sizes, self.views).mean(1)

    def forward(self, images: Any, sizes: Tensor | None = None) -> Tensor:
        return self.head(self.embed(images, sizes))

    @torch.no_grad()
    def predict(self, images: Any) -> list[str]:
        """The class name for each image."""
        step = self.batch_size
        batches = (images[start : start + step] for start in range(0, len(images), step))
        return [
            self.classes[index] for batch in batches for index in self(batch).argmax(1).tolist()
        ]
