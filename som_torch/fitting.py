"""The three training rules, as loops over a `Source`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from som_torch import functional
from som_torch.checks import check_count
from som_torch.distributed import all_sum
from som_torch.grid import Grid
from som_torch.kernels.reference import widest
from som_torch.neighborhood import NEIGHBORHOODS, Profile
from som_torch.schedule import Schedule, Span
from som_torch.source import Block, Source

RULES = ("batch", "minibatch", "online")
FINAL_SIGMA = 0.7
MINIBATCH_STEPS = 1000
ONLINE_STEPS_PER_UNIT = 500
LEARNING_RATES = {"batch": (1.0, 1.0), "minibatch": (0.5, 0.005), "online": (0.5, 0.01)}


@dataclass
class Error:
    """The weighted sums of winners' distances and of rows. Adding never waits for the device."""

    distances: Tensor | float = 0.0
    rows: Tensor | float = 0.0

    def add(self, gaps: Tensor, weights: Tensor | None, masked: bool) -> None:
        wide = widest(gaps.device)
        self.distances += (gaps if weights is None else gaps * weights).nansum(dtype=wide)
        if masked:  # a row with no value has no distance
            weights = gaps.isfinite() * (1 if weights is None else weights)
        self.rows += gaps.shape[0] if weights is None else weights.sum()


Epoch = tuple[Tensor, Error]
"""The weights after a pass, and the error during it."""


def mean_errors(errors: list[Error], device: torch.device, group: Any) -> list[float]:
    """Each epoch's mean distance, over all processes of the group."""
    sums = [[float(error.distances), float(error.rows)] for error in errors]
    table = all_sum(torch.tensor(sums, dtype=widest(device), device=device).view(-1, 2), group)
    return (table[:, 0] / table[:, 1]).tolist()


def default_sigma(grid: Grid, neighborhood: str) -> tuple[float, float]:
    """A neighborhood that ends at one sigma must end twice as wide to still reach a neighbor."""
    last = FINAL_SIGMA * (1 if NEIGHBORHOODS[neighborhood].falloff else 2)
    return max(grid.radius, last), last


def plan(
    rule: str,
    grid: Grid,
    neighborhood: str,
    per_epoch: int,
    epochs: int | None,
    lr: Span | None,
    sigma: Span | None,
    schedule: Schedule | None,
) -> tuple[Schedule, int]:
    """The schedule and the number of updates, from whatever the caller chose."""
    if schedule is not None:
        if not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be a Schedule, got {schedule!r}")
        if (epochs, lr, sigma) != (None, None, None):
            raise ValueError("a schedule sets epochs, lr and sigma; pass either it or them")
        return schedule, schedule.steps
    if rule == "batch" and lr is not None:
        raise ValueError(f"the batch rule has no learning rate, got lr={lr!r}")
    lr = LEARNING_RATES[rule] if lr is None else lr
    sigma = default_sigma(grid, neighborhood) if sigma is None else sigma
    if epochs is None and rule == "batch":
        # Dipping below the last sigma lets the map out of poor optima: about 0.7% less error.
        first, last = Schedule.geometric(1, lr, sigma).phases[0].sigma
        dip = 0.7 * last if first > last else last
        return Schedule.geometric(20, lr, (first, dip)) + Schedule.geometric(10, lr, last), 30
    if epochs is None:
        wanted = MINIBATCH_STEPS if rule == "minibatch" else ONLINE_STEPS_PER_UNIT * grid.units
        epochs = -(-wanted // per_epoch)
    steps = check_count("epochs", epochs, least=0) * per_epoch
    # One step fewer, so that the last update runs at the end values.
    return Schedule.geometric(max(1, steps - 1), lr, sigma), steps


@dataclass
class Fit:
    """One call of `fit`. Each rule yields an `Epoch` for every pass, and may change `weight`."""

    source: Source
    grid: Grid
    profile: Profile
    distance: functional.Distance
    schedule: Schedule
    steps: int
    per_epoch: int
    batch_size: int
    shuffle: bool
    generator: torch.Generator | None
    group: Any

    def batch(self, weight: Tensor) -> Iterator[Epoch]:
        sigmas = self.schedule.at(torch.arange(self.steps, device=weight.device))[1]
        size = functional.search_rows(weight)
        # Rows that make one block are converted, and copied to the device, only once.
        fits = self.source.stream is None and self.source.count <= size
        kept = list(self.source.blocks(size, False, None)) if fits else None
        for rates in torch.stack([torch.full_like(sigmas, math.inf), sigmas], 1):
            error = Error()
            blocks = iter(kept) if kept else self.source.blocks(size, False, None)
            self._step(weight, blocks, rates, error)
            yield weight, error

    def minibatch(self, weight: Tensor) -> Iterator[Epoch]:
        for first in range(0, self.steps, self.per_epoch):
            blocks = self.source.blocks(self.batch_size, self.shuffle, self.generator)
            error = Error()
            for start in range(first, min(first + self.per_epoch, self.steps), 1024):
                stop = min(start + 1024, first + self.per_epoch, self.steps)
                steps = torch.arange(start, stop, device=weight.device)
                for rates in torch.stack(self.schedule.at(steps), 1):
                    # A process whose shard has run out still takes part, with nothing.
                    self._step(weight, itertools.islice(blocks, 1), rates, error)
            yield weight, error

    def online(self, weight: Tensor) -> Iterator[Epoch]:
        # Small steps vanish in float32, and one flipped near-tie changes all that follows.
        maps = weight.to(widest(weight.device))[None]
        done = 0
        while done < self.steps:
            error, before = Error(), done
            for rows, order, weights in self.source.picks(self.shuffle, self.generator):
                count = min(len(rows if order is None else order), self.steps - done)
                rows, order = (rows[:count], None) if order is None else (rows, order[:count])
                weights = None if weights is None else weights[:count]
                lr, sigma = self.schedule.at(torch.arange(done, done + count, device=rows.device))
                lr = lr if weights is None else lr * weights
                maps, _, gaps = functional.scan(
                    maps, rows[None], lr, sigma, self.grid, self.profile, self.distance, order
                )
                error.add(gaps[0], weights, self.distance.masked)
                done += count
                if done == self.steps:
                    break
            if done == before:
                raise ValueError("the data gave no rows when it was read again")
            yield maps[0], error

    def _step(self, weight: Tensor, blocks: Iterator[Block], rates: Tensor, error: Error) -> None:
        totals = self._totals(weight, next(blocks, None) or Block(weight[:0], None), error)
        for block in blocks:
            totals += self._totals(weight, block, error)
        totals = all_sum(totals, self.group)
        functional.pull(weight, totals, rates, self.grid, self.profile)

    def _totals(self, weight: Tensor, block: Block, error: Error) -> Tensor:
        (rows, weights), masked = block, self.distance.masked
        winners, gaps = functional.nearest(rows, weight, self.distance)
        error.add(gaps, weights, masked)
        return functional.unit_totals(rows, winners, weights, self.grid.units, masked)
