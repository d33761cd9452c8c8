"""Compiling kernels and running them on threads.

numba's own ``parallel=True`` changes torch's thread count, kills forked DataLoader workers and
aborts when two threads call it. Serial kernels that release the GIL have none of these faults.
"""

import ctypes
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
PARTS_PER_THREAD = 4

_FIRST_PROCESS = os.getpid()
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk where there is a writable place."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def piece(function: Callable[..., Any], **options: Any) -> Any:
    """A part of kernels, inlined so that vectors stay in registers."""
    options |= {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(**options, **_OPTIONS)(function)


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _openmp() -> Any:
    """The entry to torch's own OpenMP threads, where it has the GNU interface.

    They spin for milliseconds after each torch operation, so a second pool would share its cores
    with them and run short kernels at half speed.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = _Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


def _on_threads(task: Callable[[], None], threads: int) -> None:
    # OpenMP's threads do not survive a fork.
    if os.getpid() != _FIRST_PROCESS or _openmp() is None:
        with ThreadPoolExecutor(threads) as pool:
            for done in [pool.submit(task) for _ in range(threads)]:
                done.result()
        return
    errors = []

    def guarded(_: Any) -> None:
        try:
            task()
        except BaseException as error:  # ctypes would swallow it, Ctrl-C included
            errors.append(error)

    _openmp()(_Task(guarded), None, threads, 0)
    if errors:
        raise errors[0]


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

    _on_threads(drain, threads)
