"""Update count to learning rate and neighborhood width."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from som_torch.checks import check_count, check_number, check_option
from som_torch.kernels import is_plain
from som_torch.kernels.reference import widest

Span = float | Sequence[float]
"""``(start, end)``, or one constant value."""

DECAYS: dict[str, Callable[[float, float, Tensor], Tensor]] = {
    "linear": lambda start, end, done: start + (end - start) * done,
    "geometric": lambda start, end, done: start * (end / start) ** done,
    "inverse_time": lambda start, end, done: start / (1 + (start / end - 1) * done),
}
_PAGE = 256


@dataclass(frozen=True)
class _Phase:
    steps: int
    lr: tuple[float, float]
    sigma: tuple[float, float]
    decay: str


def _span(name: str, span: Span, decay: str) -> tuple[float, float]:
    ends = span if isinstance(span, Sequence) else (span, span)
    if len(ends) != 2:
        raise ValueError(f"{name} must be a number or (start, end), got {span!r}")
    if decay != "linear":
        name = f"{name} under {decay} decay"
    start, end = (check_number(name, value, positive=decay != "linear") for value in ends)
    return start, end


@dataclass(frozen=True)
class Schedule:
    """The learning rate and sigma for each update, in one or more phases.

    A phase of `steps` updates starts at its first values and stops one step short of its second
    ones. After the last phase, its second values hold. ``a + b`` runs `a` and then `b`.

    >>> schedule = Schedule.linear(4, lr=(0.5, 0.1), sigma=(3.0, 1.0))
    >>> schedule.at(torch.arange(6))[1].tolist()
    [3.0, 2.5, 2.0, 1.5, 1.0, 1.0]
    """

    phases: tuple[_Phase, ...]

    @classmethod
    def decaying(cls, steps: int, lr: Span, sigma: Span, decay: str) -> "Schedule":
        """One phase, with a ``"linear"``, ``"geometric"`` or ``"inverse_time"`` decay."""
        check_option("decay", decay, DECAYS)
        spans = _span("lr", lr, decay), _span("sigma", sigma, decay)
        return cls((_Phase(check_count("steps", steps), *spans, decay),))

    @classmethod
    def linear(cls, steps: int, lr: Span, sigma: Span) -> "Schedule":
        """Equal differences between updates. The only decay that may end at 0."""
        return cls.decaying(steps, lr, sigma, "linear")

    @classmethod
    def geometric(cls, steps: int, lr: Span, sigma: Span) -> "Schedule":
        """Equal ratios between updates."""
        return cls.decaying(steps, lr, sigma, "geometric")

    @classmethod
    def inverse_time(cls, steps: int, lr: Span, sigma: Span) -> "Schedule":
        """``start / (1 + c * t)``, with c such that it arrives at the end value."""
        return cls.decaying(steps, lr, sigma, "inverse_time")

    @classmethod
    def kohonen(cls, units: int) -> "Schedule":
        """The patch paper's 1,000 ordering steps and ``500 * units`` tuning steps."""
        ordering = cls.linear(1000, lr=(0.1, 0.01), sigma=(check_count("units", units) / 2, 1.0))
        return ordering + cls.linear(500 * units, lr=(0.01, 0.001), sigma=(1.0, 0.0))

    def __add__(self, other: "Schedule") -> "Schedule":
        return Schedule(self.phases + other.phases)

    @property
    def steps(self) -> int:
        """The number of updates in all phases."""
        return sum([phase.steps for phase in self.phases])

    def at(self, step: Tensor | int) -> tuple[Tensor, Tensor]:
        """``(lr, sigma)`` after `step` updates, with the shape and device of `step`."""
        step = torch.as_tensor(step)
        step = step.to(widest(step.device))
        lr = sigma = step
        for index, phase in enumerate(self.phases):
            done, decay = (step / phase.steps).clamp(0, 1), DECAYS[phase.decay]
            now = decay(*phase.lr, done), decay(*phase.sigma, done)
            lr = torch.where(step >= 0, now[0], lr) if index else now[0]
            sigma = torch.where(step >= 0, now[1], sigma) if index else now[1]
            step = step - phase.steps
        return lr, sigma


def rates_at(schedule: Schedule, step: Tensor) -> Tensor:
    """`Schedule.at` for one step, as one tensor that the caller must not change."""
    if not is_plain(step):
        return torch.stack(schedule.at(step))
    # A learning layer asks at every call, and one step costs as much as a page of them.
    page, line = divmod(int(step), _PAGE)
    return _page(schedule, page)[line]


@functools.lru_cache(maxsize=64)
def _page(schedule: Schedule, page: int) -> Tensor:
    return torch.stack(schedule.at(torch.arange(page * _PAGE, (page + 1) * _PAGE)), 1)
