"""The work that `speed` times. Each function yields a `Race` for each size."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import fastersom
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import once
from som_torch import (
    PatchEncoder,
    PatchExtractor,
    PatchNorm,
    PyramidHistogram,
    Schedule,
    SOM1d,
    SOM2d,
)

# rows, features, side of the map
SHAPES = [
    (500, 2, 8), (500, 784, 8), (500, 48, 100), (500, 784, 100), (5000, 13, 20), (10_000, 784, 32),
    (50_000, 3, 32), (50_000, 48, 32), (20_000, 16, 100), (50_000, 784, 8), (1_000_000, 2, 8),
    (1_000_000, 34, 8),
]  # fmt: skip


class Race(NamedTuple):
    size: str
    contestants: dict[str, Callable[[], Any]]
    """The first is ours."""
    quality: Callable[[Any], str] = lambda result: ""
    flops: float = 0
    """In the matrix product that the work implies."""
    shares: dict[str, float] | None = None
    """The part of the work that a slow contestant really does; its time is scaled up."""


@functools.cache
def clustered(rows: int, features: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    centers = torch.rand(50, features, generator=generator)
    noise = torch.randn(rows, features, generator=generator)
    return noise.mul_(0.1).add_(centers[torch.randint(50, (rows,), generator=generator)])


def paper_encoder(images: Tensor, units: int) -> PatchEncoder:
    som = SOM1d(48, units).to(images.device)
    encoder = PatchEncoder(PatchExtractor(4), PatchNorm(), som, PyramidHistogram(units))
    patches = encoder.prepare(encoder.extractor.sample(images, 65_000))
    som.fit(patches, rule="online", schedule=Schedule.kohonen(units), init=None)
    return encoder.eval()


def searches(weight: Tensor, side: int) -> dict[str, Callable[[Tensor], Any]]:
    """The peers' ways to find winners."""
    device, halves = weight.device, weight.square().sum(1) / 2
    peer = fastersom.SOM.from_weights(
        weight.cpu().numpy(), side, len(weight) // side, device=device
    )
    rows = max(64, (1 << (26 if weight.is_cuda else 19)) // len(weight))

    def chunked(search: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.cat([search(part).min(1).indices for part in x.split(rows)])

    found = {
        "cdist": chunked(lambda x: torch.cdist(x, weight)),
        "matrix product": chunked(lambda x: torch.addmm(halves, x, weight.T, alpha=-1)),
        "fastersom": peer.predict,
    }
    if weight.is_cuda:
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        found["flash-kmeans"] = lambda x: euclid_assign_triton(
            x[None], weight[None], x.square().sum(1)[None], c_sq=2 * halves[None]
        )[0]
    else:
        import faiss

        index = faiss.IndexFlatL2(weight.shape[1])
        index.add(weight.numpy())
        found["faiss"] = lambda x: index.search(x.numpy(), 1)[1][:, 0]
    return found


def encode(images: Tensor, labels: Tensor) -> Iterator[Race]:
    def unfolded(
        encoder: PatchEncoder, search: Callable[[Tensor], Any], count: int, chunk: int
    ) -> Tensor:
        results = []
        for part in images[:count].split(chunk):
            patches = F.unfold(part / 255, 4).mT.reshape(-1, 48)
            patches = F.layer_norm(patches, (48,), eps=1e-12).add_(0.5).clamp_(0, 1)
            winners = torch.as_tensor(search(patches), device=images.device).long()
            results.append(encoder.pool(winners.view(-1, 29, 29)))
        return torch.cat(results)

    for units in (128, 1024):
        encoder = paper_encoder(images, units)
        count = len(images) if images.is_cuda else 131_072 // units
        peers = {
            f"unfold + {name}, {chunk} at once": functools.partial(
                unfolded, encoder, search, count, chunk
            )
            for name, search in searches(encoder.som.weight, 1).items()
            for chunk in ((256, 2048) if images.is_cuda else (4, 16, 64))
        }
        expected = encoder(images[:100])
        yield Race(
            f"{len(images):,} images, {units:,} units",
            {"som_torch": functools.partial(encoder, images), **peers},
            lambda result, expected=expected: (
                f"{((result[:100] - expected).abs() < 1e-6).float().mean():.2%} equal"
            ),
            2 * len(images) * 29 * 29 * 48 * units,
            dict.fromkeys(peers, count / len(images)),
        )


def _exactness(x: Tensor, weight: Tensor, found: Any) -> str:
    """The share of winners within a relative 1e-4 of the nearest, by float64 differences."""
    table = torch.cdist(x.double(), weight.double(), compute_mode="donot_use_mm_for_euclid_dist")
    chosen = table.gather(1, torch.as_tensor(found[: len(x)]).to(x.device).long()[:, None])[:, 0]
    return f"{(chosen <= table.amin(1) * (1 + 1e-4)).float().mean():.1%} right"


def search(images: Tensor, labels: Tensor) -> Iterator[Race]:
    for rows, features, side in SHAPES:
        x = clustered(rows, features).to(images.device)
        som = SOM2d(features, side).to(x.device).fit(x[:5000], epochs=5)
        ways = {"som_torch": som.winners, **searches(som.weight, side)}
        yield Race(
            f"{rows:,} x {features}, {side * side:,} units",
            {name: functools.partial(way, x) for name, way in ways.items()},
            functools.partial(_exactness, x[:200], som.weight),
            2 * rows * features * side * side,
        )


def _batch_fits(x: Tensor, side: int, epochs: int) -> dict[str, Callable[[], Any]]:
    start, features = x[torch.randint(len(x), (side * side,))], x.shape[1]
    som, table = SOM2d(features, side).to(x.device), x.cpu().numpy()

    def ours() -> Tensor:
        return som.fit(
            x, schedule=Schedule.geometric(epochs, 1.0, (side / 2, 1.0)), init=start
        ).weight

    def with_fastersom() -> Any:
        return (
            fastersom.SOM(side, side, epochs, side / 2, 1.0, start, device=x.device).fit(x).weights_
        )

    def with_xpysom() -> Any:
        from xpysom import XPySom

        peer = XPySom(side, side, features, side / 2, 1.0, std_coeff=1.0, n_parallel=2048, xp=np)
        peer._weights = start.view(side, side, -1).numpy().copy()
        peer.train(table, epochs)
        return peer._weights

    def with_torchsom(backend: str) -> Tensor:
        import torchsom

        peer = torchsom.SOM(
            side,
            side,
            features,
            epochs,
            2048,
            side / 2,
            search_backend=backend,
            device=x.device.type,
        )
        peer.initialize_weights(x, "random")
        peer.fit(x, verbose=False)
        return peer.weights.detach()

    fits = {"som_torch": ours, "fastersom": with_fastersom}
    # These two take minutes on the larger shapes.
    if len(x) * side * side * (features + 100) < 1e9 and not x.is_cuda:
        fits["XPySom"] = with_xpysom
        fits |= {
            f"torchsom, {name}": functools.partial(with_torchsom, name)
            for name in ("torch", "faiss")
        }
    return fits


def _error(x: Tensor) -> Callable[[Any], str]:
    def quality(weight: Any) -> str:
        units = torch.as_tensor(weight).reshape(-1, x.shape[1]).to(x)
        return f"QE {torch.cdist(x[:2000], units).amin(1).mean():.3g}"

    return quality


def batch_fit(images: Tensor, labels: Tensor) -> Iterator[Race]:
    for rows, features, side in SHAPES:
        x = clustered(rows, features).to(images.device)
        size = f"{rows:,} x {features}, {side * side:,} units"
        yield Race(size, _batch_fits(x, side, 10), _error(x), 20 * rows * features * side * side)


def _online_fits(x: Tensor, units: int, steps: int) -> dict[str, Callable[[], Any]]:
    def ours(device: Any) -> Tensor:
        som = SOM1d(48, units).to(device)
        return som.fit(x, rule="online", schedule=Schedule.kohonen(units), init=None).weight

    fits = {"som_torch": functools.partial(ours, x.device)}
    if x.is_cuda:
        return fits | {"som_torch on the CPU": functools.partial(ours, "cpu")}
    import minisom
    import numbasom

    table = x.double().numpy()

    def with_minisom() -> Any:
        peer = minisom.MiniSom(1, units, 48, 1.0, 0.1)
        peer.train(table, steps // 20, random_order=True)
        return peer.get_weights()

    return fits | {
        "numbasom": lambda: numbasom.SOM((1, units)).train(table, 65_000),
        "MiniSom": with_minisom,
    }


def online(images: Tensor, labels: Tensor) -> Iterator[Race]:
    x = PatchNorm()(PatchExtractor(4).sample(images, 65_000))
    for units in (128, 1024):
        steps = Schedule.kohonen(units).steps
        fits = _online_fits(x, units, steps)
        if "numbasom" in fits and units == 128:
            once(fits["numbasom"])  # compiles
        yield Race(
            f"{steps:,} steps, {units:,} units",
            fits,
            _error(x),
            0,
            {"MiniSom": 1 / 20, "numbasom": 65_000 / steps},
        )


def layer(images: Tensor, labels: Tensor) -> Iterator[Race]:
    from vector_quantize_pytorch import VectorQuantize

    for rows in (1, 64, 4096, 65_536):
        for features, side in ((16, 8), (256, 32)):
            x = clustered(65_536, features)[:rows].to(images.device)
            layers = {
                "som_torch": SOM2d(features, side, output="prototype"),
                "vector-quantize-pytorch": VectorQuantize(
                    features, side * side, commitment_weight=0.0, rotation_trick=False
                ),
            }
            yield Race(
                f"{rows:,} x {features}, {side * side:,} units",
                {
                    name: functools.partial(module.to(x.device), x[None])
                    for name, module in layers.items()
                },
                flops=2 * rows * features * side * side,
            )


def svm(images: Tensor, labels: Tensor) -> Iterator[Race]:
    import pytorch_lightning as pl
    from sklearn.svm import LinearSVC
    from torch.utils.data import DataLoader

    from lightning_modules import LinearSVM

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    features = paper_encoder(images, 128)(images).sqrt().cpu()
    features = (features - features.mean(0)) / features.std(0).clamp_min(1e-3)

    def race(rows: int, loss: str, C: float) -> Race:
        x, y, table = features[:rows], labels[:rows], features[:rows].double().numpy()

        def ours() -> Any:
            model = LinearSVM(x.shape[1], 10, C, loss)
            quiet = dict.fromkeys(
                ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"),
                False,
            )
            pl.Trainer(accelerator=images.device.type, devices=1, max_epochs=1, **quiet).fit(
                model, DataLoader([(x, y)], None)
            )
            return model.linear.weight.detach().double(), model.linear.bias.detach().double()

        def liblinear(**options: Any) -> Any:
            peer = LinearSVC(C=C, loss=loss, random_state=0, **options).fit(table, y)
            return torch.from_numpy(peer.coef_), torch.from_numpy(peer.intercept_)

        def quality(solution: Any) -> str:
            weight, bias = solution
            slack = (1 - (2 * F.one_hot(y) - 1) * F.linear(x.double(), weight, bias)).relu()
            objective = (weight.square().sum() + bias @ bias) / 2 + C * slack.pow(
                1 if loss == "hinge" else 2
            ).sum()
            right = (
                F.linear(features[-10_000:].double(), weight, bias).argmax(1) == labels[-10_000:]
            )
            return f"objective {objective:.2f}, {right.float().mean():.2%}"

        # The loose tolerances still reach the objective within 0.1%, and are LinearSVC at its best.
        peers = {"LinearSVC, dual": functools.partial(liblinear, dual=True, tol=0.1)}
        if loss != "hinge":
            peers["LinearSVC, primal"] = functools.partial(liblinear, dual=False, tol=0.01)
        return Race(f"{rows:,} x 640, {loss}, C = {C}", {"som_torch": ours, **peers}, quality)

    yield race(10_000, "squared_hinge", 0.0005)
    yield race(50_000, "squared_hinge", 0.005)
    yield race(10_000, "hinge", 0.05)


WORK = {
    "encode": encode,
    "search": search,
    "batch_fit": batch_fit,
    "online": online,
    "layer": layer,
    "svm": svm,
}
