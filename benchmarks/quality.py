"""Quality beside the peers, ending at sigma 1: ``python -m benchmarks.quality MNIST.npz``."""

import argparse
from collections.abc import Callable

import fastersom
import numpy as np
import torch
import torchsom
from minisom import MiniSom
from sklearn import datasets
from sklearn.preprocessing import scale

from benchmarks.timing import print_row
from som_torch import SOM2d

SEEDS = range(3)


def ours(x: np.ndarray, side: int, seed: int) -> np.ndarray:
    torch.manual_seed(seed)
    return SOM2d(x.shape[1], side).fit(x, sigma=(side / 2, 1.0)).weight.numpy()


def with_fastersom(x: np.ndarray, side: int, seed: int, epochs: int = 30) -> np.ndarray:
    # Its last epoch is one step short of sigma_final.
    final = (side / 2) ** (-1 / (epochs - 1))
    som = fastersom.SOM(
        side, side, epochs, side / 2, final, "sample", random_state=seed, device="cpu"
    )
    return som.fit(x).weights_


def with_minisom(x: np.ndarray, side: int, seed: int) -> np.ndarray:
    decays = {
        "decay_function": "linear_decay_to_zero",
        "sigma_decay_function": "inverse_decay_to_one",
    }
    som = MiniSom(side, side, x.shape[1], side / 2, 0.5, random_seed=seed, **decays)
    som.random_weights_init(x)
    som.train(x, 20_000, random_order=True)
    return som.get_weights()


def with_torchsom(x: np.ndarray, side: int, seed: int) -> np.ndarray:
    decays = {
        "lr_decay_function": "lr_linear_decay_to_zero",
        "sigma_decay_function": "sig_inverse_decay_to_one",
    }
    epochs, batch = (30, 16) if len(x) < 1000 else (15, 64)
    som = torchsom.SOM(side, side, x.shape[1], epochs, batch, side / 2, random_seed=seed, **decays)
    som.initialize_weights(torch.from_numpy(x), "pca")
    som.fit(torch.from_numpy(x), verbose=False)
    return som.weights.detach().numpy()


def errors(train: Callable[..., np.ndarray], x: np.ndarray, side: int, seeds: range) -> np.ndarray:
    """The mean quantization and topographic error, measured alike for every library."""
    results = []
    for seed in seeds:
        weights = np.reshape(train(x, side, seed), (side * side, -1))
        som = SOM2d(x.shape[1], side).fit(x, init=weights, epochs=0)
        results.append([som.quantization_error(x), som.topographic_error(x)])
    return np.mean(results, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", nargs="?", help="an .npz with x_train")
    mnist = parser.parse_args().mnist
    sides = {"iris": 8, "wine": 8, "breast_cancer": 11, "diabetes": 10, "digits": 15}
    tables = {
        name: (scale(getattr(datasets, f"load_{name}")().data), side)
        for name, side in sides.items()
    }
    if mnist:
        tables["MNIST, first 10,000"] = (
            np.load(mnist)["x_train"][:10_000].reshape(-1, 784) / 255,
            16,
        )
    libraries = {
        "som_torch": ours,
        "fastersom": with_fastersom,
        "MiniSom": with_minisom,
        "torchsom": with_torchsom,
    }
    print_row(["table", "map", *libraries, "against the best"], header=True)
    for name, (x, side) in tables.items():
        seeds = SEEDS if x.size < 1e6 else SEEDS[:1]
        found = np.array(
            [errors(train, x.astype(np.float32), side, seeds) for train in libraries.values()]
        )
        best = found[1:].min(0)
        gaps = f"{found[0, 0] / best[0] - 1:+.1%} / {found[0, 1] - best[1]:+.3f}"
        print_row([name, f"{side} x {side}", *(f"{q:.3f} / {t:.3f}" for q, t in found), gaps])


if __name__ == "__main__":
    main()
