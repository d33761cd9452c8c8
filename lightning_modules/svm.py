"""The linear SVM."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.design_matrix import DesignMatrix
from lightning_modules.scoring import ScoredClassifier
from lightning_modules.svm_solver import LOSSES, iterates
from som_torch.checks import check_count, check_number, check_option
from som_torch.distributed import active_group


class LinearSVM(ScoredClassifier):
    """One-against-rest linear SVMs with the objective of scikit-learn's `LinearSVC`.

    That is ``(|w|^2 + b^2) / 2 + C * sum(loss)`` for each class. An epoch gathers the batches of
    ``(features, labels)`` without copying large ones, and then solves to convergence, so their
    size does not matter and there is no learning rate. Features may be float16 memory maps.

    Args:
        in_features: The length of a row of features.
        classes: The number of classes; labels are 0 to ``classes - 1``.
        C: The weight of the loss, or several in rising order. Those take an epoch each, until the
            accuracy on the validation loader stops rising, and the best one's solution is kept.
        loss: ``"squared_hinge"`` or ``"hinge"``.
        standardize: Whether to solve for standardized features, with the bias all but free (an
            ``intercept_scaling`` of ``sqrt(in_features)``). `linear` still takes raw features.
        tolerance: Stop once each class's objective is proven within this share of its minimum.
        max_iterations: Stop with a warning after this many passes.

    Attributes:
        linear: The trained `nn.Linear`. A new fit starts from its weights.
        best_C: The C that it was solved for.
        best_accuracy: Its accuracy on the validation loader, if there was one.
        iterations: The number of passes of the latest solution.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        C: float | Sequence[float] = 1.0,
        loss: str = "squared_hinge",
        standardize: bool = False,
        tolerance: float = 5e-4,
        max_iterations: int = 5000,
    ) -> None:
        super().__init__(classes)
        check_option("loss", loss, LOSSES)
        values = C if isinstance(C, Sequence) else [C]
        self.penalties = sorted(check_number("C", value, positive=True) for value in values)
        check_count("the number of values for C", len(self.penalties))
        self.loss, self.standardize = loss, standardize
        self.tolerance = check_number("tolerance", tolerance, positive=True)
        self.max_iterations = check_count("max_iterations", max_iterations)
        in_features = check_count("in_features", in_features)
        settings = {"C": self.penalties, "loss": loss, "standardize": standardize}
        limits = {"tolerance": self.tolerance, "max_iterations": self.max_iterations}
        self.save_hyperparameters(
            {"in_features": in_features, "classes": int(classes), **settings, **limits}
        )
        self.automatic_optimization = False
        self.linear = nn.Linear(in_features, classes)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.best_C: float | None = None
        self.best_accuracy: float | None = None
        self.iterations = 0

    def forward(self, features: Tensor) -> Tensor:
        """``(..., classes)`` scores; the largest is the prediction."""
        return self.linear(features.to(self.linear.weight.dtype))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The solver sets the weights. Stepping this only advances Lightning's step count, without
        # which it writes no checkpoint.
        return torch.optim.SGD(self.parameters(), lr=0.0)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        # `DesignMatrix` decides whether the training features fit on the device.
        return (
            batch
            if self.trainer.training
            else super().transfer_batch_to_device(batch, device, index)
        )

    def on_train_start(self) -> None:
        if len(self.penalties) > 1 and not self.trainer.enable_validation:
            raise ValueError(f"choosing among C={self.penalties} needs a validation loader")
        self._batches: list[tuple[Tensor, Tensor]] = []
        self._problem: tuple[DesignMatrix, Tensor] | None = None
        self._tried: list[tuple[float, float, dict[str, Tensor]]] = []
        self.best_accuracy = None

    def training_step(self, batch: Sequence[Tensor], index: int) -> None:
        if self._problem is None:
            self._gather(batch[0].detach(), batch[1])
        if self.trainer.is_last_batch or index + 1 == self.trainer.num_training_batches:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                self._problem = self._problem or self._assemble()
                self.best_C = self.penalties[len(self._tried)]
                self._solve(*self._problem, self.best_C)
            self.optimizers().step()  # type: ignore[union-attr]

    def _gather(self, features: Tensor, labels: Tensor) -> None:
        if features.shape != (len(labels), self.linear.in_features):
            raise ValueError(
                f"features must have shape ({len(labels)}, {self.linear.in_features}), "
                f"got {tuple(features.shape)}"
            )
        wrong = (labels < 0) | (labels >= self.linear.out_features)
        if wrong.any():
            raise ValueError(
                f"labels must be 0 to {self.linear.out_features - 1}, got {labels[wrong][0].item()}"
            )
        stored = features if features.dtype == torch.float16 else features.float()
        self._batches.append((stored.contiguous(), labels.flatten()))

    def _assemble(self) -> tuple[DesignMatrix, Tensor]:
        blocks, labels = map(list, zip(*self._batches, strict=True))
        self._batches = []
        if len(blocks) > 1 and blocks[0].numel() < 1 << 24:
            blocks = [torch.cat(blocks)]  # small batches would make every pass slow
        group = active_group(self.trainer.world_size > 1)
        classes = torch.arange(self.linear.out_features, device=self.device)
        signs = (torch.cat(labels).to(self.device) == classes[:, None]).float() * 2 - 1
        return DesignMatrix(blocks, self.standardize, self.device, group), signs

    def _solve(self, matrix: DesignMatrix, signs: Tensor, C: float) -> None:
        start = matrix.fold(self.linear.weight.float(), self.linear.bias.float())
        path = iterates(matrix, signs, start, C, LOSSES[self.loss])
        for self.iterations, latest in enumerate(itertools.islice(path, self.max_iterations), 1):  # noqa: B020
            if latest.gap <= self.tolerance:
                break
            if math.isnan(latest.gap):
                raise ValueError(
                    f"the SVM with C={C:g} left the range of float32; standardize the features "
                    "or lower C"
                )
        else:
            warnings.warn(
                f"the SVM with C={C:g} stopped after max_iterations={self.max_iterations}, up to "
                f"{latest.gap:.2%} above its minimum; standardize the features or lower C",
                stacklevel=1,
            )
        weight, bias = matrix.unfold(latest.weights)
        self.linear.weight.copy_(weight)
        self.linear.bias.copy_(bias)

    def on_train_epoch_end(self) -> None:
        accuracy = self.trainer.callback_metrics.get("val_accuracy")
        if accuracy is None or not self.trainer.enable_validation:
            self.trainer.should_stop = True
            return
        state = {name: value.clone() for name, value in self.linear.state_dict().items()}
        self._tried.append((float(accuracy), self.penalties[len(self._tried)], state))
        best = max(range(len(self._tried)), key=lambda index: self._tried[index][0])
        self.best_accuracy, self.best_C, state = self._tried[best]
        # One tie or slight dip may be noise; a clear fall or a second miss is not.
        worse = float(accuracy) < self.best_accuracy - 0.005 or len(self._tried) > best + 2
        last = len(self._tried) in (len(self.penalties), self.trainer.max_epochs)
        if worse or last:
            self.linear.load_state_dict(state)
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self._problem, self._tried = None, []
