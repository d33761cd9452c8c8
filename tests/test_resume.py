import signal
import time

import pytest
import torch
from jobs import AUTOENCODER, PATCHES, command, metrics, run, start, write_npz

from lightning_modules import load_run

LONGER = [*AUTOENCODER, "pretrain.epochs=15", "finetune.epochs=15"]


def stop_at(folder, file, how, *arguments):
    process = start(folder.parent, *arguments)
    while not (folder / file).exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)
    process.send_signal(how)
    printed = process.communicate(timeout=60)[1]
    assert not (folder / "metrics.json").exists()
    return printed


@pytest.mark.parametrize(
    ("overrides", "files"),
    [
        (PATCHES, ["config.yaml", "work/penalty.ckpt"]),
        (LONGER, ["work/layer1-epoch.ckpt", "work/finetune-epoch.ckpt"]),
    ],
    ids=["patches", "autoencoder"],
)
def test_a_killed_and_interrupted_run_ends_as_an_unbroken_one(overrides, files, tmp_path):
    overrides, folder = [*overrides, write_npz(tmp_path / "x.npz")], tmp_path / "run"
    stop_at(folder, files[0], signal.SIGKILL, *overrides, "hydra.run.dir=run")
    assert f"resume={folder}" in stop_at(folder, files[1], signal.SIGINT, "resume=run")
    assert "unfinished run" in command(tmp_path, "hydra.run.dir=run", status=1)[1]
    command(tmp_path, "resume=run")
    whole = run(tmp_path / "whole", *overrides)
    torch.testing.assert_close(
        load_run(folder).state_dict(), load_run(tmp_path / "whole").state_dict()
    )
    assert (
        metrics(folder)["test_accuracy"] == whole["test_accuracy"]
        and not (folder / "work").exists()
    )
