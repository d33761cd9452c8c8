"""Scoring a model on a split, with every image counted once however many processes there are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_confusion_matrix

from lightning_modules.data.splits import Split
from lightning_modules.model import ImageClassifier
from lightning_modules.session import Run
from som_torch.distributed import all_sum


@torch.no_grad()
def class_scores(
    run: Run, model: ImageClassifier, split: Split, heads: Sequence[nn.Module] = ()
) -> Tensor:
    """``(heads, images, classes)``, from the model's own head unless others are given."""
    heads = [head.to(run.device) for head in heads or [model.head]]
    scores = torch.zeros(len(heads), len(split), len(model.classes), device=run.device)
    for rows in run.shard(torch.arange(len(split))).split(model.batch_size):
        if len(rows):
            features = model.encode(*split[rows].load(), model.views).mean(1)
            scores[:, rows] = torch.stack([head(features) for head in heads])
    return all_sum(scores, run.group).cpu()


def confusions(scores: Tensor, labels: Tensor) -> Tensor:
    """``(heads, true class, predicted class)``"""
    classes = scores.shape[2]
    return torch.stack([multiclass_confusion_matrix(s.argmax(1), labels, classes) for s in scores])


def accuracy(run: Run, model: ImageClassifier, split: Split) -> float:
    return int((class_scores(run, model, split)[0].argmax(1) == split.labels).sum()) / len(split)


def test_metrics(matrices: Tensor) -> dict[str, Any]:
    right, totals = matrices.diagonal(dim1=1, dim2=2).double(), matrices.sum(2)
    overall = right.sum(1) / totals.sum(1)
    metrics: dict[str, Any] = {
        "test_accuracy": float(overall.mean()),
        "test_mean_class_accuracy": float((right / totals).nanmean()),
    }
    if len(matrices) > 1:
        metrics |= {"test_accuracy_std": float(overall.std()), "test_accuracies": overall.tolist()}
    return metrics
