"""Pictures of a map. Each function draws on `ax`, or on a new figure, and returns the Axes."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from som_torch.som import SOM


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _array(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _cells(som: SOM, ax: Axes, title: str | None, **style: Any) -> PolyCollection:
    """One square or hexagon a unit, with row 0 at the top."""
    corners = (som.grid.positions(torch.device("cpu"))[:, None] + som.grid.outline()).flip(2)
    cells = PolyCollection(list(corners.numpy()), edgecolors="face", linewidths=0.3, **style)
    ax.add_collection(cells)
    (left, top), (right, bottom) = corners.amin((0, 1)).tolist(), corners.amax((0, 1)).tolist()
    ax.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[])
    ax.set_aspect("equal" if som.grid.rows > 1 else max(1, som.units / 12))
    ax.set_frame_on(False)
    if title is not None:
        ax.set_title(title, parse_math=False)
    return cells


def heatmap(
    som: SOM, values: Any, ax: Axes | None = None, title: str | None = None, cmap: str = "viridis"
) -> Axes:
    """Any one value for each unit, with a color bar."""
    values = _array(values).ravel()
    if len(values) != som.units:
        raise ValueError(f"values must have one entry a unit ({som.units}), got {len(values)}")
    ax = _axes(ax)
    cells = _cells(som, ax, title, array=values, cmap=cmap)
    ax.figure.colorbar(cells, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    return ax


def u_matrix(som: SOM, ax: Axes | None = None, cmap: str = "bone_r") -> Axes:
    """The mean distance to neighboring units: dark ridges divide clusters."""
    return heatmap(som, som.u_matrix(), ax, "U-matrix", cmap)


def hits(som: SOM, x: Any, ax: Axes | None = None, cmap: str = "Blues") -> Axes:
    """How many rows of `x` each unit wins."""
    return heatmap(som, som.hits(x), ax, "Hits", cmap)


def component_planes(
    som: SOM,
    names: Sequence[str] | None = None,
    features: Sequence[int] | None = None,
    axes: Any = None,
    cmap: str = "viridis",
) -> Any:
    """One `heatmap` for each of `features` (all, up to 64), titled from `names`."""
    chosen = list(range(som.in_features) if features is None else features)
    if not 1 <= len(chosen) <= 64:
        raise ValueError(f"choose 1 to 64 planes with features=, got {len(chosen)}")
    if names is not None and len(names) != som.in_features:
        raise ValueError(f"names must have {som.in_features} entries, got {len(names)}")
    if axes is None:
        import matplotlib.pyplot as plt

        cols = math.ceil(math.sqrt(len(chosen)))
        rows = math.ceil(len(chosen) / cols)
        figure = plt.figure(figsize=(3.2 * cols, 2.6 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, cols, index + 1) for index in range(len(chosen))]
    axes = np.ravel(axes)
    if len(axes) < len(chosen):
        raise ValueError(f"{len(chosen)} planes need as many axes, got {len(axes)}")
    for ax, feature in zip(axes, chosen, strict=False):
        title = f"Feature {feature}" if names is None else str(list(names)[feature])
        heatmap(som, som.weight[:, feature], ax, title, cmap)
    return axes


def label_map(som: SOM, unit_labels: Any, ax: Axes | None = None) -> Axes:
    """Units colored by the labels from `label_units` or `cluster`, with a legend up to 20."""
    classes, indices = np.unique(_array(unit_labels).ravel(), return_inverse=True)
    if len(indices) != som.units:
        raise ValueError(f"unit_labels must have {som.units} entries, got {len(indices)}")
    if len(classes) <= 20:
        colors = matplotlib.colormaps["tab10" if len(classes) <= 10 else "tab20"](range(20))
    else:
        colors = matplotlib.colormaps["turbo"](np.linspace(0, 1, len(classes)))
    ax = _axes(ax)
    _cells(som, ax, "Labels", facecolors=colors[indices])
    if len(classes) <= 20:
        handles = [Patch(color=color) for color in colors[: len(classes)]]
        place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
        for text in ax.legend(handles, list(map(str, classes)), **place).get_texts():
            text.set_parse_math(False)
    return ax


def tiles(images: Tensor, columns: int, ax: Axes | None = None, indents: Any = None) -> Axes:
    """``(N, 1 or 3, H, W)`` images in 0 to 1, row by row; `indents` shift rows, in tiles."""
    count, _, height, width = images.shape
    # Enlarged, so that the gaps are thin also between tiny patches.
    zoom = max(1, min(16 // max(height, width), 2048 // (columns * width)))
    pixels = images.detach().cpu().float().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).clamp(0, 1)
    enlarged = pixels.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2).numpy()
    down, across, rows = height * zoom + 1, width * zoom + 1, -(-count // columns)
    shifts = [0] * rows if indents is None else [round(shift * across) for shift in indents]
    sheet = np.ones((rows * down, columns * across + max(shifts), 3), np.float32)
    for index, tile in enumerate(enlarged):
        row, col = divmod(index, columns)
        top, left = row * down, col * across + shifts[row]
        sheet[top : top + down - 1, left : left + across - 1] = tile
    ax = _axes(ax)
    extent = -0.5, sheet.shape[1] / across - 0.5, rows - 0.5, -0.5
    ax.imshow(sheet, extent=extent, aspect=down / across)
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def prototypes(som: SOM, image_shape: Sequence[int], ax: Axes | None = None) -> Axes:
    """Each prototype as an ``(H, W)`` or ``(1 or 3, H, W)`` image. A chain wraps like text."""
    shape = (1, *image_shape) if len(image_shape) == 2 else tuple(image_shape)
    if len(shape) != 3 or shape[0] not in (1, 3) or math.prod(shape) != som.in_features:
        raise ValueError(f"image_shape {tuple(image_shape)} cannot hold {som.in_features} features")
    weight = som.weight.cpu()
    if weight.min() < 0:
        peaks = weight.abs().amax(1, keepdim=True).clamp_min(1e-30)
        weight = 0.5 + weight / (2 * peaks)
    elif weight.max() > 1:
        weight = weight / weight.max()
    grid, images = som.grid, weight.reshape(-1, *shape)
    if grid.rows == 1:
        return tiles(images, min(som.units, math.ceil(math.sqrt(2 * som.units))), ax)
    indents = grid.positions(torch.device("cpu"))[:: grid.cols, 1].tolist()
    return tiles(images, grid.cols, ax, indents)


def training_curve(som: SOM, ax: Axes | None = None) -> Axes:
    """The quantization error in each epoch of the last `fit`."""
    if not som.history:
        raise ValueError("the map has no history; call fit first")
    ax = _axes(ax)
    marker = "." if len(som.history) <= 100 else None
    ax.plot(range(1, len(som.history) + 1), som.history, marker=marker)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="epoch", ylabel="quantization error", title="Training")
    return ax
