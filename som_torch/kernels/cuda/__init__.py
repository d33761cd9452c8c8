"""Triton kernels for NVIDIA GPUs. Steps that cuBLAS already serves well come from the reference."""

import torch
import triton

from som_torch.kernels.cuda.online import scan
from som_torch.kernels.cuda.patches import patch_codes, patch_counts
from som_torch.kernels.cuda.search import nearest
from som_torch.kernels.reference import combine, directions, project, pull, unit_totals

__all__ = [
    "combine",
    "directions",
    "nearest",
    "patch_codes",
    "patch_counts",
    "project",
    "pull",
    "scan",
    "unit_totals",
]


def obstacle(device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return "Triton kernels need CUDA tensors"
    if torch.version.hip:
        return "the kernels use NVIDIA's TF32 tensor cores, and this is ROCm"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0 or higher"
    return None
