"""One image, from its file to the pixels that a model sees."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from som_torch.checks import check_finite, check_images
from som_torch.patches import as_pixels, brightness

MAX_PIXELS = 80_000_000
FORMATS = "JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM"
EXTENSIONS = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".bmp",
    ".ppm",
    ".pgm",
}


@contextlib.contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Reads the header alone. Any failure, also in decoding later, names the file."""
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=FORMATS) as image:
            if math.prod(image.size) > MAX_PIXELS:
                raise ValueError(f"{too_large} ({image.width} x {image.height})")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"cannot read the image {path}: {too_large}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def decode(image: Any) -> Tensor:
    """A path or Pillow image as upright ``(3, H, W)`` uint8, with transparency shown as white."""
    if not isinstance(image, Image.Image):
        with open_image(image) as opened:
            return decode(opened)
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        # Pillow's own conversion clips these at 255 instead of scaling them.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its pixels must lie in 0..{top}, got {values.min()}..{values.max()}")
        image = Image.fromarray((np.rint(values * 255) if top == 1 else values >> 8).astype("u1"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def check_pixels(name: str, images: Tensor) -> None:
    if images.is_floating_point() and images.numel():
        check_finite(name, images)
        low, high = map(float, images.aminmax())
        if low < -1e-6 or high > 1 + 1e-6:
            raise ValueError(f"float pixels of {name} must lie in 0..1, got {low:g}..{high:g}")


def _like(pixels: Tensor, images: Tensor) -> Tensor:
    return pixels.mul(255).round_().byte() if images.dtype == torch.uint8 else pixels


def without_alpha(images: Tensor) -> Tensor:
    """Two or four channels end in alpha, which is laid over white."""
    if images.shape[1] not in (2, 4):
        return images
    pixels = as_pixels(images)
    return _like(pixels[:, :-1] * pixels[:, -1:] + (1 - pixels[:, -1:]), images)


class ImageFormat(NamedTuple):
    """Images are scaled to fit inside this size, in the top left corner, and padded with 0."""

    channels: int
    height: int
    width: int

    @property
    def values(self) -> int:
        return self.channels * self.height * self.width

    def fitted_size(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.height / height, self.width / width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def fit(self, images: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """A batch of equal images in this format, and the size of the part that is not padding."""
        check_images(images)
        images = without_alpha(images if images.dtype == torch.uint8 else images.float())
        if images.shape[1] not in (1, 3):
            raise ValueError(f"images must have 1 to 4 channels, got shape {tuple(images.shape)}")
        height, width = size = self.fitted_size(images.shape[2], images.shape[3])
        if size != images.shape[2:]:
            # Only the CPU resizes uint8.
            source = images.cpu() if images.dtype == torch.uint8 else images
            source = source.contiguous(memory_format=torch.channels_last)
            images = F.interpolate(source, size, mode="bilinear", antialias=True).to(images.device)
        if images.shape[1] > self.channels:
            images = _like(brightness(as_pixels(images)), images)
        images = images.expand(-1, self.channels, -1, -1)
        if size != self[1:]:
            images = F.pad(images, (0, self.width - width, 0, self.height - height))
        return images, size

    def batch(self, images: Any) -> tuple[Tensor, Tensor | None]:
        """A tensor, or a list of paths, Pillow images or tensors; with sizes if any is padded."""
        if isinstance(images, Tensor):
            check_pixels("images", images.detach())
            pixels, size = self.fit(images)
            return pixels, None if size == self[1:] else torch.tensor([size]).expand(len(pixels), 2)
        if not isinstance(images, list | tuple) or not images:
            raise TypeError(f"images must be a tensor or a list of images, got {images!r:.80}")
        tensors = (image if isinstance(image, Tensor) else decode(image) for image in images)
        parts, sizes = zip(*(self.batch(tensor[None]) for tensor in tensors), strict=True)
        whole = torch.tensor([self[1:]])
        pixels = torch.cat([as_pixels(part) for part in parts])
        return pixels, torch.cat([whole if size is None else size for size in sizes])


class View(NamedTuple):
    """A mirror image if `flip`, moved by some pixels, with the edge reflected into the gap."""

    flip: bool = False
    down: int = 0
    right: int = 0


def apply_view(images: Tensor, sizes: Tensor | None, view: View) -> Tensor:
    for axis, shift, flip in ((2, view.down, False), (3, view.right, view.flip)):
        if not (shift or flip):
            continue
        positions = torch.arange(images.shape[axis], device=images.device)
        last = (
            images.shape[axis] if sizes is None else sizes[:, axis - 2, None].to(images.device)
        ) - 1
        source = (last - (last - (positions - shift).abs()).abs()).clamp_min(0)
        source = torch.where(positions <= last, last - source if flip else source, positions)
        source = source.view(-1, 1, len(positions), 1)
        images = images.gather(axis, (source if axis == 2 else source.mT).expand_as(images))
    return images
