"""Timing and table printing for all benchmarks."""

import contextlib
import io
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def once(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds and result of one call, with whatever it prints left out."""
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start, result


def race(
    contestants: Mapping[str, Callable[[], Any]], budget: float = 0.5
) -> dict[str, tuple[float, Any]]:
    """Each one's best time and last result. They take turns, so that noise hits all alike.

    One that is within a factor of 3 of the best peer or better runs at least twice, which leaves
    compilation out, and goes on until it has used `budget` seconds.
    """
    best, spent, results = dict.fromkeys(contestants, math.inf), dict.fromkeys(contestants, 0.0), {}
    for lap in range(200):
        for name, work in contestants.items():
            fastest_peer = min((best[other] for other in best if other != "som_torch"), default=0)
            in_the_race = name == "som_torch" or best[name] < 3 * fastest_peer
            if lap == 0 or spent[name] < budget or (lap == 1 and in_the_race):
                seconds, results[name] = once(work)
                best[name] = min(best[name], seconds)
                spent[name] += seconds
    return {name: (best[name], results[name]) for name in contestants}


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size or unit == "us":
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    raise AssertionError


def print_row(cells: Sequence[Any], header: bool = False) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if header:
        print("|---" * len(cells) + "|")
