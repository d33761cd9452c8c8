"""Compiling kernels."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import extending
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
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


class _Unbuilt(JITCodeLibrary):
    """Code that is optimized and turned into instructions only as a part of a kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _PieceCompiler(Compiler):
    """numba would build each piece by itself, with all that it calls, which doubles the wait."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context, name = self.state.targetctx, function.__qualname__
        self.state.library, self.state.flags.no_compile = _Unbuilt(context.codegen(), name), True
        # numba finds a function by its entry point, which may be any builtin of its own.
        result = super().compile_extra(function)._replace(entry_point=object().__sizeof__)
        context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


def piece(function: Callable[..., Any], **options: Any) -> Any:
    """A part of kernels, inlined so that vectors stay in registers.

    It keeps no reference counts, which are atomic, so it can neither create nor return an array.
    """
    options = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False} | options
    return numba.njit(pipeline_class=_PieceCompiler, **options, **_OPTIONS)(function)


def allocating_piece(function: Callable[..., Any]) -> Any:
    return piece(function, _nrt=True)


def as_array(tensor: Tensor) -> Array:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()
