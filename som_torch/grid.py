"""Where units sit: coordinates and wrap period. No other file knows what a hexagon is."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from som_torch.checks import check_count
from som_torch.kernels.reference import squared_gaps, widest

MAX_UNITS = 1 << 24
"""Kernels carry unit indices in float32."""

# Above a square's diagonal and below a hexagon's second ring.
_ADJACENT = 1.5


class Lattice(NamedTuple):
    """Units occupy the flat `sites`, in rising order, of the product ``rows x cols``."""

    rows: Tensor
    cols: Tensor
    sites: Tensor


@dataclass(frozen=True)
class Grid:
    """A chain or ring of shape ``(units,)``, or a sheet or torus of shape ``(rows, cols)``.

    Unit ``row * cols + col`` is 1 away from its closest neighbors. On a hexagonal grid, odd rows
    are shifted right by half a unit.
    """

    shape: tuple[int, ...]
    hexagonal: bool = False
    periodic: bool = False

    def __post_init__(self) -> None:
        for side in self.shape:
            check_count("units" if len(self.shape) == 1 else "each side of shape", side)
        if self.units > MAX_UNITS:
            raise ValueError(f"a map may have at most {MAX_UNITS} units, got {self.units}")
        if self.hexagonal and self.periodic and self.rows % 2:
            raise ValueError(f"a hexagonal torus needs an even number of rows, got {self.rows}")

    @property
    def units(self) -> int:
        return self.rows * self.cols

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 1

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def row_spacing(self) -> float:
        return math.sqrt(3) / 2 if self.hexagonal else 1.0

    @property
    def period(self) -> list[float]:
        """The length after which each axis wraps, or 0 where it does not."""
        return [self.rows * self.row_spacing, float(self.cols)] if self.periodic else [0.0, 0.0]

    @property
    def radius(self) -> float:
        """Half the longest distance along an axis: a neighborhood this wide orders the map."""
        return max(self.rows, self.cols) / (4 if self.periodic else 2)

    def lattice(self, device: torch.device) -> Lattice:
        dtype = widest(device)
        rows = torch.arange(self.rows, dtype=dtype, device=device)
        sites = torch.arange(self.units, device=device)
        if not self.hexagonal:
            return Lattice(rows, torch.arange(self.cols, dtype=dtype, device=device), sites)
        half_steps = torch.arange(2 * self.cols, dtype=dtype, device=device) / 2
        return Lattice(rows * self.row_spacing, half_steps, 2 * sites + sites // self.cols % 2)

    def positions(self, device: torch.device) -> Tensor:
        """``(units, 2)``: the row and column coordinates."""
        rows, cols, sites = self.lattice(device)
        return torch.stack([rows[sites // len(cols)], cols[sites % len(cols)]], 1)

    def adjacent(self, a: Tensor, b: Tensor) -> Tensor:
        """Whether units `a` and `b` are the same or touch, on a rectangle also by a corner."""
        positions = self.positions(a.device)
        return squared_gaps(positions[a], positions[b], self.period) < _ADJACENT**2

    def neighbors(self, device: torch.device) -> Tensor:
        """``(units, 9)``: the units that touch each one, and -1 in the other places."""
        units = torch.arange(self.units, device=device)[:, None]
        around = torch.arange(9, device=device)
        rows = (units // self.cols + around // 3 - 1) % self.rows
        cols = (units + around % 3 - 1) % self.cols
        others = (rows * self.cols + cols).sort(1).values
        distinct = others.diff(dim=1, prepend=torch.full_like(units, -1)) > 0
        return torch.where(distinct & (others != units) & self.adjacent(units, others), others, -1)

    def outline(self) -> Tensor:
        """``(corners, 2)``: the offsets from a unit's position to the corners of its tile."""
        corners = 6 if self.hexagonal else 4
        turns = torch.arange(corners, dtype=torch.float64) + (0 if self.hexagonal else 0.5)
        angles = turns * 2 * math.pi / corners
        return torch.stack([angles.cos(), angles.sin()], 1) / (2 * math.cos(math.pi / corners))
