"""Triton kernels for NVIDIA GPUs. Steps that cuBLAS already serves well come from the reference."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile

import torch
import triton

from som_torch.kernels import reference
from som_torch.kernels.cuda.online import scan
from som_torch.kernels.cuda.patches import patch_codes, patch_counts
from som_torch.kernels.cuda.search import nearest
from som_torch.kernels.reference import (
    combine,
    directions,
    distances,
    project,
    pull,
    unit_totals,
)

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

ranks = functools.partial(reference.ranks, search=nearest)


def obstacle(device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return "Triton kernels need CUDA tensors"
    if torch.version.hip:
        return "the kernels use NVIDIA's TF32 tensor cores, and this is ROCm"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0 or higher"
    try:
        _ensure_cache()
        # Triton builds its launcher on first use, which takes a C compiler and Python's headers.
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        return f"Triton cannot compile here ({error})"
    return None


def _ensure_cache() -> None:
    """With a read-only home, compiled kernels go to a temporary folder."""
    try:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="som_torch_triton_")
        atexit.register(shutil.rmtree, triton.knobs.cache.dir, ignore_errors=True)
