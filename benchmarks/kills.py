"""Kill a job at random moments, and compare each resumed run with an unbroken one.

``python -m benchmarks.kills 10 +exp=cifar data.path=cifar10.npz``
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("overrides", nargs="*")
    options, moments = parser.parse_args(), random.Random(0)
    train = [sys.executable, "-m", "lightning_modules.train", "trainer.enable_progress_bar=false"]

    def finish(folder: Path, *arguments: str) -> dict[str, torch.Tensor]:
        subprocess.run([*train, *arguments], check=True, stdout=subprocess.DEVNULL)
        return torch.load(folder / "model.ckpt", weights_only=True)["state_dict"]

    with tempfile.TemporaryDirectory() as scratch:
        start, whole = time.perf_counter(), Path(scratch, "whole")
        expected = finish(whole, *options.overrides, f"hydra.run.dir={whole}")
        length, same = time.perf_counter() - start, []
        print_row(["killed at", "work that was saved", "same weights, bit for bit"], header=True)
        while len(same) < options.kills:
            folder, moment = Path(tempfile.mkdtemp(dir=scratch)), moments.uniform(0, length)
            job = subprocess.Popen(
                [*train, *options.overrides, f"hydra.run.dir={folder}"], stdout=subprocess.DEVNULL
            )
            time.sleep(moment)
            job.kill()
            job.wait()
            if (folder / "metrics.json").exists():
                continue
            saved = sorted(path.stem for path in folder.glob("work/[!.]*"))
            # Killed before it had written its config, a run needs its settings again.
            settings = [] if (folder / "config.yaml").exists() else options.overrides
            found = finish(folder, *settings, f"resume={folder}")
            same.append(all(torch.equal(found[name], value) for name, value in expected.items()))
            print_row([f"{moment:.1f} s", ", ".join(saved), same[-1]])
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
