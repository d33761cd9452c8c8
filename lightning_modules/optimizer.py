"""How a network is optimized."""

from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch

from som_torch.checks import check_number, check_option


@dataclass(frozen=True)
class Optimization:
    """``"adamw"`` or ``"sgd"``, at a ``"constant"`` rate or in one ``"cycle"`` up and down."""

    optimizer: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.0
    schedule: str = "constant"

    def __post_init__(self) -> None:
        check_option("optimizer", self.optimizer, ("adamw", "sgd"))
        check_option("schedule", self.schedule, ("constant", "cycle"))
        check_number("lr", self.lr, positive=True)
        check_number("weight_decay", self.weight_decay)

    def configure(self, module: pl.LightningModule) -> Any:
        """The result of ``configure_optimizers`` for the module's trainable parameters."""
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        kind = torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.SGD
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        fused = not module.trainer.gradient_clip_val
        optimizer = kind(parameters, self.lr, weight_decay=self.weight_decay, fused=fused)
        if self.schedule == "constant":
            return optimizer
        steps = max(1, module.trainer.estimated_stepping_batches)

        def factor(step: int) -> float:
            return max(0.0, min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps), 1.0))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }
