"""Corrupting the inputs of a denoising auto-encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from som_torch import functional
from som_torch.checks import check_count, check_finite, check_images, check_number, check_pair
from som_torch.grid import Grid
from som_torch.kernels.reference import block_rows
from som_torch.neighborhood import NEIGHBORHOODS
from som_torch.patches import as_pixels, brightness
from som_torch.schedule import Schedule


def _uniform(shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return torch.rand(shape, generator=generator, device=device).to(like.device)


class SOMCorruption(nn.Module):
    """Keep only the pixels under a small map that is trained on each image's ink.

    For every ``(C, H, W)`` image of a batch, a map learns the (row, column) positions of the ink
    by the sequential rule. Each node then moves to the nearest ink pixel, and all other pixels
    become 0. A blank image stays blank. It corrupts in eval mode too, anew on every call.

    Args:
        grid: The map's side, or ``(rows, cols)``.
        threshold: Ink is any pixel whose brightness is above this; uint8 is read as 0 to 1.
        steps: Updates for each map; by default 10 a node, and at least 200.
        lr: The constant learning rate.
        sigma: ``(first, last)``, falling geometrically; by default half the long side to 0.3.

    >>> corrupted = SOMCorruption(grid=3)(torch.ones(2, 1, 28, 28))
    >>> corrupted.sum((1, 2, 3)).tolist()
    [9.0, 9.0]
    """

    def __init__(
        self,
        grid: int | Sequence[int] = 7,
        threshold: float = 0.0,
        steps: int | None = None,
        lr: float = 0.1,
        sigma: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        self.grid = Grid(check_pair("grid", grid))
        self.threshold = check_number("threshold", threshold)
        steps = max(200, 10 * self.grid.units) if steps is None else check_count("steps", steps)
        self.schedule = Schedule.geometric(steps, lr, sigma or (self.grid.radius, 0.3))

    def forward(
        self, images: Tensor, return_nodes: bool = False, generator: torch.Generator | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The corrupted images; with `return_nodes`, also each map for drawing.

        The nodes are ``(B, rows, cols, 2)``: (row, column) in pixels before the move onto ink,
        and NaN for a blank image.
        """
        check_images(images)
        check_finite("images", images)
        batch, _, height, width = images.shape
        step = block_rows(max(self.schedule.steps, height * width), images)
        results = [self._skeleton(part, generator) for part in images.detach().split(step)]
        kept, nodes = (torch.cat(parts) for parts in zip(*results, strict=True))
        corrupted = images * kept.view(batch, 1, height, width)
        return (corrupted, nodes.view(batch, *self.grid.shape, 2)) if return_nodes else corrupted

    def _skeleton(self, images: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """The flat mask of kept pixels, and the nodes."""
        ink = brightness(as_pixels(images)).flatten(1) > self.threshold
        counts = ink.sum(1, keepdim=True)
        most = max(1, int(counts.max())) if len(ink) else 1
        # Each image's ink pixels in order. Its first one fills the rest, and loses every tie.
        image, pixel = ink.nonzero(as_tuple=True)
        slots = torch.arange(len(pixel), device=ink.device) - (counts.cumsum(0) - counts)[image, 0]
        pixels = (
            ink.byte().argmax(1, keepdim=True).repeat(1, most).index_put_((image, slots), pixel)
        )
        points = torch.complex(
            (pixels // images.shape[3]).float(), (pixels % images.shape[3]).float()
        )

        def draw(count: int) -> Tensor:
            picks = _uniform((len(ink), count), ink, generator).mul_(counts).long()
            return torch.view_as_real(points.gather(1, picks.clamp_max_(most - 1)))

        gaussian = NEIGHBORHOODS["gaussian"]
        rates = self.schedule.at(torch.arange(self.schedule.steps, device=ink.device))
        start, samples = draw(self.grid.units), draw(self.schedule.steps)
        nodes = functional.scan(start, samples, *rates, self.grid, gaussian)[0]
        # With a rate of 0 the scan only searches: the ink is the map, and the nodes are samples.
        still = nodes.new_zeros(self.grid.units)
        ink_map = torch.view_as_real(points)
        closest = functional.scan(ink_map, nodes, still, still, Grid((most,)), gaussian)[1]
        kept = torch.zeros_like(ink).scatter_(1, pixels.gather(1, closest), True) & ink
        return kept, torch.where(counts[..., None] > 0, nodes, torch.nan)

    def extra_repr(self) -> str:
        return f"grid={self.grid.shape}, threshold={self.threshold}"


class MaskCorruption(nn.Module):
    """Set each value to 0 with probability `rate`, in eval mode too. The rest is not rescaled.

    >>> MaskCorruption(rate=1.0)(torch.ones(3)).tolist()
    [0.0, 0.0, 0.0]
    """

    def __init__(self, rate: float = 0.3) -> None:
        super().__init__()
        self.rate = check_number("rate", rate, most=1)

    def forward(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return x * (_uniform(x.shape, x, generator) >= self.rate)

    def extra_repr(self) -> str:
        return f"rate={self.rate}"
