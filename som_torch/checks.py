"""Argument checks whose messages name the argument and its value."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor


def check_option(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_number(name: str, value: Any, most: float = math.inf, positive: bool = False) -> float:
    """A finite number from 0 (excluded if `positive`) to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most) or (positive and number == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if most == math.inf else f"at most {most:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {value}")
    return number


def check_pair(name: str, value: int | Sequence[int]) -> tuple[int, int]:
    """``(rows, cols)`` from a pair of counts, or from one count for both."""
    pair = value if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or (rows, cols), got {value!r}")
    return check_count(name, pair[0]), check_count(name, pair[1])


def check_images(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a tensor, got {type(images).__name__}")
    if images.dim() != 4 or 0 in images.shape[1:]:
        raise ValueError(
            f"images must have shape (batch, channels, height, width), got {tuple(images.shape)}"
        )
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise TypeError(f"images must be uint8 or floating point, got {images.dtype}")


def all_finite(x: Tensor, allow_nan: bool = False) -> bool:
    """This waits for the device."""
    if not x.is_floating_point():
        return True
    # A finite sum proves the point in one cheap pass; one that overflows proves nothing.
    # nansum would also drop the NaN that is left of inf - inf.
    if math.isfinite((x.abs().nansum() if allow_nan else x.sum()).item()):
        return True
    return not _offenders(x, allow_nan).any()


def _offenders(x: Tensor, allow_nan: bool) -> Tensor:
    return x.isinf() if allow_nan else ~x.isfinite()


def check_finite(name: str, x: Tensor, allow_nan: bool = False, first_row: int = 0) -> None:
    """Raise for the first NaN or inf."""
    if not all_finite(x, allow_nan):
        index = _offenders(x, allow_nan).nonzero()[0].tolist()
        value = "NaN" if x[tuple(index)].isnan() else x[tuple(index)].item()
        index[0] += first_row
        raise ValueError(f"{name} must be finite, got {value} at index {tuple(index)}")
