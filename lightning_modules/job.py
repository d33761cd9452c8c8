"""One job: start its processes, load the data, run the recipe, write the results."""

import functools
import logging
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from torch.multiprocessing.spawn import ProcessRaisedException

from lightning_modules import checkpoint, evaluation, pictures, plan, run_folder
from lightning_modules.budget import check_memory
from lightning_modules.build import build_model, plain
from lightning_modules.cli import USER_ERRORS
from lightning_modules.data.loading import load_data
from lightning_modules.data.splits import Data
from lightning_modules.files import PARTIAL, write_csv, write_json
from lightning_modules.model import ImageClassifier
from lightning_modules.recipes import Trained
from lightning_modules.session import Run
from som_torch.checks import check_count, check_option
from som_torch.distributed import all_gather

PRETRAINED = "pretrained.ckpt"


def launch(config: Any, folder: Path, map_cache: Path | None) -> None:
    """Run the job in this process, or in one for each of ``trainer.devices``."""
    _quiet_lightning()
    options = config.trainer
    check_option("trainer.strategy", options.strategy, ("auto", "ddp", "ddp_spawn"))
    # The other precisions would convert the weights, which stay float32.
    check_option(
        "trainer.precision", str(options.precision), ("32", "32-true", "16-mixed", "bf16-mixed")
    )
    hardware = {key: plain(options[key]) for key in ("accelerator", "devices", "num_nodes")}
    try:
        fabric = Fabric(**hardware)
    except Exception as error:
        raise ValueError(f"trainer: {error}") from error
    work = functools.partial(_work, config=config, folder=folder, map_cache=map_cache)
    if not hasattr(fabric.strategy, "parallel_devices"):
        work(fabric)
        return
    # Lightning's other way to start processes reruns the command, and with it a whole sweep.
    started = TorchElasticEnvironment.detect() or SLURMEnvironment.detect()
    fabric = Fabric(**hardware, strategy="ddp" if started else "ddp_spawn")
    try:
        fabric.launch(work)
    except ProcessRaisedException as error:
        kind, _, message = str(error).strip().rpartition("\n")[2].partition(": ")
        if kind in _names(USER_ERRORS):
            raise ValueError(message) from error
        raise


def _names(kinds: Any) -> set[str]:
    return {name for kind in kinds for name in (kind.__name__, *_names(kind.__subclasses__()))}


def _quiet_lightning() -> None:
    """Each stage has a Trainer of its own, and each would print the same banners."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*LeafSpec",
        ".*defined a `validation_step`",
        ".*sync_dist=True",
        "GPU available",
    ):
        warnings.filterwarnings("ignore", message)


def _work(fabric: Fabric, config: Any, folder: Path, map_cache: Path | None) -> None:
    _quiet_lightning()
    start = time.perf_counter()
    seed = check_count("seed", config.seed, least=0)
    run = Run(folder, seed, plain(config.trainer), fabric.device, fabric.world_size > 1)
    if run.group and len(set(all_gather(str(folder), run.group))) > 1:
        raise ValueError("every process needs the same run folder; set hydra.run.dir")
    if run.rank == 0:
        for leftover in folder.glob(f"**/.*{PARTIAL}"):
            leftover.unlink()

    try:
        run.trainer("")
    except (TypeError, MisconfigurationException) as error:
        raise ValueError(f"trainer: {error}") from error

    with run.timed("data"):
        # The first process downloads, and the others then find the cache.
        if run.rank == 0:
            data = load_data(config.data, folder, run.shows_progress)
        run.barrier()
        if run.rank != 0:
            data = load_data(config.data, folder)
        run.check_same_data(data.fingerprint())
    run.reseed("build")
    check_memory(config, data, run.device)
    model = build_model(config, data.format, data.classes).to(run.device)

    def save(name: str, state: dict[str, Any]) -> None:
        if run.rank == 0:
            checkpoint.save_model(folder / name, model, config, state)

    if config.pipeline == "autoencoder":
        trained = plan.autoencoder_recipe(config, model, lambda s: save(PRETRAINED, s))(
            run, data, model
        )
    else:
        trained = plan.patch_recipe(config, model, map_cache)(run, data, model)
    with run.timed("test"):
        scores = evaluation.class_scores(run, model, data.test, trained.heads)
    save(run_folder.MODEL, model.state_dict())
    if run.rank == 0:
        _report(run, config, data, model.cpu(), trained, scores, start)
    run.barrier()


def _report(
    run: Run,
    config: Any,
    data: Data,
    model: ImageClassifier,
    trained: Trained,
    scores: torch.Tensor,
    start: float,
) -> None:
    matrices = evaluation.confusions(scores, data.test.labels)
    with run.timed("report"):
        best, chosen = scores[0].max(1)
        predicted, true = (
            [model.classes[i] for i in c.tolist()] for c in (chosen, data.test.labels)
        )
        rows = zip(data.test.paths(), predicted, best.tolist(), true, strict=True)
        write_csv(run.folder / "test_predictions.csv", ["path", "label", "score", "truth"], rows)
        pictures.draw_confusion(run.folder / "confusion.png", matrices.sum(0), model.classes)
        if config.pipeline == "autoencoder":
            run.reseed("pictures")
            pictures.draw_corruptions(run.folder, data.train[:10].load()[0], config.corruption)
            pictures.draw_filters(
                run.folder / "filters.png", checkpoint.load_run(run.folder / PRETRAINED)
            )
        elif config.features == "som":
            pictures.draw_prototypes(run.folder / "prototypes.png", model)
    on_gpu = run.device.type == "cuda"
    metrics = {
        **evaluation.test_metrics(matrices),
        **trained.metrics,
        "train_images": len(data.train),
        "test_images": len(data.test),
        "image_format": list(model.format),
        "features": model.head.in_features,
        "device": torch.cuda.get_device_name(run.device) if on_gpu else run.device.type,
        "processes": run.world_size,
        "seconds": {**run.seconds, "total": time.perf_counter() - start},
    }
    # Written last: its presence is what makes a run finished.
    write_json(run.folder / run_folder.METRICS, metrics)
    shutil.rmtree(run.work, ignore_errors=True)
