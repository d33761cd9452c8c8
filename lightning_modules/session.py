"""A run in progress: its processes, its resumable stages and its trainers."""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Callback, TQDMProgressBar
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_modules.checkpoint import load, save
from lightning_modules.data.splits import Split
from lightning_modules.files import write_text
from lightning_modules.run_folder import WORK
from som_torch.distributed import active_group, all_gather


class _AtomicIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        save(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load(Path(path))


class _EveryEpoch(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not all(parameter.sum().isfinite() for parameter in module.parameters()):
            raise ValueError(
                f"training diverged in epoch {trainer.current_epoch + 1}; lower the lr"
            )
        trainer.save_checkpoint(self.path)


class Run:
    """Every stage and epoch seeds itself, so a resumed run draws the same numbers."""

    def __init__(
        self, folder: Path, seed: int, trainer: dict[str, Any], device: torch.device, parallel: bool
    ) -> None:
        self.folder, self.work, self.seed, self.device = folder, folder / WORK, seed, device
        self.trainer_options = trainer
        self.group = active_group(parallel)
        self.rank = torch.distributed.get_rank() if self.group else 0
        self.world_size = torch.distributed.get_world_size() if self.group else 1
        self.shows_progress = bool(trainer.get("enable_progress_bar", True)) and self.rank == 0
        self.seconds: dict[str, float] = {}

    def reseed(self, *labels: Any) -> None:
        torch.manual_seed(zlib.crc32(repr((self.seed, *labels)).encode()))

    def barrier(self) -> None:
        all_gather(None, self.group)

    def shard(self, items: Any) -> Any:
        """This process's share, with no padding."""
        return items[self.rank :: self.world_size]

    def progress(self, items: Iterable[Any], label: str, total: int) -> Iterable[Any]:
        return tqdm(items, label, total, disable=not self.shows_progress)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def stage(
        self,
        name: str,
        module: nn.Module | None,
        work: Callable[[], Any],
        shared: Path | None = None,
    ) -> Any:
        """Do `work`, or restore its result and the module that it trained from an earlier attempt.

        `shared` is a second place for the same, where other runs look too.
        """
        paths = [self.work / f"{name}.ckpt", *([shared] if shared else [])]
        found = next((path for path in paths if path.exists()), None)
        if all(all_gather(found is not None, self.group)) and found:
            saved = load(found)
            self.seconds[name] = saved["seconds"] if found != shared else 0.0
            if module is not None:
                module.load_state_dict(saved["state_dict"])
            return saved["result"]
        self.reseed(name)
        with self.timed(name):
            result = work()
        self.barrier()
        if self.rank == 0:
            state = None if module is None else module.state_dict()
            for path in paths:
                save(path, {"state_dict": state, "result": result, "seconds": self.seconds[name]})
            self.epoch_file(name).unlink(missing_ok=True)
        return result

    def check_same_data(self, fingerprint: int) -> None:
        """Saved features and stages belong to the images that they were made from."""
        path = self.work / "data.txt"
        has_work = any(self.work.glob("*.ckpt")) or any(self.work.glob("*.f16"))
        if has_work and path.exists() and path.read_text() != str(fingerprint):
            raise ValueError(
                f"the training data has changed since the run in {self.folder} began; "
                "restore it, or start a new run"
            )
        self.barrier()
        if self.rank == 0:
            write_text(path, str(fingerprint))

    def epoch_file(self, name: str) -> Path:
        return self.work / f"{name}-epoch.ckpt"

    def trainer(self, label: str, callbacks: Iterable[Callback] = (), **fixed: Any) -> pl.Trainer:
        """Lightning's Trainer with the user's ``trainer`` options, in the processes that exist."""
        options = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "default_root_dir": self.folder,
            **self.trainer_options,
            "strategy": "ddp" if self.group else "auto",
            "use_distributed_sampler": False,
            "enable_progress_bar": self.shows_progress,
            **fixed,
        }
        bars = [_LabeledBar(label)] if options["enable_progress_bar"] else []
        return pl.Trainer(callbacks=[*callbacks, *bars], plugins=[_AtomicIO()], **options)

    def fit(
        self, name: str, module: pl.LightningModule, split: Split, epochs: int, batch_size: int
    ) -> None:
        """Train by gradients, from the last finished epoch. ``trainer.max_epochs`` overrides."""
        path, override = self.epoch_file(name), self.trainer_options.get("max_epochs")
        epochs = epochs if override is None else override
        trainer = self.trainer(name, [_EveryEpoch(path)], max_epochs=epochs)
        batches = _Batches(self, name, trainer, split, batch_size)
        resumed = all(all_gather(path.exists(), self.group))
        trainer.fit(module.train(), batches, ckpt_path=path if resumed else None)
        module.eval().to(self.device)


class _Batches:
    """Shuffled batches, each shared among the processes. A batch is one gather from the store."""

    def __init__(self, run: Run, name: str, trainer: pl.Trainer, split: Split, size: int) -> None:
        self.run, self.name, self.trainer, self.split = run, name, trainer, split
        self.count = -(-len(split) // size)
        if len(split) // self.count < run.world_size:
            raise ValueError(f"batch_size={size} is too small for {run.world_size} processes")

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.run.reseed(self.name, self.trainer.current_epoch)
        order = torch.randperm(len(self.split))
        self.run.reseed(self.name, self.trainer.current_epoch, self.run.rank)
        for rows in order.tensor_split(self.count):
            batch = self.split[self.run.shard(rows)]
            yield batch.load()[0], batch.labels


class _LabeledBar(TQDMProgressBar):
    def __init__(self, label: str) -> None:
        super().__init__(refresh_rate=20)
        self.label = label

    def on_train_epoch_start(self, trainer: pl.Trainer, *arguments: Any) -> None:
        super().on_train_epoch_start(trainer, *arguments)
        epoch = f"{trainer.current_epoch + 1}/{trainer.max_epochs}"
        self.train_progress_bar.set_description(f"{self.label} {epoch}")

    def init_validation_tqdm(self) -> Any:
        return tqdm(disable=True)
