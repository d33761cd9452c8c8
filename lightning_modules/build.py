"""Config to untrained objects. Sizes that follow from others are derived here."""

import itertools
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from lightning_modules.data.images import ImageFormat, View
from lightning_modules.model import ImageClassifier, JoinedFeatures, TwoLevels
from lightning_modules.stack import dense_layer
from som_torch import (
    PHOG,
    ColorHistogram,
    GridPool,
    Icon,
    PatchEncoder,
    PatchExtractor,
    PatchNorm,
    PyramidPool,
    SOM1d,
    SOM2d,
    Whiten,
)
from som_torch.checks import check_count, check_option


def plain(value: Any) -> Any:
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


def levels(config: Any) -> list[Any]:
    """The patch, som and pyramid settings of each map. A stack's levels give only differences."""
    base = OmegaConf.masked_copy(config, ["patch", "som", "pyramid"])
    if config.stack is None:
        return [base]
    OmegaConf.set_struct(base, True)
    return [base, *(OmegaConf.merge(base, config.stack[name]) for name in ("lower", "upper"))]


def _is_triple(value: Any) -> bool:
    return OmegaConf.is_list(value) and len(value) == 3


def build_views(views: Any) -> list[View]:
    if not (OmegaConf.is_list(views) and views and all(map(_is_triple, views))):
        raise ValueError(f"views must be a list of [flip, down, right], got {views}")
    return [View(bool(flip), int(down), int(right)) for flip, down, right in views]


def _encoder(level: Any, channels: int) -> PatchEncoder:
    patch, som, pyramid = level.patch, level.som, level.pyramid
    extractor = PatchExtractor(plain(patch.size), plain(patch.stride), patch.gray)
    features = extractor.features(channels)
    layers: list[nn.Module] = [extractor]
    if patch.normalize:
        layers.append(PatchNorm(patch.eps, patch.clip))
    if patch.whiten is not None:
        layers.append(Whiten(features, eps=patch.whiten))
    units, group = plain(som.units), plain(pyramid.group)
    options = {key: som[key] for key in ("output", "distance", "threshold", "temperature")}
    kind = SOM2d if isinstance(units, list) else SOM1d
    layers.append(kind(features, units, **options))
    if pyramid.grid is None:
        layers.append(PyramidPool(units, pyramid.levels, group, pyramid.reduce))
    elif not _is_triple(pyramid.grid):
        raise ValueError(f"pyramid.grid must be [divisions, window, stride], got {pyramid.grid}")
    else:
        divisions, window, stride = pyramid.grid
        layers.append(GridPool(units, divisions, window, stride, group, pyramid.reduce))
    return PatchEncoder(*layers)


def _map_branches(config: Any, image: ImageFormat) -> tuple[list[nn.Module], int]:
    first, *stack = levels(config)
    encoder = _encoder(first, image.channels)
    encoder.pool.check_grid(*encoder.extractor.grid_shape(*image[1:]))
    if not stack:
        return [encoder], encoder.out_features
    lower, upper = _encoder(stack[0], image.channels), _encoder(stack[1], config.stack.components)
    lower.pool.check_grid(*lower.extractor.grid_shape(*image[1:]))
    codes = lower.out_features // lower.pool.windows
    reduce = Whiten(codes, "pca", config.stack.eps, config.stack.components)
    deep = TwoLevels(lower, config.svm.power, reduce, upper)
    upper.pool.check_grid(*upper.extractor.grid_shape(deep.side, deep.side))
    return [encoder, deep], encoder.out_features + upper.out_features


def _baseline(config: Any, image: ImageFormat) -> tuple[list[nn.Module], int]:
    baseline: nn.Module
    if config.features == "icon":
        baseline = Icon(**config.icon)
    elif config.features == "phog":
        baseline = PHOG(levels=config.pyramid.levels, **config.phog)
    else:
        baseline = ColorHistogram(config.colors.bins, config.pyramid.levels, image.channels)
    return [baseline], baseline(torch.zeros(1, *image)).shape[1]


def build_model(config: Any, image: ImageFormat, classes: list[str]) -> ImageClassifier:
    check_option("pipeline", config.pipeline, ("patches", "autoencoder"))
    features: nn.Module
    min_size = [1, 1]
    if config.pipeline == "autoencoder":
        widths = [image.values, *config.autoencoder.widths]
        check_count("the number of autoencoder.widths", len(widths) - 1)
        activation = config.autoencoder.activation
        layers = [dense_layer(*pair, activation) for pair in itertools.pairwise(widths)]
        features, width = nn.Sequential(nn.Flatten(), *itertools.chain(*layers)), widths[-1]
    else:
        check_option("features", config.features, ("som", "icon", "phog", "colors"))
        branches, width = (_map_branches if config.features == "som" else _baseline)(config, image)
        features = JoinedFeatures(branches, config.svm.power)
        min_size = list(map(max, zip(min_size, *map(_min_size, branches), strict=True)))
    views = build_views(config.views.test)
    return ImageClassifier(image, classes, features, width, views, min_size).eval()


def _min_size(branch: nn.Module) -> tuple[int, int]:
    if isinstance(branch, PatchEncoder | TwoLevels):
        return (branch.lower if isinstance(branch, TwoLevels) else branch).min_size
    if isinstance(branch, PHOG | ColorHistogram):
        side = branch.pyramid.divisions + (2 if isinstance(branch, PHOG) else 0)
        return side, side
    return 1, 1
