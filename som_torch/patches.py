"""Cutting images into patches, and normalizing them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from som_torch.checks import check_count, check_images, check_number, check_pair
from som_torch.kernels import reference

# ITU-R BT.601 luma.
_LUMA = 0.299, 0.587, 0.114


def as_pixels(images: Tensor) -> Tensor:
    """Floating-point images as they are, and uint8 ones as 0 to 1."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def brightness(pixels: Tensor) -> Tensor:
    """``(B, C, ...)`` to ``(B, 1, ...)``: the luma of three channels, or the mean of any others."""
    if pixels.shape[1] != 3:
        return pixels.mean(1, keepdim=True)
    red, green, blue = pixels.split(1, 1)
    # Written from green so that equal channels give exactly their value.
    return green + _LUMA[0] * (red - green) + _LUMA[2] * (blue - green)


def check_sizes(sizes: Tensor, images: Tensor) -> Tensor:
    """`sizes` as a tensor of each image's own ``(height, width)`` in a padded batch."""
    sizes = torch.as_tensor(sizes)
    if sizes.shape != (len(images), 2) or sizes.is_floating_point():
        raise ValueError(
            f"sizes must be integers of shape ({len(images)}, 2), got {tuple(sizes.shape)}"
        )
    wrong = ((sizes < 1) | (sizes > sizes.new_tensor(images.shape[2:]))).any(1)
    if wrong.any():
        raise ValueError(
            f"sizes must lie within the images' {tuple(images.shape[2:])}, "
            f"got {tuple(sizes[wrong][0].tolist())}"
        )
    return sizes.long()


class PatchExtractor(nn.Module):
    """``(B, C, H, W)`` images to ``(B, H', W', C * size * size)`` patches, ordered as `F.unfold`.

    uint8 is read as 0 to 1. `size` and `stride` are integers or ``(rows, cols)``. With `gray`,
    the channels are first merged into one.

    >>> PatchExtractor(4)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 29, 29, 48])
    """

    def __init__(
        self, size: int | Sequence[int], stride: int | Sequence[int] = 1, gray: bool = False
    ) -> None:
        super().__init__()
        self.size = check_pair("patch size", size)
        self.stride = check_pair("patch stride", stride)
        self.gray = gray

    def features(self, channels: int) -> int:
        """The length of a patch from images with this many channels."""
        return (1 if self.gray else channels) * math.prod(self.size)

    def grid_shape(self, height: int, width: int) -> tuple[int, int]:
        """``(H', W')`` for images of this size."""
        if height < self.size[0] or width < self.size[1]:
            raise ValueError(
                f"the {self.size[0]} x {self.size[1]} patch is larger than the "
                f"{height} x {width} image"
            )
        return (
            (height - self.size[0]) // self.stride[0] + 1,
            (width - self.size[1]) // self.stride[1] + 1,
        )

    def grid_shapes(self, images: Tensor, sizes: Tensor) -> Tensor:
        """``(B, 2)``: `grid_shape` for each image of a padded batch."""
        sizes = check_sizes(sizes, images)
        for axis in range(2 if len(sizes) else 0):
            self.grid_shape(*sizes[sizes[:, axis].argmin()].tolist())
        return (sizes - sizes.new_tensor(self.size)) // sizes.new_tensor(self.stride) + 1

    def pixels(self, images: Tensor) -> Tensor:
        """The values that patches are cut from."""
        return brightness(as_pixels(images)) if self.gray else as_pixels(images)

    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        self.grid_shape(images.shape[2], images.shape[3])
        return reference.unfold(self.pixels(images), self.size, self.stride)

    def sample(
        self,
        images: Tensor,
        count: int,
        sizes: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """``(count, features)`` random patches, drawn with replacement and without unfolding.

        Every image is equally likely. With `sizes`, no patch touches the padding.
        """
        check_images(images)
        if not len(images):
            raise ValueError("cannot sample patches from an empty set of images")
        shape = torch.tensor(self.grid_shape(images.shape[2], images.shape[3]))
        device = None if generator is None else generator.device
        draws = torch.randint(
            1 << 62, (check_count("count", count, 0), 3), generator=generator, device=device
        ).cpu()
        chosen = draws[:, 0] % len(images)
        shapes = shape if sizes is None else self.grid_shapes(images, sizes).cpu()[chosen]
        rows, cols = (draws[:, 1:] % shapes).T
        windows = images.unfold(2, self.size[0], self.stride[0])
        windows = windows.unfold(3, self.size[1], self.stride[1]).permute(0, 2, 3, 1, 4, 5)
        return self.pixels(windows[chosen, rows, cols]).flatten(1)

    def extra_repr(self) -> str:
        return f"size={self.size}, stride={self.stride}, gray={self.gray}"


class PatchNorm(nn.Module):
    """Brightness and contrast normalization over the last axis.

    ``z = (b - mean) / sqrt(variance + eps)``, with the population variance, and 0 for a flat
    patch. With `clip`, the patch paper's ``clip(z + 0.5, 0, 1)``.

    >>> PatchNorm()(torch.tensor([[0.2, 0.4], [0.3, 0.3]])).tolist()
    [[0.0, 1.0], [0.5, 0.5]]
    """

    def __init__(self, eps: float = 0.0, clip: bool = True) -> None:
        super().__init__()
        self.eps = check_number("eps", eps)
        self.clip = clip

    @property
    def coefficients(self) -> list[float]:
        """eps, shift and the two bounds, as the kernels take them."""
        return [self.eps, 0.5, 0.0, 1.0] if self.clip else [self.eps, 0.0, -math.inf, math.inf]

    def forward(self, patches: Tensor) -> Tensor:
        values = patches.to(torch.promote_types(patches.dtype, torch.float32))
        result = reference.normalize(values, self.coefficients)
        return result.to(patches.dtype) if patches.is_floating_point() else result

    def extra_repr(self) -> str:
        return f"eps={self.eps}, clip={self.clip}"
