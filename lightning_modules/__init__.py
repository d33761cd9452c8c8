"""The jobs of som_torch, and the Lightning modules that they train."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_modules.autoencoder import DenoisingAutoencoder
    from lightning_modules.checkpoint import load_run
    from lightning_modules.classifier import StackedClassifier
    from lightning_modules.optimizer import Optimization
    from lightning_modules.svm import LinearSVM

__all__ = ["DenoisingAutoencoder", "LinearSVM", "Optimization", "StackedClassifier", "load_run"]

_MODULES = {
    "DenoisingAutoencoder": "autoencoder",
    "LinearSVM": "svm",
    "Optimization": "optimizer",
    "StackedClassifier": "classifier",
    "load_run": "checkpoint",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and a mistyped override answer before torch has loaded.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
