"""Preconditioned L-BFGS for all one-against-rest SVMs at once, stopped by the duality gap.

Both losses have the slope ``clip(anchor + z / width, 0, cap)`` in the slack ``z = 1 - y * score``.
For the squared hinge that is exact with no anchor. For the hinge it is the method of multipliers:
moving the anchor to the latest slope again and again makes the smoothed loss exact in the limit.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_modules.design_matrix import DesignMatrix
from som_torch.distributed import all_sum

MEMORY = 10
LINE_SEARCH_STEPS = 12
# Slacks follow each step in float32, and after this many would have drifted from the weights.
REFRESH = 32


class Loss(NamedTuple):
    width: float
    cap: float

    @property
    def squared(self) -> bool:
        return self.cap == math.inf

    def values(self, slack: Tensor) -> Tensor:
        return slack.relu().square_() if self.squared else slack.relu()

    def dual_values(self, slope: Tensor) -> Tensor:
        return slope - slope.square() / 4 if self.squared else slope


LOSSES = {"squared_hinge": Loss(0.5, math.inf), "hinge": Loss(0.25, 1.0)}


class Iterate(NamedTuple):
    weights: Tensor
    gap: float
    """A proven bound on how far any class's objective lies above its minimum, as a share of it."""


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _inverse(x: Tensor) -> Tensor:
    return torch.where(x > 1e-30, 1 / x, 0)


def iterates(
    matrix: DesignMatrix, signs: Tensor, weights: Tensor, C: float, loss: Loss
) -> Iterator[Iterate]:
    """Ever better minimizers of ``|w|^2 / 2 + C * sum(loss)``; `signs` is ``(classes, rows)``."""

    def total(*values: Tensor) -> tuple[Tensor, ...]:
        sums = torch.stack([value.sum(1, keepdim=True, dtype=torch.float32) for value in values])
        return all_sum(sums, matrix.group).unbind()

    anchor = torch.zeros_like(signs)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    step = previous = None
    best_dual = torch.zeros_like(weights[:, :1])
    for count in itertools.count():
        if count % REFRESH == 0:
            slack = 1 - signs * matrix.project(weights)
        level = torch.add(anchor, slack, alpha=1 / loss.width)
        slope = level.clamp(0, loss.cap)
        gradient = weights - C * matrix.combine(slope * signs)
        losses, duals, curved = total(loss.values(slack), loss.dual_values(slope), level == slope)
        primal = _dot(weights, weights) / 2 + C * losses
        dual = C * duals - _dot(weights - gradient, weights - gradient) / 2
        best_dual = torch.maximum(best_dual, dual)
        yield Iterate(weights, float(((primal - best_dual) / primal).max()))

        if step is not None and previous is not None:
            change = gradient - previous
            history.append((step, change, _inverse(_dot(step, change))))
        # An anchor that moves twice with no step in between overshoots, and never settles.
        if not loss.squared and step is not None:
            # Once the smoothed problem is nearly solved, the rest of the gap is the anchor's.
            # The floor lets a class with no gap left agree, or it would hold up the others.
            solved = _dot(gradient, gradient) < torch.maximum(primal - dual, 1e-6 * primal)
            if solved.all() or solved.float().mean() > 0.5:
                anchor, step = torch.where(solved, slope, anchor), None
                continue

        stiffness = C / loss.width * curved
        direction = -_quasi_newton(gradient, history, lambda v: matrix.precondition(v, stiffness))  # noqa: B023
        slack_change = matrix.project(direction).mul_(signs).neg_()
        length = _line_search(level, slack_change, weights, direction, gradient, C, loss, total)
        step, previous = length * direction, gradient
        weights, slack = weights + step, slack.addcmul_(length, slack_change)


def _quasi_newton(
    gradient: Tensor,
    history: deque[tuple[Tensor, Tensor, Tensor]],
    precondition: Callable[[Tensor], Tensor],
) -> Tensor:
    """The two-loop recursion, for each class on its own."""
    result, factors = gradient.clone(), []
    for step, change, inverse in reversed(history):
        factors.append(inverse * _dot(step, result))
        result.addcmul_(factors[-1], change, value=-1)
    if not history:
        return precondition(result)
    _, change, inverse = history[-1]
    scale = _inverse(inverse * _dot(change, precondition(change)))
    result = precondition(result) * torch.where(scale > 0, scale, 1)
    for (step, change, inverse), factor in zip(history, reversed(factors), strict=True):
        result.addcmul_(factor - inverse * _dot(change, result), step)
    return result


def _line_search(
    level: Tensor,
    slack_change: Tensor,
    weights: Tensor,
    direction: Tensor,
    gradient: Tensor,
    C: float,
    loss: Loss,
    total: Callable[..., tuple[Tensor, ...]],
) -> Tensor:
    """The best step for each class, by bracketed Newton. It needs no pass over the features."""
    start, along, size = (
        _dot(gradient, direction),
        _dot(weights, direction),
        _dot(direction, direction),
    )
    squares = slack_change.square()
    length = torch.ones_like(start)
    low, high = torch.zeros_like(start), torch.full_like(start, math.inf)
    for _ in range(LINE_SEARCH_STEPS):
        moved = torch.addcmul(level, length / loss.width, slack_change)
        slope = moved.clamp(0, loss.cap)
        first, second = total(slope * slack_change, squares * (moved == slope))
        first, second = along + length * size + C * first, size + C / loss.width * second
        low, high = torch.where(first < 0, length, low), torch.where(first < 0, high, length)
        guess = length - first * _inverse(second)
        # Where the hinge is straight at both ends, Newton would jump from one to the other forever.
        inside = ((low < guess) & (guess < high)) | (guess == length)
        length = torch.where(inside, guess, (low + high) / 2)
        if ((first.abs() <= -0.2 * start) | (start >= 0)).all():
            break
    return torch.where(start < 0, length, 0)
