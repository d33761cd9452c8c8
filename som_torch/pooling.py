"""Pooling a grid of winners or codes over regions of the image."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from som_torch.checks import check_count, check_number, check_option, check_pair
from som_torch.kernels import reference

MAX_LEVELS = 12


class RegionPool(nn.Module):
    """What the pooling layers share: square grids of windows over equal divisions of each side.

    Input is ``(B, H, W)`` integer winners, read as one-hot, or ``(B, H, W, F)`` codes, where F is
    the number of units or a multiple of it. Position i of n lies in division
    ``i * divisions // n``, so divisions differ by at most one row and never overlap.

    `group` merges that many neighboring units into one feature (the last group may be smaller).
    For a 2-D map, `units` and `group` are ``(rows, cols)``.
    """

    def __init__(
        self,
        units: int | Sequence[int],
        group: int | Sequence[int],
        reduce: str,
        divisions: int,
        grids: list[list[tuple[int, int]]],
    ) -> None:
        super().__init__()
        if isinstance(units, Sequence):
            self.shape, self.group = check_pair("units", units), check_pair("group", group)
        else:
            self.shape = 1, check_count("units", units)
            self.group = 1, check_count("group", group)
        if any(size > side for size, side in zip(self.group, self.shape, strict=True)):
            raise ValueError(f"group must be at most units={units}, got {group}")
        self.units, self.reduce, self.divisions = math.prod(self.shape), reduce, divisions
        # Cells are the pieces between window edges: kernels pool into them, windows merge them.
        edges = sorted({edge for grid in grids for window in grid for edge in window})
        self.side = len(edges) - 1
        self.windows = sum(len(grid) ** 2 for grid in grids)
        self._edges = edges
        self._grids = [[(edges.index(a), edges.index(b)) for a, b in grid] for grid in grids]

    def out_features(self, per_unit: int = 1) -> int:
        """The length of the output for codes with this many values a unit."""
        bins = math.prod(
            -(-side // size) for side, size in zip(self.shape, self.group, strict=True)
        )
        return per_unit * bins * self.windows

    def check_grid(self, height: int, width: int) -> None:
        """Raise if a grid of this many patches is too small to divide."""
        if min(height, width) < self.divisions:
            raise ValueError(
                f"the {self._describe()} is finer than the {height} x {width} grid of patches: "
                f"it divides each side into {self.divisions}"
            )

    def _describe(self) -> str:
        return "pooling grid"

    def cells(
        self, batch: int, shape: Sequence[int], sizes: Tensor | None, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The cell of every row and of every column, ``(B, H)`` and ``(B, W)``; -1 for none."""
        self.check_grid(*shape)
        if sizes is not None and len(sizes):
            self.check_grid(*sizes.amin(0).tolist())
        result = []
        for axis, length in enumerate(shape):
            own = length if sizes is None else sizes[:, axis, None].to(device)
            division = torch.arange(length, device=device) * self.divisions // own
            cell = sum([division >= edge for edge in self._edges[1:]], torch.zeros_like(division))
            result.append(torch.where(cell < self.side, cell, -1).expand(batch, length))
        return result[0], result[1]

    def forward(self, x: Tensor, sizes: Tensor | None = None) -> Tensor:
        """`sizes` holds each image's own ``(H, W)`` in a padded batch. Winner -1 gives NaN."""
        is_codes = x.is_floating_point()
        if x.dim() != 3 + is_codes or (is_codes and x.shape[3] % self.units):
            raise ValueError(
                f"expected (B, H, W) integer winners or (B, H, W, {self.units}) codes, "
                f"got {x.dtype} of shape {tuple(x.shape)}"
            )
        cells = self.cells(x.shape[0], x.shape[1:3], sizes, x.device)
        if not is_codes:
            counts = reference.count_cells(x.long(), *cells, self.side, self.units)
            return self.from_counts(counts, *cells)
        values = x.to(torch.promote_types(x.dtype, torch.float32))
        pooled = reference.pool_cells(values, *cells, self.side, self.reduce == "max")
        return self.from_cells(pooled, *cells).to(x.dtype)

    def weighted(self, winners: Tensor, votes: Tensor, sizes: Tensor | None = None) -> Tensor:
        """Like `forward` on winners, each of which casts its own number of `votes`."""
        cells = self.cells(winners.shape[0], winners.shape[1:], sizes, winners.device)
        counts = reference.count_cells(winners, *cells, self.side, self.units, votes)
        return self.from_counts(counts, *cells)

    def from_counts(self, counts: Tensor, row_cells: Tensor, col_cells: Tensor) -> Tensor:
        """The output, from each cell's votes and, last, its patches that had no winner."""
        votes = counts[..., :-1].clamp_max(1) if self.reduce == "max" else counts[..., :-1]
        votes = votes + torch.where(counts[..., -1:] > 0, math.nan, 0.0)
        return self.from_cells(votes, row_cells, col_cells)

    def from_cells(self, pooled: Tensor, row_cells: Tensor, col_cells: Tensor) -> Tensor:
        """The output, from the ``(B, side * side, F)`` sums or maxima of the cells."""
        windows = self._windows(pooled.unflatten(1, (self.side, self.side)))
        if self.group != (1, 1):
            windows = self._merge_units(windows)
        if self.reduce == "share":
            totals = windows.sum(2, keepdim=True)
            windows = windows / torch.where(totals == 0, 1, totals)
        elif self.reduce == "mean":
            ids = torch.arange(self.side, device=pooled.device)
            heights, widths = ((c[..., None] == ids).sum(1) for c in (row_cells, col_cells))
            windows = windows / self._windows((heights[:, :, None] * widths[:, None])[..., None])
        return windows.flatten(1)

    def _merge(self, values: Tensor, axis: int) -> Tensor:
        return values.amax(axis) if self.reduce == "max" else values.sum(axis)

    def _windows(self, cells: Tensor) -> Tensor:
        """``(B, side, side, F)`` to ``(B, windows, F)``."""
        results = []
        for grid in self._grids:
            merged = cells
            is_cells = grid == [(cell, cell + 1) for cell in range(self.side)]
            for axis in () if is_cells else (1, 2):
                parts = [merged.narrow(axis, start, stop - start) for start, stop in grid]
                merged = torch.stack([self._merge(part, axis) for part in parts], axis)
            results.append(merged.flatten(1, 2))
        return results[0] if len(results) == 1 else torch.cat(results, 1)

    def _merge_units(self, windows: Tensor) -> Tensor:
        (rows, cols), (down, across) = self.shape, self.group
        units = windows.unflatten(2, (windows.shape[2] // self.units, rows, cols))
        neutral = -math.inf if self.reduce == "max" else 0.0
        units = F.pad(units, (0, -cols % across, 0, -rows % down), value=neutral)
        units = self._merge(units.unflatten(4, (units.shape[4] // across, across)), 5)
        return self._merge(units.unflatten(3, (units.shape[3] // down, down)), 4).flatten(2)

    def extra_repr(self) -> str:
        return f"{self._describe()}, units={self.shape}, group={self.group}, reduce={self.reduce!r}"


class PyramidPool(RegionPool):
    """The ``"mean"`` or ``"max"`` over 1, 4, 16, ... cells: level by level, cells row by row.

    >>> PyramidPool(units=8, levels=2, reduce="max")(torch.rand(1, 6, 6, 8)).shape
    torch.Size([1, 40])
    """

    def __init__(
        self,
        units: int | Sequence[int],
        levels: int = 2,
        group: int | Sequence[int] = 1,
        reduce: str = "mean",
    ) -> None:
        check_option("reduce", reduce, ("mean", "max", "share"))
        if check_count("levels", levels) > MAX_LEVELS:
            raise ValueError(f"a pyramid may have at most {MAX_LEVELS} levels, got {levels}")
        divisions = 2 ** (levels - 1)
        widths = [divisions >> level for level in range(levels)]
        grids = [[(at, at + width) for at in range(0, divisions, width)] for width in widths]
        super().__init__(units, group, reduce, divisions, grids)
        self.levels = levels

    def _describe(self) -> str:
        return f"pyramid of {self.levels} levels"


class PyramidHistogram(PyramidPool):
    """The patch paper's features: a histogram that sums to 1 for each cell of a pyramid.

    ``(B, H, W)`` winners, or ``(B, H, W, units)`` soft votes, become ``(B, cells * bins)``. See
    `RegionPool` for `group` and for the cells' borders.

    >>> PyramidHistogram(units=4, levels=1, group=2)(torch.tensor([[[0, 1], [1, 3]]])).tolist()
    [[0.75, 0.25]]
    """

    def __init__(
        self, units: int | Sequence[int], levels: int = 2, group: int | Sequence[int] = 1
    ) -> None:
        super().__init__(units, levels, group, reduce="share")


class GridPool(RegionPool):
    """The ``"mean"`` or ``"max"`` over one grid of windows, which may overlap; row by row.

    Each side is cut into `divisions`; a window covers `window` of them, and one starts at every
    `stride`. The windows thus scale with the image.

    >>> GridPool(units=8, divisions=9, window=5, stride=2)(torch.rand(1, 27, 27, 8)).shape  # 3 x 3
    torch.Size([1, 72])
    """

    def __init__(
        self,
        units: int | Sequence[int],
        divisions: int = 2,
        window: int = 1,
        stride: int = 1,
        group: int | Sequence[int] = 1,
        reduce: str = "mean",
    ) -> None:
        check_option("reduce", reduce, ("mean", "max", "share"))
        if check_count("window", window) > check_count("divisions", divisions):
            raise ValueError(f"window must be at most divisions={divisions}, got {window}")
        starts = range(0, divisions - window + 1, check_count("stride", stride))
        super().__init__(units, group, reduce, divisions, [[(at, at + window) for at in starts]])


class PowerNorm(nn.Module):
    """``sign(x) * |x| ** power``, which keeps frequent units from drowning out rare ones.

    >>> PowerNorm(0.5)(torch.tensor([4.0, -9.0])).tolist()
    [2.0, -3.0]
    """

    def __init__(self, power: float = 0.5) -> None:
        super().__init__()
        self.power = check_number("power", power, positive=True)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            # At 0 the slope is infinite; such entries pass no gradient.
            return torch.where(x == 0, 1, x.abs()).pow(self.power) * x.sign()
        # One temporary, and for the square root torch's rsqrt, which is several times faster.
        return x.abs().clamp_min_(torch.finfo(x.dtype).tiny).pow_(self.power - 1).mul_(x)

    def extra_repr(self) -> str:
        return f"power={self.power}"
