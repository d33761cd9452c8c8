"""Time and working memory at 1x and 10x, and the largest sizes: ``python -m benchmarks.memory``.

Working memory is the peak of anonymous memory above what the process held before the work. Pages
of memory-mapped files do not count: the system drops them when it needs room. Linux only.
"""

import argparse
import functools
import itertools
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.timing import duration, once, print_row
from som_torch import SOM1d, SOM2d


def anonymous(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(name: str, work: Callable[[], Any]) -> Any:
    process, done = psutil.Process(), threading.Event()
    levels = [anonymous(process)]

    def watch() -> None:
        while not done.wait(0.005):
            levels.append(anonymous(process))

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds, result = once(work)
    done.set()
    watcher.join()
    print_row([name, duration(seconds), f"{(max(levels) - levels[0]) / 1e6:,.0f} MB"])
    return result


def mapped_rows(path: Path, rows: int, features: int, dtype: type) -> np.ndarray:
    block = np.random.default_rng(0).integers(256, size=(100_000, features)).astype(dtype)
    with path.open("wb") as file:
        for _ in range(rows // len(block)):
            file.write(block.data)
    return np.memmap(path, dtype, "r", shape=(rows, features))


def folder_job(root: Path, images: int) -> Callable[[], Any]:
    import hydra

    from lightning_modules import run_folder
    from lightning_modules.cli import CONFIG_DIR
    from lightning_modules.train import train

    rng = np.random.default_rng(0)
    for index in range(images):
        path = root / "images" / str(index % 4) / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(250 + index % 4, size=(64, 64, 3), dtype=np.uint8)).save(path)
    with hydra.initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        config = hydra.compose(
            "config",
            ["+exp=cifar", f"data.path={root / 'images'}", "trainer.enable_progress_bar=false"],
        )
    runs = (root / f"run{number}" for number in itertools.count())
    return lambda: train(run_folder.start(run := next(runs), config), run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder on disk with 5 GB free")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as scratch:
        root = Path(scratch)
        print_row(["work", "time", "working memory"], header=True)
        for rule in ("batch", "minibatch", "online"):
            SOM2d(32, 16).fit(torch.rand(999, 32), rule=rule, epochs=1)  # loads the kernels
        for rows in (1_000_000, 10_000_000):
            x = mapped_rows(root / f"{rows}", rows, 32, np.float32)
            for rule in ("batch", "minibatch", "online"):
                options = {"rule": rule, "epochs": 1, "batch_size": 4096}
                measure(
                    f"one {rule} epoch, {rows:,} x 32 mapped rows, 256 units",
                    functools.partial(SOM2d(32, 16).fit, x, **options),
                )
        x = mapped_rows(root / "long", 34_000_000, 64, np.uint8)
        measure(
            f"two batch epochs, {x.size:,} mapped uint8 values, 64 units",
            lambda: SOM1d(64, 64).fit(x, epochs=2),
        )
        x = torch.rand(20_000, 8)
        measure(
            "ten batch epochs, 20,000 x 8, 500 x 500 units", lambda: SOM2d(8, 500).fit(x, epochs=10)
        )
        once(folder_job(root / "warm", 100))
        for images in (4000, 40_000):
            measure(
                f"`+exp=cifar` on a folder of {images:,} images of 64 x 64",
                folder_job(root / f"job{images}", images),
            )


if __name__ == "__main__":
    main()
