"""Checkpoint files, which hold tensors and plain values only, and the model of a finished run."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from lightning_modules.build import build_model
from lightning_modules.data.images import ImageFormat
from lightning_modules.files import atomic
from lightning_modules.model import ImageClassifier
from lightning_modules.run_folder import MODEL

FORMAT_VERSION = 1
_VERSION_KEY = "som_torch_format"


def save(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save({_VERSION_KEY: FORMAT_VERSION, **content}, buffer)
    with atomic(path) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    """The content, on the CPU."""
    with path.open("rb") as file:
        magic = file.read(4)
    if not b"PK\x03\x04".startswith(magic):
        raise ValueError(f"{path} is a foreign file, not a som_torch checkpoint")
    try:
        # torch.load does not look at the checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
    except (zipfile.BadZipFile, EOFError, OSError) as error:
        raise ValueError(f"{path} is truncated or damaged") from error
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        content = None
    if not isinstance(content, dict) or _VERSION_KEY not in content:
        raise ValueError(f"{path} is a foreign file, not a som_torch checkpoint")
    if content[_VERSION_KEY] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {content[_VERSION_KEY]}, and this som_torch reads "
            f"{FORMAT_VERSION}; upgrade som_torch"
        )
    return content


def save_model(path: Path, model: ImageClassifier, config: Any, state: dict[str, Any]) -> None:
    content = {
        "config": OmegaConf.to_container(config),
        "image_format": list(model.format),
        "classes": model.classes,
        "state_dict": {name: value.cpu() for name, value in state.items()},
    }
    save(path, content)


def load_model(run: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of a run's model file."""
    path = Path(run).expanduser()
    path = path / MODEL if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"{run} is not a finished run: there is no {path}")
    content = load(path)
    if "image_format" not in content:
        raise ValueError(f"{path} is a stage of an unfinished run, not a model")
    return content


def load_run(run: str | os.PathLike[str]) -> ImageClassifier:
    """A finished run's `ImageClassifier`, on the CPU and in eval mode, with all its preprocessing.

    `run` is the run's folder or a model file in it.
    """
    content = load_model(run)
    config, image_format = (
        OmegaConf.create(content["config"]),
        ImageFormat(*content["image_format"]),
    )
    # Building draws starting weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        model = build_model(config, image_format, content["classes"])
    model.load_state_dict(content["state_dict"])
    return model.eval()
