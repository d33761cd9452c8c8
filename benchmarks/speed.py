"""som_torch beside its peers, on the same data in one run: ``python -m benchmarks.speed``."""

import argparse
import functools
import json
import statistics
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.races import WORK
from benchmarks.timing import duration, print_row, race


def load_images(path: Path | None) -> tuple[Tensor, Tensor]:
    """All 60,000 images of CIFAR-10, or as many smooth random ones."""
    if path is None:
        coarse = torch.rand(60_000, 3, 8, 8)
        images = F.interpolate(coarse, 32, mode="bilinear").mul_(255).byte()
        return images, coarse.flatten(1)[:, :10].argmax(1)
    arrays = np.load(path)
    images, labels = (
        np.concatenate([arrays[f"{part}_train"], arrays[f"{part}_test"]]) for part in "xy"
    )
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(), torch.from_numpy(
        labels
    ).long().flatten()


def product_rate(device: torch.device) -> float:
    """The best float32 FLOP/s of any BLAS at hand: none of them suits every processor."""
    side = 8192 if device.type == "cuda" else 2048
    a = torch.rand(side, side, device=device)
    b = a.clone()
    ways = [functools.partial(F.linear, a, b)]
    if not a.is_cuda:
        ways.append(functools.partial(F.linear, a.to_mkldnn(), b.to_mkldnn()))
        ways.append(functools.partial(np.matmul, a.numpy(), b.numpy()))
    # One after the other, because each library's threads go on spinning after a call.
    return 2 * side**3 / min(race({"": way}, budget=1.5)[""][0] for way in ways)


def draw(path: Path, rows: list[dict[str, Any]], hardware: str) -> None:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        ratios.setdefault(row["work"].replace("_", " "), []).append(row["ratio"])
    figure = Figure((7, 0.8 + 0.45 * len(ratios)), layout="constrained")
    ax = figure.subplots()
    ax.barh(
        list(ratios), [statistics.geometric_mean(r) for r in ratios.values()], 0.6, color="#9ecae1"
    )
    for place, values in enumerate(ratios.values()):
        ax.plot(values, [place] * len(values), "o", color="#08519c", markersize=4)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xscale("log")
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    ax.invert_yaxis()
    ax.set(
        xlabel="dots: sizes; bars: geometric mean",
        title=f"Speed against the fastest peer, {hardware}",
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="an .npz; without it the images are generated")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--out", type=Path, default=Path("outputs/speed"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)

    on_gpu = options.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU cores"
    images, labels = load_images(options.cifar)
    peak = product_rate(options.device)
    print(f"{hardware}: float32 matrix products at {peak / 1e9:.0f} GFLOP/s\n")
    print_row(
        ["work", "size", "som_torch", "fastest peer", "ratio", "share of that rate"], header=True
    )
    rows = []
    for work in options.only:
        for size, contestants, quality, flops, shares in WORK[work](
            images.to(options.device), labels
        ):
            times = {
                name: (seconds / (shares or {}).get(name, 1), quality(result))
                for name, (seconds, result) in race(contestants).items()
            }
            ours, *peers = times
            peer = min(peers, key=lambda name: times[name][0])
            ratio = times[peer][0] / times[ours][0]
            cells = [
                duration(times[name][0]) + (f" ({times[name][1]})" if times[name][1] else "")
                for name in (ours, peer)
            ]
            share = f"{flops / times[ours][0] / peak:.0%}" if flops else ""
            print_row([work, size, cells[0], f"{peer}: {cells[1]}", f"{ratio:.1f}x", share])
            rows.append({"work": work, "size": size, "ratio": ratio, "times": times})
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "speed.json").write_text(json.dumps(rows, indent=1))
    draw(options.out / "speed.png", rows, hardware)
    print(f"\nEvery contestant's time, and the chart: {options.out}")


if __name__ == "__main__":
    main()
