"""Training features on disk, so that they may be larger than memory and survive a kill."""

import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_modules.data.images import View
from lightning_modules.data.splits import Split
from lightning_modules.files import atomic
from lightning_modules.model import ImageClassifier
from lightning_modules.session import Run
from som_torch.inputs import as_tensor


class _Loader:
    """Batches that Lightning takes as they are; it would read a list as several loaders."""

    def __init__(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Any:
        for features, labels in self.batches:
            yield features.mean(1, dtype=torch.float32) if features.dim() == 3 else features, labels


class FeatureStore:
    """This process's share of the training features: ``(images, views, width)`` float16 on disk."""

    def __init__(self, run: Run, split: Split, width: int, views: Sequence[View]) -> None:
        self.run, self.views, self.split = run, views, run.shard(split)
        self.path = run.work / f"features-{run.rank}-of-{run.world_size}.f16"
        self.shape = len(self.split), len(views), width
        needed, free = 2 * len(split) * len(views) * width, shutil.disk_usage(run.folder).free
        if not self.path.exists() and needed > free:
            raise OSError(
                f"{len(split) * len(views):,} rows of {width:,} features need "
                f"{needed / 1e9:,.1f} GB in {run.folder}, which has {free / 1e9:,.1f} GB free"
            )

    @torch.no_grad()
    def fill(self, model: ImageClassifier) -> None:
        if not self.path.exists():
            size = max(1, model.batch_size // len(self.views))
            batches = self.run.progress(
                self.split.batches(size), "Encoding", -(-len(self.split) // size)
            )
            with atomic(self.path) as file:
                for batch in batches:
                    images, sizes = batch.load()
                    file.write(model.encode(images, sizes, self.views).half().cpu().numpy().data)
        self.run.barrier()
        mapped = np.memmap(self.path, np.float16, "r", shape=self.shape) if self.shape[0] else None
        self.features = torch.empty(self.shape).half() if mapped is None else as_tensor(mapped)

    def _rows(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """This process's images among those from `start` to `stop` of the whole split."""
        mine = slice(len(self.run.shard(range(start))), len(self.run.shard(range(stop))))
        return self.features[mine], self.split.labels[mine]

    def training_batches(self, start: int, stop: int) -> _Loader:
        features, labels = self._rows(start, stop)
        return _Loader([(features.flatten(0, 1), labels.repeat_interleave(len(self.views)))])

    def validation_batches(self, start: int, stop: int) -> _Loader:
        """An image's views are averaged, as at test time."""
        features, labels = self._rows(start, stop)
        # Equally many on every process, which DDP expects.
        count = 1 + (stop - start) * self.shape[1] * self.shape[2] // (1 << 24)
        return _Loader(
            list(zip(features.tensor_split(count), labels.tensor_split(count), strict=True))
        )
