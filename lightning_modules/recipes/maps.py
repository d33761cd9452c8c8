"""Fitting the maps of a feature extractor, with no labels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_modules.data.splits import Split
from lightning_modules.model import TwoLevels
from lightning_modules.session import Run
from som_torch import PatchEncoder, Schedule
from som_torch.checks import check_count, check_option
from som_torch.distributed import from_first
from som_torch.kernels.reference import block_rows

MINIBATCH = 240
"""Rows in a mini-batch over all processes; most process counts divide it."""
PATCHES_PER_RESPONSE = 25


@dataclass(frozen=True)
class MapTraining:
    rule: str
    patches: int
    epochs: int | None
    sigma: Sequence[float] | None
    control: str

    def __post_init__(self) -> None:
        check_option("som.rule", self.rule, ("online", "minibatch", "batch"))
        check_option("som.control", self.control, ("none", "shuffled", "kmeans", "random"))
        check_count("som.patches", self.patches)

    def follows_paper(self) -> bool:
        plain = self.epochs is None and self.sigma is None
        return self.rule == "online" and plain and self.control in ("none", "shuffled")


def _sample(encoder: PatchEncoder, splits: Sequence[Split], count: int) -> Tensor:
    """Random patches, in random order, from all the splits alike."""
    images = sum(map(len, splits))
    chosen = torch.randint(images, (count,)).sort().values
    patches, first = [], 0
    for split in splits:
        # Block by block, so that a store on disk is read once and in little memory.
        for batch in split.batches(4 * block_rows(split.store[0].numel())):
            share = int(
                torch.searchsorted(chosen, torch.tensor([first, first + len(batch)])).diff()
            )
            first += len(batch)
            if share:
                pixels, sizes = batch.load()
                patches.append(encoder.extractor.sample(pixels, share, sizes))
    return torch.cat(patches)[torch.randperm(count)]


def fit_encoder(run: Run, encoder: PatchEncoder, splits: Sequence[Split], how: MapTraining) -> None:
    """Every process draws the same patches, and then takes its share of them."""
    som, paper = encoder.som, Schedule.kohonen(encoder.som.units)
    count = paper.steps if how.follows_paper() else how.patches
    patches = _sample(encoder, splits, count).to(run.device)
    for layer in (encoder.norm, encoder.whiten):
        if layer is not None:
            if layer is encoder.whiten:
                layer.fit(patches)
            for block in patches.split(block_rows(patches.shape[1])):
                block.copy_(layer(block))

    fit = functools.partial(som.fit, progress=run.shows_progress, shuffle=False)
    together = functools.partial(fit, run.shard(patches), init=None, sync=run.group is not None)
    if how.follows_paper():
        fit(patches, rule="online", schedule=paper, init=None)
    elif how.control in ("kmeans", "random"):
        som.fit(patches, init="sample", epochs=0)
        if how.control == "kmeans":
            together(schedule=Schedule.linear(how.epochs or 30, lr=1.0, sigma=0.0))
    elif how.rule == "online":
        fit(patches, rule="online", epochs=how.epochs, sigma=how.sigma)
    else:
        som.fit(patches, epochs=0)
        size = -(-MINIBATCH // run.world_size)
        together(rule=how.rule, epochs=how.epochs, sigma=how.sigma, batch_size=size)
    for buffer in encoder.buffers():
        buffer.copy_(from_first(buffer, run.group))


def _fit_two_levels(
    run: Run, deep: TwoLevels, splits: Sequence[Split], lower: MapTraining, upper: MapTraining
) -> None:
    fit_encoder(run, deep.lower, splits, lower)
    share = min(1.0, upper.patches / PATCHES_PER_RESPONSE / sum(map(len, splits)))
    some = [
        split[torch.randperm(len(split))[: max(1, round(share * len(split)))]] for split in splits
    ]
    step = block_rows(deep.lower.out_features)
    batches = [batch for split in some for batch in split.batches(step)]

    def load(batch: Split) -> tuple[Tensor, Tensor | None]:
        images, sizes = batch.load()
        return images.to(run.device), sizes

    deep.reduce.fit(deep.responses(*load(batch)) for batch in batches[::4])
    responses = torch.cat([deep.reduced(*load(batch)) for batch in batches])
    fit_encoder(run, deep.upper, [Split.of(responses)], upper)


@torch.no_grad()
def fit_maps(
    run: Run, branches: Sequence[nn.Module], splits: Sequence[Split], how: Sequence[MapTraining]
) -> None:
    for branch in branches:
        if isinstance(branch, PatchEncoder):
            fit_encoder(run, branch, splits, how[0])
        elif isinstance(branch, TwoLevels):
            _fit_two_levels(run, branch, splits, *how[1:])
