"""Refusing a job that cannot fit in memory, before it allocates anything."""

from typing import Any

import psutil
import torch

from lightning_modules.build import build_model
from lightning_modules.data.splits import Data
from lightning_modules.design_matrix import DIRECTIONS, SAMPLE_ROWS
from lightning_modules.svm_solver import MEMORY
from som_torch import PatchEncoder


def check_memory(config: Any, data: Data, device: torch.device) -> None:
    """Features live on disk; what must fit is the model, its patches and the solver's vectors."""
    with torch.device("meta"):
        model = build_model(config, data.format, data.classes)
    width, classes = model.head.in_features, len(data.classes)
    # Weights, gradients and two moments, or a map's float64 sums.
    values = 6 * sum(tensor.numel() for tensor in model.state_dict().values())
    if config.pipeline == "patches":
        rows = len(data.train) * len(config.views.train)
        sample = 2 * min(rows, SAMPLE_ROWS) + 3 * DIRECTIONS
        values += (
            width * (sample + (2 * MEMORY + 8 + config.svm.subsets) * classes) + 10 * rows * classes
        )
        encoders = [module for module in model.modules() if isinstance(module, PatchEncoder)]
        values += max((3 * config.som.patches * e.som.in_features for e in encoders[:1]), default=0)
    if device.type == "cuda":
        available = torch.cuda.mem_get_info(device)[1]
    else:
        available = psutil.virtual_memory().total
    if 4 * values > available:
        raise ValueError(
            f"this setting, with {width:,} features, needs about {4 * values / 1e9:,.1f} GB of "
            f"memory, and the {device.type} has {available / 1e9:,.1f} GB"
        )
