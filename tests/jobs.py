"""Small data sets, and ways to run the jobs on them."""

import csv
import json
import os
import subprocess
import sys

import hydra
import numpy as np
from PIL import Image

from lightning_modules import run_folder
from lightning_modules.cli import CONFIG_DIR
from lightning_modules.train import train

QUIET = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu"]
PATCHES = [*QUIET, "patch.size=3", "som.units=8"]
AUTOENCODER = [
    *QUIET,
    "pipeline=autoencoder",
    "autoencoder.widths=[24,16]",
    "corruption.grid=3",
    *(
        f"{phase}.{key}"
        for phase in ("pretrain", "softmax", "finetune")
        for key in ("epochs=4", "batch_size=8")
    ),
]


def stripes(count, seed=0, classes=3):
    """12 x 12 color images of noisy stripes, whose direction is their label."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    rows, cols = np.indices((12, 12))
    patterns = np.stack([rows, cols, rows + cols, rows - cols]) // 2 % 2
    images = 150 * patterns[labels, :, :, None] + rng.integers(100, size=(count, 12, 12, 3))
    return images.astype(np.uint8), labels


def write_npz(path, **changes):
    arrays = dict(zip(("x_train", "y_train", "x_test", "y_test"), (*stripes(90), *stripes(31, 1))))
    np.savez(path, **(arrays | changes))
    return f"data.path={path}"


def write_folder(root, count=30, names=("a", "b", "c"), seed=0):
    for index, (image, label) in enumerate(zip(*stripes(count, seed, len(names)))):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index}.png")
    return f"data.path={root}"


def compose(*overrides):
    with hydra.initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        return hydra.compose("config", list(overrides))


def run(folder, *overrides):
    """The job, in this process."""
    train(run_folder.start(folder, compose(*overrides)), folder)
    return metrics(folder)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def start(cwd, *arguments, module="lightning_modules.train"):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    line = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(line, cwd=cwd, env=environment, **pipes)


def command(cwd, *arguments, status=0, **options):
    """A command as a user runs it. Returns what it printed to stdout and to stderr."""
    process = start(cwd, *arguments, **options)
    try:
        output = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output[1][-3000:]
    return output
