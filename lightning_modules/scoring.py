"""Validation and test steps for any classifier."""

from collections.abc import Sequence

import pytorch_lightning as pl
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from som_torch.checks import check_count


class ScoredClassifier(pl.LightningModule):
    """Logs ``val_accuracy`` and ``test_accuracy`` over ``(inputs, labels)`` batches."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.accuracy = MulticlassAccuracy(check_count("classes", classes, 2), average="micro")

    def _score(self, name: str, batch: Sequence[Tensor]) -> None:
        inputs, labels = batch[:2]
        if len(labels):
            self.accuracy.update(self(inputs).argmax(-1), labels.flatten())
        self.log(name, self.accuracy, prog_bar=True, batch_size=len(labels))

    def validation_step(self, batch: Sequence[Tensor], index: int) -> None:
        self._score("val_accuracy", batch)

    def test_step(self, batch: Sequence[Tensor], index: int) -> None:
        self._score("test_accuracy", batch)

    def predict_step(self, batch: Tensor | Sequence[Tensor], index: int) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])
