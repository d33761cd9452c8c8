"""Compiling kernels."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import extending
from torch import Tensor

Array = np.ndarray[Any, Any]

# numba's stubs keep the typing context as a parameter, which callers do not pass.
intrinsic: Any = extending.intrinsic

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk where there is a writable place."""
    # numba watches only the kernel's own file, and would miss a change to one of its pieces.
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def piece(function: Callable[..., Any], **options: Any) -> Any:
    """A part of kernels, inlined so that vectors stay in registers.

    It keeps no reference counts, which are atomic, so it can neither create nor return an array.
    """
    options = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False} | options
    return numba.njit(**options, **_OPTIONS)(function)


def allocating_piece(function: Callable[..., Any]) -> Any:
    return piece(function, _nrt=True)


def as_array(tensor: Tensor) -> Array:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()
