"""Starting a Triton kernel."""

import math
from typing import Any

import torch

CHEBYSHEV = 0
"""Stands for p = inf in a kernel's constants."""


def norm_code(p: float) -> int:
    return CHEBYSHEV if p == math.inf else int(p)


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Triton uses the current device, which need not be that of the first tensor."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **constants)


def resident_programs(device: torch.device) -> int:
    """Enough programs to fill the GPU, for kernels that loop over items with their own scratch."""
    processors = 1
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    return 4 * processors
