"""Images and labels from arrays."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_modules.data.images import check_pixels, without_alpha
from som_torch.inputs import as_tensor

KEYS = "x_train", "y_train", "x_test", "y_test", "x_unlabeled"


def read_npz(path: Path) -> dict[str, Any]:
    """An archive's arrays, with None for those of no use here; ``{"x": array}`` for an ``.npy``."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {"x": content}
            return {
                name: content[name] if name in KEYS or len(content) == 1 else None
                for name in content
            }
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects or is no archive" if "pickle" in str(error) else error
        raise ValueError(f"{path} is corrupt, or not an .npz of plain arrays: {cause}") from error


def as_images(name: str, array: Any) -> Tensor:
    """``(N, H, W)``, ``(N, H, W, C)`` or ``(N, C, H, W)`` as ``(N, 1 or 3, H, W)``."""
    images = as_tensor(array, name)
    if images.dim() == 3:
        images = images[:, None]
    elif images.dim() == 4 and images.shape[3] <= 4:
        images = images.permute(0, 3, 1, 2)
    if images.dim() != 4 or not 1 <= images.shape[1] <= 4 or 0 in images.shape[2:]:
        raise ValueError(
            f"{name} must have shape (images, height, width), with or without an axis of 1 to 4 "
            f"channels, got {tuple(array.shape)}"
        )
    if not len(images):
        raise ValueError(f"{name} is empty: it has 0 images")
    if images.is_floating_point() or images.dtype == torch.bool:
        images = images.float()
        check_pixels(name, images)
        # Floats that came from bytes take a quarter of the memory as bytes, and resize alike.
        if all(
            (part * 255 - (part * 255).round()).abs().max() < 1e-3 for part in images.split(1024)
        ):
            images = torch.cat([(part * 255).round().byte() for part in images.split(1024)])
    elif images.dtype != torch.uint8:
        low, high = map(int, images.aminmax())
        if low < 0 or high > 255:
            raise ValueError(f"integer pixels of {name} must lie in 0..255, got {low}..{high}")
        images = images.byte()
    return without_alpha(images).contiguous()


def as_labels(name: str, array: Any, count: int) -> Any:
    """One label an image, from a vector, a column or one-hot rows."""
    labels = np.asarray(array)
    is_table = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    if is_table and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} must have one label an image ({count}), got shape {labels.shape}")
    if labels.dtype.kind == "f":
        wrong = ~np.isfinite(labels) | (labels != labels.round())
        if wrong.any():
            raise ValueError(f"{name} must hold whole numbers or text, got {labels[wrong][0]}")
        labels = labels.astype(np.int64)
    return (np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels).ravel()
