"""Config to a recipe, checked before any work starts."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from lightning_modules import checkpoint
from lightning_modules.autoencoder import DenoisingAutoencoder
from lightning_modules.build import build_views, levels, plain
from lightning_modules.classifier import StackedClassifier
from lightning_modules.model import ImageClassifier
from lightning_modules.optimizer import Optimization
from lightning_modules.recipes.autoencoder import AutoencoderRecipe, Phase
from lightning_modules.recipes.maps import MapTraining
from lightning_modules.recipes.patches import PatchRecipe
from lightning_modules.run_folder import differences
from som_torch import MaskCorruption, SOMCorruption
from som_torch.checks import check_count, check_number, check_option


def _validation(config: Any) -> float:
    return check_number("data.validation", config.data.validation, most=0.9, positive=True)


def patch_recipe(config: Any, model: ImageClassifier, map_cache: Path | None) -> PatchRecipe:
    maps, earlier = [], None
    if config.features == "som":
        for som in (level.som for level in levels(config)):
            maps.append(
                MapTraining(som.rule, som.patches, som.epochs, plain(som.sigma), som.control)
            )
        if config.som.from_run is not None:
            earlier = _earlier_maps(config, model)
    if map_cache is not None:
        identity = OmegaConf.to_yaml([config.seed, config.data, _map_settings(config)])
        map_cache /= f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.ckpt"
    svm, views = config.svm, build_views(config.views.train)
    return PatchRecipe(
        maps,
        earlier,
        map_cache,
        views,
        _validation(config),
        svm.subsets,
        plain(svm.C),
        svm.loss,
        svm.tolerance,
    )


def _map_settings(config: Any) -> Any:
    """What the fitted maps depend on: not the pooling or coding after them, nor a shuffle."""
    settings = OmegaConf.create({key: plain(config[key]) for key in ("patch", "som", "stack")})
    del settings.som["from_run"]
    if settings.som.control == "shuffled":
        settings.som.control = "none"
    if config.stack is None:
        for key in ("output", "threshold", "temperature"):
            del settings.som[key]
    else:
        settings.update({"lower": plain(levels(config)[1].pyramid), "power": config.svm.power})
    return settings


def _earlier_maps(config: Any, model: ImageClassifier) -> dict[str, Any]:
    run = config.som.from_run
    content = checkpoint.load_model(run)
    theirs = OmegaConf.create(content["config"])
    if (theirs.pipeline, theirs.features) != ("patches", "som"):
        raise ValueError(f"som.from_run={run} has no map")
    if theirs.som.control == "shuffled" and config.som.control != "shuffled":
        raise ValueError(f"som.from_run={run} has shuffled units")
    wanted, found = _map_settings(config), _map_settings(theirs)
    for key in differences(wanted, found):
        raise ValueError(
            f"som.from_run={run} has {key}={OmegaConf.select(found, key)}, "
            f"and this job {OmegaConf.select(wanted, key)}"
        )
    if content["image_format"][0] != model.format.channels and not config.patch.gray:
        raise ValueError(
            f"som.from_run={run} saw images with {content['image_format'][0]} channel(s), "
            f"and these have {model.format.channels}"
        )
    state = content["state_dict"].items()
    return {key.removeprefix("features."): v for key, v in state if key.startswith("features.")}


def build_corruption(config: Any) -> nn.Module | None:
    check_option("corruption.method", config.method, ("none", "mask", "som"))
    # Both are built, and so checked, because the run's pictures show both.
    som, mask = SOMCorruption(plain(config.grid), config.threshold), MaskCorruption(config.rate)
    return {"none": None, "mask": mask, "som": som}[config.method]


def _optimization(phase: Any) -> Optimization:
    return Optimization(phase.optimizer, phase.lr, phase.weight_decay, phase.schedule)


def autoencoder_recipe(
    config: Any, model: ImageClassifier, keep_pretrained: Callable[[dict[str, Any]], None]
) -> AutoencoderRecipe:
    stack, settings = model.features, config.autoencoder
    assert isinstance(stack, nn.Sequential)
    check_option(
        "autoencoder.matmul_precision", settings.matmul_precision, ("highest", "high", "medium")
    )
    check_count("the number of autoencoder.upper_rates", len(settings.upper_rates))
    layers = []
    for depth in range(len(settings.widths)):
        own: Any = stack[1 + 2 * depth : 3 + 2 * depth]
        corruption, loss = build_corruption(config.corruption), settings.loss
        if depth:
            rate = settings.upper_rates[min(depth, len(settings.upper_rates)) - 1]
            corruption = None if corruption is None else MaskCorruption(rate)
            # Only a sigmoid's outputs lie in 0 to 1, as the other losses need.
            loss = loss if settings.activation == "sigmoid" else "linear_squared_error"
        layer = DenoisingAutoencoder(
            own[0].in_features,
            own[0].out_features,
            corruption,
            stack[: 1 + 2 * depth] if depth else None,
            settings.activation,
            loss,
            settings.tied,
            _optimization(config.pretrain),
        )
        layer.encoder = own
        layers.append(layer)

    tune = config.finetune
    softmax = StackedClassifier(stack, model.head, True, optimization=_optimization(config.softmax))
    regularizers = tune.input_dropout, tune.dropout, tune.label_smoothing, tune.adversarial
    fine_tuning = StackedClassifier(stack, model.head, False, *regularizers, _optimization(tune))
    phases = {
        name: Phase(
            check_count(f"{name}.epochs", config[name].epochs, least=0),
            check_count(f"{name}.batch_size", config[name].batch_size),
        )
        for name in ("pretrain", "softmax", "finetune")
    }
    return AutoencoderRecipe(
        layers,
        softmax,
        fine_tuning,
        phases,
        _validation(config),
        settings.matmul_precision,
        keep_pretrained,
    )
