"""The training command: ``python -m lightning_modules.train +exp=cifar``."""

import contextlib
import gc
import json
import os
import sys
import traceback
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lightning_modules import run_folder, sweep, tables
from lightning_modules.cli import CONFIG_DIR, USER_ERRORS, collect_less_often, one_message
from lightning_modules.files import write_text


def train(config: DictConfig, folder: Path, map_cache: Path | None = None) -> float:
    """Run or finish the job in a claimed folder, and return its validation accuracy."""
    if not (folder / run_folder.METRICS).exists():
        (folder / run_folder.ERROR).unlink(missing_ok=True)
        try:
            from lightning_modules.job import launch

            launch(config, folder, map_cache)
        except Exception as error:
            with contextlib.suppress(OSError):
                write_text(folder / run_folder.ERROR, f"{error}\n\n{traceback.format_exc()}")
            raise
        # Lightning turns Ctrl-C into SystemExit.
        except (KeyboardInterrupt, SystemExit):
            print(f"\nInterrupted. Continue with resume={folder}", file=sys.stderr)
            sys.exit(130)
    # Under torchrun or SLURM, every process arrives here.
    metrics = json.loads((folder / run_folder.METRICS).read_text(encoding="utf-8"))
    if run_folder.is_first_process():
        print(tables.run_table(metrics, folder))
    return metrics["validation_accuracy"]


def _sweep_job(config: DictConfig, folder: Path, overrides: list[str]) -> float:
    """A failure becomes this job's row, and the other jobs go on."""
    root = Path(HydraConfig.get().sweep.dir).absolute()
    try:
        sweep.enroll(root, folder, overrides)
        return train(run_folder.start(folder, config), folder, root / sweep.MAPS)
    except Exception as error:
        detail = error if isinstance(error, USER_ERRORS) else traceback.format_exc()
        print(f"Error in job {folder.name}: {detail}", file=sys.stderr)
        return 0.0  # the worst score; NaN would end an Optuna search
    finally:
        sweep.write_summary(root)
        gc.collect()  # the trainer's cycles hold this job's data


@hydra.main(config_path=CONFIG_DIR, config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    hydra_config = HydraConfig.get()
    folder, overrides = Path(hydra_config.runtime.output_dir), list(hydra_config.overrides.task)
    if hydra_config.mode == RunMode.MULTIRUN and config.resume is None:
        return _sweep_job(config, folder, overrides)
    with one_message():
        if config.resume is None:
            return train(run_folder.start(folder, config), folder)
        with contextlib.suppress(OSError):
            os.rmdir(folder)  # Hydra has made a new one
        folder = Path(str(config.resume)).expanduser().absolute()
        return train(run_folder.resume(folder, config, overrides), folder)


if __name__ == "__main__":
    collect_less_often()
    main()
