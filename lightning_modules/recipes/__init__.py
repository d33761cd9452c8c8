"""One function a pipeline: the order of its stages, over built objects."""

from typing import Any, NamedTuple

from torch import nn


class Trained(NamedTuple):
    metrics: dict[str, Any]
    """Holds ``validation_accuracy``."""
    heads: list[nn.Linear]
    """The heads to test; the first is the model's own."""


def held_out(count: int, fraction: float, classes: int) -> int:
    """How many of the last training images to validate on."""
    size = min(max(1, round(count * fraction)), count - classes)
    if size < 1:
        raise ValueError(f"{count} training images are too few to hold any out for validation")
    return size
