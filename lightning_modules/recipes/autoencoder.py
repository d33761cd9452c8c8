"""The auto-encoder paper's pipeline: pre-training, a softmax on the frozen stack, fine-tuning."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lightning_modules.autoencoder import DenoisingAutoencoder
from lightning_modules.classifier import StackedClassifier
from lightning_modules.data.splits import Data, Split
from lightning_modules.evaluation import accuracy
from lightning_modules.model import ImageClassifier
from lightning_modules.recipes import Trained, held_out
from lightning_modules.session import Run


class Phase(NamedTuple):
    epochs: int
    batch_size: int


@dataclass(frozen=True)
class AutoencoderRecipe:
    layers: Sequence[DenoisingAutoencoder]
    softmax: StackedClassifier
    fine_tuning: StackedClassifier
    phases: dict[str, Phase]
    validation: float
    matmul_precision: str
    keep_pretrained: Callable[[dict[str, Any]], None]

    def __call__(self, run: Run, data: Data, model: ImageClassifier) -> Trained:
        images = _resident(data.train, run.device)
        wanted = held_out(len(images), self.validation, len(data.classes))
        if data.spare is not None and len(data.spare) >= wanted:
            labeled, validation = images, data.spare
        else:
            labeled, validation = images[:-wanted], images[-wanted:]

        def train(name: str, module: Any, split: Split, phase: str) -> None:
            work = functools.partial(run.fit, name, module, split, *self.phases[phase])
            with _matmul_precision(self.matmul_precision):
                run.stage(name, module, work)
            model.eval().to(run.device)

        for number, layer in enumerate(self.layers, 1):
            train(f"layer{number}", layer, images, "pretrain")
        train("softmax", self.softmax, labeled, "softmax")
        self.keep_pretrained(copy.deepcopy(model.state_dict()))
        before = accuracy(run, model, data.test)
        train("finetune", self.fine_tuning, labeled, "finetune")
        metrics = {
            "validation_accuracy": accuracy(run, model, validation),
            "test_accuracy_before_fine_tuning": before,
            "labeled_images": len(labeled),
        }
        return Trained(metrics, [model.head])


def _resident(split: Split, device: torch.device) -> Split:
    """On the GPU if there is ample room, so that a batch costs no transfer."""
    fits = device.type == "cuda" and split.store.nbytes < torch.cuda.mem_get_info(device)[0] / 4
    return replace(split, store=split.store.to(device)) if fits else split


@contextlib.contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
