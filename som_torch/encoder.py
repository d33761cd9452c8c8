"""Patch extraction, normalization, the map and pooling as one pass."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from som_torch import encodings, functional, kernels
from som_torch.checks import check_images
from som_torch.kernels.reference import block_rows
from som_torch.patches import PatchExtractor, PatchNorm
from som_torch.pooling import RegionPool
from som_torch.som import SOM
from som_torch.whiten import Whiten


class PatchEncoder(nn.Module):
    """The result of ``nn.Sequential(*layers)``, without ever storing patches or distances.

    The layers are a `PatchExtractor`, then optionally a `PatchNorm` and a `Whiten`, then a map and
    a pooling layer. One kernel serves float32 maps with a ``"threshold"`` output, or with the
    Euclidean distance and a ``"winner"``, ``"soft"`` or ``"triangle"`` one. Other maps warn once
    and run layer by layer on a few images at a time, as does any map while it is learning or a
    gradient is needed.

    >>> from som_torch import PyramidHistogram, SOM1d
    >>> layers = PatchExtractor(4), PatchNorm(), SOM1d(48, 128), PyramidHistogram(128, levels=2)
    >>> PatchEncoder(*layers).eval()(torch.rand(5, 3, 32, 32)).shape
    torch.Size([5, 640])
    """

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        rest = list(layers)

        def take(kind: type) -> Any:
            return rest.pop(0) if rest and isinstance(rest[0], kind) else None

        self.extractor: PatchExtractor = take(PatchExtractor)
        self.norm: PatchNorm | None = take(PatchNorm)
        self.whiten: Whiten | None = take(Whiten)
        self.som: SOM = take(SOM)
        self.pool: RegionPool = take(RegionPool)
        if rest or None in (self.extractor, self.som, self.pool):
            raise TypeError(
                "layers must be a PatchExtractor, optionally a PatchNorm and a Whiten, a map and a "
                f"pooling layer, got {', '.join(type(layer).__name__ for layer in layers)}"
            )
        if self.som.output == "prototype":
            raise ValueError("pooling needs a value for each unit, got output='prototype'")
        grid, pool = self.som.grid, self.pool
        if pool.shape not in ((grid.rows, grid.cols), (1, grid.units)):
            raise ValueError(f"the map has shape {grid.shape} and the pooling layer {pool.shape}")
        if self.whiten is not None and self.whiten.out_features != self.som.in_features:
            raise ValueError(
                f"Whiten gives {self.whiten.out_features} features and the map takes "
                f"{self.som.in_features}"
            )

    @property
    def out_features(self) -> int:
        """The length of an image's features."""
        return self.pool.out_features(self._values_per_unit)

    @property
    def min_size(self) -> tuple[int, int]:
        """The least height and width with a patch for every division of the pooling layer."""
        (rows, cols), (down, across) = self.extractor.size, self.extractor.stride
        return rows + (self.pool.divisions - 1) * down, cols + (self.pool.divisions - 1) * across

    @property
    def _values_per_unit(self) -> int:
        return 2 if self.som.output == "threshold" else 1

    def prepare(self, patches: Tensor) -> Tensor:
        """Raw patches as the map sees them."""
        patches = patches if self.norm is None else self.norm(patches)
        return patches if self.whiten is None else self.whiten(patches)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        """`sizes` holds each image's own ``(height, width)``; the padding casts no votes."""
        check_images(images)
        features = self.extractor.features(images.shape[1])
        expected = (self.som if self.whiten is None else self.whiten).in_features
        if features != expected:
            raise ValueError(
                f"images with {images.shape[1]} channels give patches of {features} features, "
                f"and the map takes {expected}"
            )
        self.som._check_device(images)
        shape = self.extractor.grid_shape(images.shape[2], images.shape[3])
        shapes = None if sizes is None else self.extractor.grid_shapes(images, sizes)
        cells = self.pool.cells(images.shape[0], shape, shapes, images.device)

        codes = self.som.units * self._values_per_unit
        if not self._can_fuse(images):
            per_patch = features + (0 if self.som.output == "winner" else codes)
            return self._by_layers(images, shapes, block_rows(math.prod(shape) * per_patch, images))
        operands = self._operands(features)
        if torch.compiler.is_compiling():
            return self._fused(images, *cells, operands)
        step = block_rows(math.prod(images.shape[1:]) + self.pool.side**2 * codes, images)
        result = self.som.weight.new_empty((len(images), self.out_features))
        for start in range(0, len(images), step):
            part = slice(start, start + step)
            result[part] = self._fused(images[part], cells[0][part], cells[1][part], operands)
        return result

    def _can_fuse(self, images: Tensor) -> bool:
        som = self.som
        if som.learning or torch.onnx.is_in_onnx_export():
            return False
        if images.requires_grad and torch.is_grad_enabled() and som.output != "winner":
            return False
        euclidean = som._metric == functional.EUCLIDEAN and som.output != "distance"
        if not (euclidean or (som.output == "threshold" and som.missing == "error")):
            reason = f"distance={som.distance!r}, output={som.output!r}, missing={som.missing!r}"
        elif som.weight.dtype != torch.float32 or images.dtype not in (torch.float32, torch.uint8):
            reason = f"{images.dtype} images and a {som.weight.dtype} map"
        else:
            return True
        if not torch.compiler.is_compiling():
            kernels.warn_slow_path(f"PatchEncoder has no fused kernel for {reason}")
        return False

    def _operands(self, features: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weights, center and projection for the kernels."""
        weight, whiten = self.som.weight, self.whiten
        center = weight.new_zeros(features) if whiten is None else whiten.mean
        projection = None if whiten is None else whiten.matrix
        if self.som.output == "threshold":
            weight = encodings.filters(weight, self.som._metric)
            # A product is linear, so the whitening folds into the weights.
            with torch.autocast(weight.device.type, enabled=False):
                return (weight if projection is None else weight @ projection), center, None
        if self.som.output != "winner" and whiten is None:
            # Distances from products cancel less near the origin.
            return weight - weight.mean(0), weight.mean(0), None
        return weight, center, projection

    def _fused(
        self,
        images: Tensor,
        row_cells: Tensor,
        col_cells: Tensor,
        operands: tuple[Tensor, Tensor, Tensor | None],
    ) -> Tensor:
        extractor, som, pool = self.extractor, self.som, self.pool
        weight, center, projection = operands
        norm = [] if self.norm is None else self.norm.coefficients
        arguments = (
            extractor.pixels(images.detach()),
            row_cells,
            col_cells,
            pool.side,
            weight,
            extractor.size,
            extractor.stride,
            norm,
            center,
            projection,
        )
        if som.output == "winner":
            return pool.from_counts(kernels.patch_counts(*arguments), row_cells, col_cells)
        rule = som.output, som._code_parameter, pool.reduce == "max"
        return pool.from_cells(kernels.patch_codes(*arguments, *rule), row_cells, col_cells)

    def _by_layers(self, images: Tensor, shapes: Tensor | None, step: int) -> Tensor:
        """A learning map takes one step for the whole batch, as it does in a Sequential."""
        results, totals = [], None
        whole = torch.compiler.is_compiling()
        for index, part in enumerate([images] if whole else images.split(step)):
            own = None if shapes is None else shapes[index * step :][: len(part)].to(part.device)
            patches = self.prepare(self.extractor(part))
            if own is not None:
                rows, cols = (torch.arange(n, device=part.device) for n in patches.shape[1:3])
                padding = (rows >= own[:, :1])[:, :, None] | (cols >= own[:, 1:])[:, None]
                patches = patches.masked_fill(padding[..., None], math.nan)
            responses, more = self.som._respond(patches)
            totals = more if totals is None or more is None else totals + more
            results.append(self.pool(responses, own))
        if totals is not None:
            self.som._absorb(totals)
        return torch.cat(results)
