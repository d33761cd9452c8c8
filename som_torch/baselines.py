"""The patch paper's handcrafted features, as batched modules.

Each maps ``(B, C, H, W)`` images to ``(B, features)``. For a padded batch, `sizes` holds every
image's own ``(height, width)``.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from som_torch.checks import check_count, check_images
from som_torch.kernels.reference import block_rows
from som_torch.patches import as_pixels, brightness, check_sizes
from som_torch.pooling import PyramidHistogram


def _pixels(images: Tensor, gray: bool) -> Tensor:
    return brightness(as_pixels(images)) if gray else as_pixels(images)


def _by_blocks(
    features: Callable[[Tensor, Tensor | None], Tensor], images: Tensor, sizes: Tensor | None
) -> Tensor:
    """Small temporaries stay in the cache: several times faster on a large batch."""
    check_images(images)
    sizes = None if sizes is None else check_sizes(sizes, images)
    step = block_rows(4 * math.prod(images.shape[1:]), images)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or len(images) <= step:
        return features(images, sizes)
    blocks = (slice(start, start + step) for start in range(0, len(images), step))
    return torch.cat([features(images[b], None if sizes is None else sizes[b]) for b in blocks])


class Icon(nn.Module):
    """The pixels of the image, scaled to `size` x `size` by linear interpolation.

    >>> Icon(8)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 192])
    """

    def __init__(self, size: int = 8, gray: bool = False) -> None:
        super().__init__()
        self.size, self.gray = check_count("icon size", size), gray

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        check_images(images)
        pixels = _pixels(images, self.gray)
        if sizes is None:
            return self._shrink(pixels)
        shapes, which = check_sizes(sizes, images).unique(dim=0, return_inverse=True)
        icons = pixels.new_empty(len(pixels), pixels.shape[1] * self.size**2)
        for index, (height, width) in enumerate(shapes.tolist()):
            icons[which == index] = self._shrink(pixels[which == index, :, :height, :width])
        return icons

    def _shrink(self, pixels: Tensor) -> Tensor:
        return F.interpolate(pixels, self.size, mode="bilinear", antialias=True).flatten(1)


class PHOG(nn.Module):
    """A pyramid of histograms of gradient orientations, weighted by the gradients' magnitudes.

    Gradients are central differences at the inner pixels, and `bins` cover 0 to 180 degrees. Each
    channel has its own pyramid, unless `gray` merges them. A cell with any gradient sums to 1.

    >>> PHOG(bins=10, levels=3)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 630])
    """

    def __init__(self, bins: int = 10, levels: int = 3, gray: bool = False) -> None:
        super().__init__()
        self.bins, self.gray = check_count("bins", bins), gray
        self.pyramid = PyramidHistogram(bins, levels)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        return _by_blocks(self._features, images, sizes)

    def _features(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        pixels = _pixels(images, self.gray).float()
        batch, channels = pixels.shape[:2]
        down = (pixels[..., 2:, 1:-1] - pixels[..., :-2, 1:-1]).flatten(0, 1)
        across = (pixels[..., 1:-1, 2:] - pixels[..., 1:-1, :-2]).flatten(0, 1)
        # The nudge puts exact horizontals and verticals in one bin on every device.
        turns = torch.atan2(down, across).nan_to_num_().mul_(self.bins / math.pi)
        bins = turns.add_(self.bins + 1e-4).long() % self.bins
        inner = None if sizes is None else sizes.repeat_interleave(channels, 0) - 2
        features = self.pyramid.weighted(bins, torch.hypot(down, across), inner)
        return features.reshape(batch, channels * features.shape[1])


class ColorHistogram(nn.Module):
    """A pyramid of joint histograms of the pixels, with `bins` equal steps on each channel.

    >>> ColorHistogram(bins=4, levels=2)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 320])
    """

    def __init__(self, bins: int = 4, levels: int = 2, channels: int = 3) -> None:
        super().__init__()
        self.bins, self.channels = check_count("bins", bins), check_count("channels", channels)
        self.pyramid = PyramidHistogram(bins**channels, levels)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        return _by_blocks(self._features, images, sizes)

    def _features(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        pixels = as_pixels(images)
        if pixels.shape[1] != self.channels:
            raise ValueError(f"images must have {self.channels} channels, got {pixels.shape[1]}")
        steps = (pixels * self.bins).long().clamp_(0, self.bins - 1)
        places = self.bins ** torch.arange(self.channels, device=steps.device).flip(0)
        colors = torch.where(pixels.sum(1).isfinite(), (steps * places[:, None, None]).sum(1), -1)
        return self.pyramid(colors, sizes)
