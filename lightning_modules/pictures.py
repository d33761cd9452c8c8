"""The pictures of a run and of a sweep."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter
from torch import Tensor

from lightning_modules.files import atomic
from som_torch import MaskCorruption, SOMCorruption, plot
from som_torch.patches import as_pixels


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as file, warnings.catch_warnings():
        # Class names may be in any script; the CSV files have them in full.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png", dpi=110, bbox_inches="tight")


def draw_confusion(path: Path, counts: Tensor, classes: Sequence[str]) -> None:
    side = min(16.0, 4 + 0.25 * len(classes))
    figure = Figure((side, side))
    ax = figure.subplots()
    shares = 100 * counts / counts.sum(1, keepdim=True).clamp_min(1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    if len(classes) <= 128:
        style: dict[str, Any] = {"fontsize": 9 if len(classes) <= 40 else 6, "parse_math": False}
        names = [name.encode(errors="replace").decode() for name in classes]
        ax.set_xticks(range(len(classes)), names, rotation=90, **style)
        ax.set_yticks(range(len(classes)), names, **style)
    for row, col in (shares >= 0.5).nonzero().tolist() if len(classes) <= 20 else []:
        color = "white" if shares[row, col] > 50 else "black"
        ax.text(col, row, f"{shares[row, col]:.0f}", ha="center", va="center", color=color)
    ax.set(xlabel="predicted", ylabel="true", title="Test images, % of each true class")
    _save(figure, path)


def draw_prototypes(path: Path, model: Any) -> None:
    encoder = model.features.branches[0]
    figure = Figure((10, 10))
    shape = encoder.extractor.size
    channels = encoder.som.in_features // (shape[0] * shape[1])
    ax = plot.prototypes(encoder.som, (channels, *shape), ax=figure.subplots())
    ax.set_title("Prototypes in the order of the map")
    _save(figure, path)


def draw_filters(path: Path, model: Any) -> None:
    filters = model.features[1].weight.detach()[:100]
    filters = 0.5 + filters / (2 * filters.abs().amax(1, keepdim=True))
    figure = Figure((8, 8))
    ax = plot.tiles(filters.view(-1, *model.format), columns=10, ax=figure.subplots())
    ax.set_title("First-layer filters after pre-training")
    _save(figure, path)


def draw_corruptions(folder: Path, images: Tensor, settings: Any) -> None:
    """The map over two images, and this run's corruption beside those of the paper's figures."""
    pixels = as_pixels(images).cpu()
    own = SOMCorruption(settings.grid, settings.threshold)
    figure = Figure((10, 5))
    maps = own(pixels[:2], return_nodes=True)[1]
    for ax, image, nodes in zip(figure.subplots(1, 2), pixels, maps, strict=False):
        ax.imshow(image.permute(1, 2, 0).expand(-1, -1, 3))
        for lines in (nodes, nodes.transpose(0, 1)):
            ax.plot(lines[..., 1], lines[..., 0], "o-", color="tab:red", markersize=4, linewidth=1)
        ax.set_axis_off()
    _save(figure, folder / "map_over_image.png")

    rows = {"clean": pixels}
    for corruption in (SOMCorruption(11), SOMCorruption(8), own, SOMCorruption(3)):
        corruption.threshold = own.threshold
        rows["map {} x {}".format(*corruption.grid.shape)] = corruption(pixels)
    for rate in sorted({0.1, 0.3, 0.5, 0.9, settings.rate}):
        rows[f"masking {rate:.0%}"] = MaskCorruption(rate)(pixels)
    figure = Figure((9, 9))
    ax = plot.tiles(torch.cat(list(rows.values())), columns=len(pixels), ax=figure.subplots())
    ax.set_yticks(range(len(rows)), list(rows))
    _save(figure, folder / "corruption.png")


def draw_sweep(
    path: Path, keys: list[str], results: Mapping[tuple[str, ...], tuple[float, float | None]]
) -> None:
    """Accuracy against the key with the most values, and a line for each setting of the others."""
    if not results:
        return
    columns = [list(dict.fromkeys(values)) for values in zip(*results, strict=True)]
    across = max(range(len(keys)), key=lambda index: len(columns[index]))
    ticks = columns[across]
    figure = Figure((7, 4.5))
    ax = figure.subplots()
    try:
        places, style = list(map(float, ticks)), "o-"
        if min(places) > 0 and max(places) >= 8 * min(places):
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(NullLocator())
    except ValueError:
        places, style = list(range(len(ticks))), "o"
    lines: dict[str, list[tuple[float, float, float]]] = {}
    for setting, (mean, deviation) in results.items():
        label = ", ".join(f"{keys[i]}={value}" for i, value in enumerate(setting) if i != across)
        lines.setdefault(label, []).append(
            (places[ticks.index(setting[across])], mean, deviation or 0)
        )
    for label, points in lines.items():
        x, y, spread = zip(*sorted(points), strict=True)
        ax.errorbar(x, y, spread, fmt=style, capsize=3, label=label)
    if len(ticks) <= 16:
        ax.set_xticks(places, ticks, parse_math=False)
        if sum(map(len, ticks)) > 50:
            ax.tick_params("x", labelrotation=30, labelrotation_mode="xtick")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel=keys[across], ylabel="test accuracy")
    ax.grid(alpha=0.3)
    if len(keys) > 1:
        for text in ax.legend(fontsize=8).get_texts():
            text.set_parse_math(False)
    _save(figure, path)
