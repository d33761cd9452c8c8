"""Sets of images, and how they are ordered and divided."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_modules.data.images import ImageFormat


@dataclass(frozen=True)
class Split:
    """Some of the images of a store, which may be a memory map. Selecting copies no pixels."""

    store: Tensor
    """``(N, C, H, W)``, uint8 or floats in 0 to 1."""
    index: Tensor
    labels: Tensor
    sizes: Tensor | None = None
    """For the whole store, like `names`."""
    names: list[str] | None = None

    @classmethod
    def of(
        cls, store: Tensor, labels: Any = None, sizes: Tensor | None = None, names: Any = None
    ) -> "Split":
        labels = torch.zeros(len(store)) if labels is None else torch.as_tensor(labels)
        return cls(store, torch.arange(len(store)), labels.long(), sizes, names)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Any) -> "Split":
        return replace(self, index=self.index[which], labels=self.labels[which])

    def load(self) -> tuple[Tensor, Tensor | None]:
        """The images, and their sizes if any is padded."""
        images = self.store.index_select(0, self.index.to(self.store.device))
        return images, None if self.sizes is None else self.sizes[self.index]

    def batches(self, size: int) -> Iterator["Split"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def paths(self) -> list[str]:
        """Each image's file, or its row in the array that it came from."""
        return [str(i) if self.names is None else self.names[i] for i in self.index.tolist()]

    def mixed(self, seed: int) -> "Split":
        """In a seeded order in which every stretch holds each class in its proportion."""
        rng, labels = np.random.default_rng(seed), self.labels.numpy()
        places = np.empty(len(labels))
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            # Every class starts at 0, so that even a short first stretch has all of them.
            places[members] = rng.permutation(len(members)) / len(members)
        return self[torch.from_numpy(np.lexsort((rng.random(len(labels)), places)))]


@dataclass(frozen=True)
class Data:
    train: Split
    test: Split
    classes: list[str]
    unlabeled: Split | None = None
    spare: Split | None = None
    """Training images that `data.train_size` left out."""

    def fingerprint(self) -> int:
        """A checksum of all that training sees, in the order in which it sees it."""
        value = zlib.crc32(repr((self.classes, self.format)).encode())
        for split in filter(None, (self.train, self.unlabeled)):
            for part in (split.index, split.labels, *split.store.split(1024)):
                value = zlib.crc32(part.contiguous().numpy().data, value)
        return value

    @property
    def format(self) -> ImageFormat:
        return ImageFormat(*self.train.store.shape[1:])
