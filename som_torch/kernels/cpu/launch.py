"""Compiling kernels."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import extending
from torch import Tensor

Array = np.ndarray[Any, Any]

# numba's stubs keep the typing context as a parameter, which callers do not pass.
intrinsic: Any = extending.intrinsic

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk where there is a writable place."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def piece(function: Callable[..., Any], **options: Any) -> Any:
    """A part of kernels, inlined so that vectors stay in registers."""
    options = {"forceinline": True, "no_cpython_wrapper": True} | options
    return numba.njit(**options, **_OPTIONS)(function)


def as_array(tensor: Tensor) -> Array:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()
