"""Every feature as users call it: ``python -m benchmarks.interfaces [MNIST.npz]``."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import som_torch as st
from benchmarks.memory import folder_job
from benchmarks.races import clustered
from benchmarks.timing import duration, once, print_row, race
from lightning_modules import DenoisingAutoencoder
from lightning_modules.predict import predict
from som_torch import plot
from som_torch.sklearn import SelfOrganizingMap

OPTIONS = [
    {},
    {"distance": "cosine"},
    {"distance": "manhattan"},
    {"distance": "chebyshev"},
    {"hexagonal": True},
    {"periodic": True},
    {"neighborhood": "bubble"},
    {"missing": "mask"},
]

Work = Iterator[tuple[str, Callable[[], Any]]]


def on_tables(rows: int, features: int, side: int) -> Work:
    x = clustered(rows, features)
    for options in OPTIONS:
        name = ", ".join(f"{key}={value!r}" for key, value in options.items())
        yield f"`fit` {name}", functools.partial(st.SOM2d(features, side, **options).fit, x)
    som = st.SOM2d(features, side).fit(x)
    for rule in ("minibatch", "online"):
        yield f"`fit` rule={rule!r}", functools.partial(st.SOM2d(features, side).fit, x, rule=rule)
    for method in ("winners", "quantization_error", "topographic_error"):
        yield f"`{method}`", functools.partial(getattr(som, method), x)
    for output in ("prototype", "triangle"):
        yield (
            f"forward, {output}",
            functools.partial(st.SOM2d(features, side, output=output).eval(), x),
        )
    estimator = SelfOrganizingMap((side, side))
    for method in ("fit", "predict", "transform"):
        yield f"estimator `{method}`", functools.partial(getattr(estimator, method), x.numpy())
    yield (
        "`plot.u_matrix`, saved",
        lambda: plot.u_matrix(som, Figure().subplots()).figure.savefig(os.devnull, format="png"),
    )


def beside_torch(rows: int, features: int, side: int) -> Iterator[tuple[str, Any, Any]]:
    """What no peer offers, against float32 torch, which cancels on data far from the origin."""
    data = clustered(max(rows, 5000), features)
    som = st.SOM2d(features, side).fit(data[:5000], epochs=5)
    x, weight, upstream = data[:rows], som.weight, torch.rand(rows, side * side)

    def layer(**options: str) -> st.SOM:
        other = st.SOM2d(features, side, **options)
        other.weight.copy_(weight)
        return other.eval()

    def soft(x: Tensor) -> Tensor:
        return torch.cdist(x, weight).square().neg().softmax(1)

    def with_gradient(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], None]:
        return lambda x: forward(x.detach().requires_grad_()).backward(upstream)

    pairs = {
        "`top_k`, 10": (
            lambda x: som.top_k(x, 10),
            lambda x: torch.cdist(x, weight).topk(10, largest=False),
        ),
        "cosine winners": (layer(distance="cosine"), lambda x: (x @ F.normalize(weight).T).max(1)),
        "Manhattan winners": (
            layer(distance="manhattan"),
            lambda x: torch.cdist(x, weight, 1).min(1),
        ),
        "distances": (layer(output="distance"), lambda x: torch.cdist(x, weight)),
        "soft codes": (layer(output="soft"), soft),
        "soft codes and their gradient": (with_gradient(layer(output="soft")), with_gradient(soft)),
        "threshold codes": (
            layer(output="threshold"),
            lambda x: torch.cat([(p := x @ weight.T) - 0.25, -0.25 - p], 1).relu(),
        ),
    }
    for name, (ours, plain) in pairs.items():
        yield name, functools.partial(ours, x), functools.partial(plain, x)


def on_images(count: int) -> Work:
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    for output in ("winner", "threshold", "triangle", "soft"):
        layers = (
            st.PatchExtractor(5),
            st.PatchNorm(),
            st.SOM1d(75, 200, output=output),
            st.PyramidPool(200),
        )
        yield (
            f"`PatchEncoder`, {output}",
            functools.partial(st.PatchEncoder(*layers).eval(), images),
        )
    for baseline in (st.PHOG(), st.Icon(), st.ColorHistogram()):
        yield f"`{type(baseline).__name__}`", functools.partial(baseline, images)
    yield "`SOMCorruption`", functools.partial(st.SOMCorruption(), images * (images[:, :1] > 200))


def on_jobs(count: int, root: Path) -> Work:
    images = torch.randint(256, (count, 1, 28, 28), dtype=torch.uint8)
    images *= torch.rand(images.shape) < 0.2
    for corruption in (st.MaskCorruption(0.2), st.SOMCorruption()):
        layer = DenoisingAutoencoder(784, 1000, corruption)
        yield (
            f"auto-encoder loss and gradient, `{type(corruption).__name__}`",
            lambda layer=layer: layer.reconstruction_loss(images / 255).backward(),
        )
    yield "`+exp=cifar` on a folder, after imports", folder_job(root, count)
    paths = root / "run0", root / "images", root / "labels.csv"
    yield "`predict` on that folder, after imports", lambda: predict(*paths, None, "cpu")


def table(titles: list[str], columns: list[Work]) -> None:
    print()
    print_row(["", *titles], header=True)
    for row in zip(*columns, strict=True):
        times = [race({"som_torch": work}, budget=0.5)["som_torch"][0] for _, work in row]
        print_row([row[0][0], *map(duration, times)])


def ratio_table(titles: list[str], columns: list[Iterator[tuple[str, Any, Any]]]) -> None:
    print()
    print_row(["", *titles], header=True)
    for row in zip(*columns, strict=True):
        races = (race({"som_torch": ours, "torch": plain}, 0.3) for _, ours, plain in row)
        times = ([seconds for seconds, _ in result.values()] for result in races)
        print_row([row[0][0], *(f"{duration(ours)}, {plain / ours:.1f}x" for ours, plain in times)])


def titles_of(shapes: list[tuple[int, int, int]]) -> list[str]:
    return [f"{rows:,} x {features}, {side * side} units" for rows, features, side in shapes]


def processes() -> None:
    def python(*arguments: str, **environment: str) -> float:
        line, env = [sys.executable, *arguments], os.environ | environment
        return once(lambda: subprocess.run(line, env=env, check=True, capture_output=True))[0]

    print()
    print_row(["whole process", "time"], header=True)
    fit = "import torch, som_torch; som_torch.SOM2d(4, 8).fit(torch.rand(99, 4))"
    with tempfile.TemporaryDirectory() as cache:
        for name, code in (
            ("`import torch`", "import torch"),
            ("`import som_torch`", "import som_torch"),
            ("the first `fit` ever, which compiles", fit),
            ("the first `fit` of a later process", fit),
        ):
            print_row([name, duration(python("-c", code, NUMBA_CACHE_DIR=cache))])
    print_row(["`train --help`", duration(python("-m", "lightning_modules.train", "--help"))])


def main() -> None:
    shapes = [(700, 7, 10), (30_000, 100, 30)]
    table(titles_of(shapes), [on_tables(*shape) for shape in shapes])
    shapes = [(1, 100, 30), (64, 784, 20), (30_000, 100, 30)]
    ratio_table(titles_of(shapes), [beside_torch(*shape) for shape in shapes])
    table(["1 image", "3,000 images"], [on_images(1), on_images(3000)])
    with tempfile.TemporaryDirectory() as root:
        jobs = [on_jobs(count, Path(root, str(count))) for count in (100, 3000)]
        table(["100 images", "3,000 images"], jobs)
    processes()
    if sys.argv[1:]:
        digits = torch.from_numpy(np.load(sys.argv[1])["x_train"])[:, None]
        print()
        print_row(["grid", f"corrupting {len(digits):,} images", "ink removed"], header=True)
        for grid in (13, 10, 7, 3):
            seconds, kept = once(functools.partial(st.SOMCorruption(grid), digits))
            print_row(
                [
                    grid,
                    duration(seconds),
                    f"{1 - kept.count_nonzero() / digits.count_nonzero():.1%}",
                ]
            )


if __name__ == "__main__":
    main()
