"""Timing and table printing for all benchmarks."""

import contextlib
import io
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# Seconds. A single short call would measure what the last contestant left behind: its code in the
# caches, and its threads still spinning.
TURN = 0.02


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

    Each goes on for `budget` seconds. Ours, and a peer within a factor of 3 of the best one, get
    a first run that does not count toward that, because it may compile.
    """
    results, best = {}, {}
    for name, work in contestants.items():
        best[name], results[name] = once(work)
    fastest_peer = min((best[name] for name in best if name != "som_torch"), default=0)
    spent = {
        name: 0.0 if name == "som_torch" or best[name] < 3 * fastest_peer else best[name]
        for name in best
    }
    while min(spent.values()) < budget:
        for name, work in contestants.items():
            end = min(budget, spent[name] + TURN)
            while spent[name] < end:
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
