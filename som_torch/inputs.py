"""Users' tables, as tensors."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch.checks import check_finite


def as_tensor(data: Any, name: str = "x") -> Tensor:
    """A tensor, array, DataFrame or nested list as a tensor, sharing its memory if possible."""
    if not isinstance(data, Tensor):
        array = _frame_values(data) if hasattr(data, "columns") else np.asarray(data)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
        if array.dtype.kind == "u" and array.itemsize > 1:
            array = array.astype(np.int32 if array.itemsize == 2 else np.float64)
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings():
            # Nothing writes to the input, so a read-only array needs no copy.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data = torch.from_numpy(array)
    if data.is_complex() or data.layout != torch.strided:
        raise TypeError(f"{name} must be a dense real tensor, got {data.dtype}, {data.layout}")
    return data


def check_columns(frame: Any) -> None:
    for column, dtype in zip(frame.columns, frame.dtypes, strict=True):
        # pandas describes a dtype by its kind, and polars by a method.
        if not (dtype.kind in "biuf" if hasattr(dtype, "kind") else dtype.is_numeric()):
            raise TypeError(f"column {column!r} is not numeric (dtype {dtype}); drop or encode it")


def _frame_values(frame: Any) -> Any:
    check_columns(frame)
    if not hasattr(frame, "iloc"):
        return frame.to_numpy()
    single = all(dtype == np.float32 for dtype in frame.dtypes)
    return frame.to_numpy(np.float32 if single else np.float64, na_value=np.nan)


def column_names(data: Any) -> list[Any] | None:
    return list(data.columns) if hasattr(data, "columns") else None


def as_rows(x: Tensor, features: int) -> Tensor:
    """``(..., features)`` as ``(rows, features)``."""
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"the last axis of x must have {features} features, got shape {tuple(x.shape)}"
        )
    return x if x.dim() == 2 else x.reshape(-1, features)


def as_sample_weight(sample_weight: Any, rows: int) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = as_tensor(sample_weight, "sample_weight").detach().reshape(-1)
    if len(weights) != rows:
        raise ValueError(f"sample_weight must have one value a row ({rows}), got {len(weights)}")
    check_finite("sample_weight", weights)
    if rows and weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, got {weights.min().item()}")
    return weights
