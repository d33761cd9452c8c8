"""Compiled CPU kernels: numba functions over wide vectors, which run their parts on threads."""

import platform

import torch

from som_torch.kernels.cpu.linear import combine, project, unit_totals
from som_torch.kernels.cpu.neighborhood import pull
from som_torch.kernels.cpu.online import scan
from som_torch.kernels.cpu.patches import patch_codes, patch_counts
from som_torch.kernels.cpu.search import directions, nearest, ranks
from som_torch.kernels.cpu.simd import FEATURES
from som_torch.kernels.cpu.table import distances

__all__ = [
    "combine",
    "directions",
    "distances",
    "nearest",
    "patch_codes",
    "patch_counts",
    "project",
    "pull",
    "ranks",
    "scan",
    "unit_totals",
]


def obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "numba kernels need CPU tensors"
    if platform.machine().lower() in ("x86_64", "amd64") and "+f16c" not in FEATURES:
        return "this processor lacks the F16C instructions"
    return None
