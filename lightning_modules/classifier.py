"""A softmax layer on a pre-trained stack."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_modules.optimizer import Optimization
from lightning_modules.scoring import ScoredClassifier
from som_torch.checks import check_number
from som_torch.patches import as_pixels


class StackedClassifier(ScoredClassifier):
    """Trains `head` on `stack`, and the stack too unless it is `frozen`.

    Args:
        stack: The pre-trained layers, from a batch of inputs to ``(B, head.in_features)``.
        head: The output layer.
        frozen: Whether to train the head alone: the paper's "before fine-tuning".
        input_dropout: The share of input values to drop in training.
        dropout: Likewise for the inputs of each later linear layer.
        label_smoothing: As in `F.cross_entropy`.
        adversarial: The length of a step up the loss's gradient that each training input takes.
        optimization: The optimizer and its rates.
    """

    def __init__(
        self,
        stack: nn.Sequential,
        head: nn.Linear,
        frozen: bool = False,
        input_dropout: float = 0.0,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        adversarial: float = 0.0,
        optimization: Optimization | None = None,
    ) -> None:
        super().__init__(head.out_features)
        self.stack, self.head, self.frozen = stack, head, frozen
        self.input_dropout = check_number("input_dropout", input_dropout, most=0.99)
        self.dropout = check_number("dropout", dropout, most=0.99)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, most=1)
        self.adversarial = check_number("adversarial", adversarial)
        self.optimization = optimization or Optimization()

    def forward(self, x: Tensor) -> Tensor:
        """``(B, classes)`` logits."""
        x, rate = as_pixels(x), self.input_dropout
        for layer in (*self.stack, self.head):
            if isinstance(layer, nn.Linear):
                if self.training and rate:
                    # Several times faster on a CPU than F.dropout's Bernoulli draws.
                    x = x * torch.rand_like(x).ge_(rate).div_(1 - rate)
                rate = self.dropout
            x = layer(x)
        return x

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.frozen:
            self._thawed = [p for p in self.stack.parameters() if p.requires_grad]
            self.stack.requires_grad_(False)

    def teardown(self, stage: str) -> None:
        for parameter in self._thawed if stage == "fit" and self.frozen else []:
            parameter.requires_grad_(True)

    def _worsened(self, x: Tensor, labels: Tensor) -> Tensor:
        x = as_pixels(x).detach().requires_grad_()
        loss = F.cross_entropy(self.head(self.stack(x)), labels, reduction="sum")
        slope = torch.autograd.grad(loss, x)[0].flatten(1)
        return x.detach() + self.adversarial * F.normalize(slope).view_as(x)

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        x = self._worsened(batch[0], batch[1]) if self.adversarial else batch[0]
        loss = F.cross_entropy(self(x), batch[1], label_smoothing=self.label_smoothing)
        self.log("loss", loss, prog_bar=True, batch_size=len(batch[1]))
        return loss

    def configure_optimizers(self) -> Any:
        return self.optimization.configure(self)
