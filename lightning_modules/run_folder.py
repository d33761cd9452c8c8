"""Starting and resuming a run's folder. Imports nothing slow, so a run is resumable at once."""

import contextlib
import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from lightning_modules.files import PARTIAL, write_text

CONFIG, METRICS, MODEL, ERROR, WORK = (
    "config.yaml",
    "metrics.json",
    "model.ckpt",
    "error.txt",
    "work",
)

_PATHS = "data.path", "data.root", "data.unlabeled", "som.from_run"
# Where the data lies and what computes do not define the result.
_MAY_CHANGE = (
    "resume",
    "data.path",
    "data.root",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.enable_progress_bar",
)


def is_first_process() -> bool:
    """False for the other processes that torchrun or srun start with the same command."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def _settled(config: DictConfig) -> DictConfig:
    """With every interpolation and relative path resolved, so that it means the same later."""
    settled = OmegaConf.create(OmegaConf.to_container(config, resolve=True))
    assert isinstance(settled, DictConfig)
    for key in _PATHS:
        if (path := OmegaConf.select(settled, key)) is not None:
            OmegaConf.update(settled, key, str(Path(str(path)).expanduser().absolute()))
    return settled


def start(folder: Path, config: DictConfig) -> DictConfig:
    """Claim a folder that is empty, or whose run failed before it had anything to keep."""
    if (folder / METRICS).exists():
        raise FileExistsError(f"{folder} holds a finished run; choose another hydra.run.dir")
    config = _settled(config)
    config.resume = None
    if not is_first_process():
        return config
    names = {path.name for path in folder.glob("*") if path.suffix != PARTIAL}
    if any(folder.glob(f"{WORK}/*.ckpt")) or names in ({CONFIG}, {CONFIG, WORK}):
        raise FileExistsError(f"{folder} holds an unfinished run; continue it with resume={folder}")
    if names and names - {WORK} != {CONFIG, ERROR}:
        raise FileExistsError(f"{folder} is not empty; choose another hydra.run.dir")
    write_text(folder / CONFIG, OmegaConf.to_yaml(config))
    return config


def resume(folder: Path, given: DictConfig, overrides: list[str]) -> DictConfig:
    """The run's own config. The command may repeat the run's settings, but not alter them."""
    keys = [override.partition("=")[0].lstrip("+~") for override in overrides]
    others = [key for key in keys if key not in _MAY_CHANGE]
    if not (folder / CONFIG).is_file():
        if not others:
            raise FileNotFoundError(f"resume={folder} is not a run folder: it has no {CONFIG}")
        return start(folder, given)
    stored, given = read_config(folder), _settled(given)
    changed = [
        name
        for name in differences(given, stored)
        if name not in _MAY_CHANGE and any(_sets(key, name) for key in others)
    ]
    if changed:
        raise ValueError(f"a resumed run keeps its settings, and {', '.join(changed)} would change")
    for key in set(keys) - {*others, "resume"}:
        OmegaConf.update(stored, key, OmegaConf.select(given, key))
    return stored


def _sets(key: str, name: str) -> bool:
    return key in ("exp", "sweep", name) or name.startswith(f"{key}.")


def read_config(folder: Path) -> DictConfig:
    with contextlib.suppress(yaml.YAMLError, UnicodeError):
        config = OmegaConf.load(folder / CONFIG)
        if isinstance(config, DictConfig) and {"pipeline", "data", "trainer"} <= set(config):
            return config
    raise ValueError(f"{folder / CONFIG} is damaged, or not the config of a som_torch run")


def differences(a: Any, b: Any, prefix: str = "") -> list[str]:
    """The dotted keys whose values differ."""
    if not (isinstance(a, DictConfig) and isinstance(b, DictConfig)):
        return [] if a == b else [prefix.rstrip(".")]
    keys = dict.fromkeys([*a, *b])
    return [
        name for key in keys for name in differences(a.get(key), b.get(key), f"{prefix}{key!s}.")
    ]
