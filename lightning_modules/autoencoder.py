"""One denoising layer of a stacked auto-encoder."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_modules.optimizer import Optimization
from lightning_modules.stack import dense_layer
from som_torch.checks import check_option
from som_torch.patches import as_pixels


class DenoisingAutoencoder(pl.LightningModule):
    """Learns to rebuild its input from a corrupted copy. Batches are inputs or ``(inputs, ...)``.

    Args:
        in_features: The number of values in one input, after `below`.
        width: The number of hidden units.
        corruption: Applied to each batch before it is flattened, so `SOMCorruption` sees images.
        below: Layers that are already trained; they turn a batch into this layer's inputs.
        activation: ``"sigmoid"``, ``"relu"``, ``"gelu"`` or ``"tanh"``.
        loss: ``"cross_entropy"`` or ``"squared_error"`` behind a sigmoid, for inputs in 0 to 1, or
            ``"linear_squared_error"`` for any inputs. Summed over an input's values.
        tied: Whether the decoder's weight is the transpose of the encoder's.
        optimization: The optimizer and its rates.

    Attributes:
        encoder: The linear layer and its activation, as an `nn.Sequential`.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        corruption: nn.Module | None = None,
        below: nn.Module | None = None,
        activation: str = "sigmoid",
        loss: str = "cross_entropy",
        tied: bool = True,
        optimization: Optimization | None = None,
    ) -> None:
        super().__init__()
        check_option("loss", loss, ("cross_entropy", "squared_error", "linear_squared_error"))
        self.corruption, self.loss = corruption, loss
        self.optimization = optimization or Optimization()
        # In a tuple, so that it is neither optimized, nor saved again, nor expected by DDP.
        self._below = (below,)
        self.encoder = dense_layer(in_features, width, activation)
        self.decoder_bias = nn.Parameter(torch.zeros(in_features))
        self.decoder_weight = None if tied else nn.Parameter(self._weight.detach().clone())

    @property
    def _weight(self) -> Any:
        return self.encoder[0].weight

    def forward(self, x: Tensor) -> Tensor:
        """The hidden code of clean inputs."""
        return self.encoder(as_pixels(x).flatten(1))

    def reconstruction_loss(self, x: Tensor) -> Tensor:
        """The mean loss of rebuilding `x` from a new corruption of it."""
        code = self(x if self.corruption is None else self.corruption(x))
        weight = self._weight if self.decoder_weight is None else self.decoder_weight
        logits, target = torch.addmm(self.decoder_bias, code, weight).to(x.dtype), x.flatten(1)
        if self.loss == "cross_entropy":
            return F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / len(x)
        output = logits.sigmoid() if self.loss == "squared_error" else logits
        return F.mse_loss(output, target, reduction="sum") / (2 * len(x))

    def _step(self, name: str, batch: Tensor | Sequence[Tensor]) -> Tensor:
        x = as_pixels(batch if isinstance(batch, Tensor) else batch[0])
        if self._below[0] is not None:
            with torch.no_grad():
                x = self._below[0](x)
        loss = self.reconstruction_loss(x)
        self.log(name, loss, prog_bar=True, batch_size=len(x))
        return loss

    def on_fit_start(self) -> None:
        if self._below[0] is not None:
            self._below[0].to(self.device)

    def training_step(self, batch: Tensor | Sequence[Tensor], index: int) -> Tensor:
        return self._step("loss", batch)

    def validation_step(self, batch: Tensor | Sequence[Tensor], index: int) -> None:
        self._step("val_loss", batch)

    def configure_optimizers(self) -> Any:
        return self.optimization.configure(self)
