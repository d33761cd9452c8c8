"""Two gloo processes on loopback against one process."""

import pytest
import torch
import torch.distributed as dist
from jobs import AUTOENCODER, PATCHES, command, metrics, read_csv, run, write_npz
from torch import nn

from lightning_modules import load_run
from som_torch import SOM2d
from som_torch.metrics import QuantizationError

SHARES = [(40, 24), (64, 0), (0, 64)]


def experiments(rank):
    """What each process does with its shards; a rank of None stands for one process with all."""
    torch.manual_seed(0)
    x, results = torch.rand(3, 64, 5), {}

    def mine(rows, shares):
        return rows if rank is None else rows.split(shares)[rank]

    model = nn.Sequential(nn.Linear(5, 4), SOM2d(4, (3, 3), output="prototype"))
    wrapped = model if rank is None else nn.parallel.DistributedDataParallel(model)
    for rows, shares in zip(x, SHARES):
        wrapped(mine(rows, shares)).sum().backward()
    results["layer"] = model[1].state_dict()

    for shares in SHARES:
        for rule in ("batch", "minibatch"):
            som = SOM2d(5, (3, 4)).fit(
                mine(x[0], shares), rule=rule, epochs=4, shuffle=False, sync=True
            )
            metric = QuantizationError(som)
            metric.update(mine(x[1], shares))
            results[f"{rule} {shares}"] = som.weight, torch.tensor(som.history), metric.compute()
    # Ranks with different numbers of mini-batches must not hang; a local fit must not wait.
    SOM2d(5, (2, 2)).fit(mine(x[0], (60, 4)), rule="minibatch", epochs=2, batch_size=8, sync=True)
    if not rank:
        results["local"] = SOM2d(5, (2, 2)).fit(x[0]).weight
    return results


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(experiments(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_unequal_and_empty_shards_give_the_map_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path,), 2)
    expected = experiments(None)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), expected)
    del expected["local"]
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), expected)


@pytest.mark.parametrize(
    "overrides",
    [
        [
            *PATCHES,
            "som.rule=minibatch",
            "som.patches=2001",
            "svm.tolerance=1e-6",
            "data.validation=0.01",
        ],
        [
            *AUTOENCODER,
            "corruption=none",
            "finetune.input_dropout=0",
            "data.train_size=64",
            "autoencoder.matmul_precision=highest",
        ],
    ],
    ids=["patches", "autoencoder"],
)
def test_a_job_on_two_processes_gives_the_model_of_one(overrides, tmp_path):
    overrides = [*overrides, write_npz(tmp_path / "x.npz")]
    one = run(tmp_path / "one", *overrides)
    command(tmp_path, *overrides, "trainer.devices=2", "hydra.run.dir=two")
    two = metrics(tmp_path / "two")
    assert (two["processes"], two["test_accuracy"]) == (2, one["test_accuracy"])
    assert len(read_csv(tmp_path / "two" / "test_predictions.csv")) == 31
    states = (load_run(tmp_path / name).state_dict() for name in ("one", "two"))
    torch.testing.assert_close(*states, atol=2e-3, rtol=0.01)


def test_torchrun_gives_the_sequential_map_of_one_process(tmp_path):
    overrides = [*PATCHES, write_npz(tmp_path / "x.npz")]
    run(tmp_path / "one", *overrides)
    launcher = (
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "lightning_modules.train",
    )
    printed = command(
        tmp_path,
        *launcher,
        *overrides,
        "trainer.devices=2",
        "hydra.run.dir=two",
        module="torch.distributed.run",
    )[0]
    one, two = (load_run(tmp_path / name).features.state_dict() for name in ("one", "two"))
    torch.testing.assert_close(one, two, atol=0, rtol=0)
    assert printed.count("test accuracy") == 1
