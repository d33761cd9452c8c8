"""The SVM on generated float16 features on disk: ``python -m benchmarks.large_svm FOLDER``."""

import argparse
import tempfile
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.memory import measure
from lightning_modules import LinearSVM
from som_torch.inputs import as_tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="needs 2 bytes a value")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--features", type=int, default=100_000)
    options = parser.parse_args()
    torch.manual_seed(0)
    # Rectified mixtures of a few factors are correlated as pooled codes are.
    factors = torch.randn(options.rows, 64)
    mixing = torch.randn(64, options.features) / torch.arange(1, 65)[:, None].sqrt()
    labels = (factors[:, :10] + 0.3 * torch.randn(options.rows, 10)).argmax(1)
    with tempfile.TemporaryFile(dir=options.folder) as file:
        for rows in factors.split(32):
            file.write((rows @ mixing).relu_().half().numpy().data)
        file.flush()
        x = as_tensor(np.memmap(file, np.float16, "r", shape=(options.rows, options.features)))
        svm = LinearSVM(options.features, 10, C=1 / options.features, standardize=True)
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = pl.Trainer(max_epochs=1, devices=1, **quiet)
        warnings.filterwarnings("error", "the SVM .* stopped")
        measure(
            f"{options.rows:,} x {options.features:,}",
            lambda: trainer.fit(svm, DataLoader([(x, labels)], None)),
        )
    print(f"Proven within {svm.tolerance:.2%} of the minimum after {svm.iterations} passes")


if __name__ == "__main__":
    main()
