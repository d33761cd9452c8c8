"""Compiling kernels and running them on threads.

numba's own ``parallel=True`` changes torch's thread count, kills forked DataLoader workers and
aborts when two threads call it. Serial kernels that release the GIL have none of these faults.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

# About 50 microseconds of multiply-adds, which is what waking a thread costs.
MIN_WORK = 4_000_000
# Several parts a thread, so that one which starts late or shares its core holds nobody up.
PARTS_PER_THREAD = 8

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk where there is a writable place."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def piece(function: Callable[..., Any]) -> Any:
    """A part of kernels, inlined so that vectors stay in registers."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="som_torch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_parts(
    function: Callable[..., None], count: int, work: float, *arguments: Any, multiple: int = 1
) -> None:
    """Call ``function(start, stop, *arguments)`` over ``range(count)`` on torch's thread count.

    `work` is the cost of one item in multiply-adds; parts start at a multiple of `multiple`.
    """
    threads = torch.get_num_threads()
    parts = min(threads * PARTS_PER_THREAD, int(count * work / MIN_WORK), count // multiple)
    if threads == 1 or parts < 2:
        function(0, count, *arguments)
        return
    step = -(-count // (parts * multiple)) * multiple
    starts = iter(range(0, count, step))

    def drain() -> None:
        for start in starts:
            function(start, min(start + step, count), *arguments)

    helpers = [_pool().submit(drain) for _ in range(min(threads, parts) - 1)]
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
