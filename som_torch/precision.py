"""Learned statistics that stay in full precision inside a half-precision model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class FullPrecision(nn.Module):
    """A module whose float buffers follow `.to()` but never drop below float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            narrow = result.is_floating_point() and result.element_size() < 4
            return tensor.to(result.device, torch.float32) if narrow else result

        return super()._apply(convert, *args, **kwargs)
