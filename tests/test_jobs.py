"""Training, loading and predicting."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import (
    AUTOENCODER,
    PATCHES,
    QUIET,
    command,
    compose,
    metrics,
    read_csv,
    run,
    stripes,
    write_folder,
    write_npz,
)
from PIL import Image
from torch import nn

from lightning_modules import load_run, plan, run_folder
from lightning_modules.build import build_model
from lightning_modules.cli import CONFIG_DIR
from lightning_modules.data.images import ImageFormat
from lightning_modules.predict import predict
from som_torch import MaskCorruption, SOMCorruption

STACK = [
    "patch.whiten=0.1",
    "som.rule=batch",
    "som.output=threshold",
    "som.distance=cosine",
    "som.units=[3,3]",
    "som.patches=2000",
    "stack={lower:{patch:{size:2},som:{units:6},pyramid:{grid:[5,1,1]}},components:4,eps:0.1,"
    "upper:{patch:{size:2},som:{units:5,patches:500},pyramid:{grid:[2,1,1]}}}",
]


def test_the_default_job_runs_offline_and_is_never_overwritten(tmp_path):
    printed, progress = command(tmp_path, "hydra.run.dir=run")
    folder = tmp_path / "run"
    assert (
        metrics(folder)["test_accuracy"] >= 0.95
        and "test accuracy" in printed
        and "Encoding" in progress
    )
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    pictures = {"confusion.png", "prototypes.png"}
    assert set(files) == {
        "config.yaml",
        "metrics.json",
        "model.ckpt",
        "test_predictions.csv",
        *pictures,
    }
    assert torch.load(folder / "model.ckpt", weights_only=True)["classes"] == list("0123456789")

    assert "holds a finished run" in command(tmp_path, "hydra.run.dir=run", "seed=1", status=1)[1]
    assert "seed would change" in command(tmp_path, "resume=run", "seed=1", status=1)[1]
    assert "test accuracy" in command(tmp_path, "resume=run")[0]
    assert files == {path.name: path.read_bytes() for path in folder.iterdir()}


def test_bad_input_is_one_message(tmp_path):
    assert (
        command(tmp_path, "som.units=0", *QUIET, status=1)[1]
        == "Error: units must be at least 1, got 0\n"
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("patch.size=13", "13 x 13 patch is larger than the 12 x 12"),
        ("pyramid.levels=5", "5 levels is finer than the 10 x 10"),
        ("data.train_size=0", "data.train_size must be at least 3, got 0"),
        ("data.train_size=91", "at most the 90 images"),
        ("svm.subsets=31", "too few for svm.subsets=31"),
        ("pyramid.grid=3", "divisions, window, stride"),
        ("+trainer.max_epoch=3", "trainer: .*max_epoch"),
        ("trainer.precision=64-true", "bf16-mixed"),
        ("pipeline=autoencoder corruption.rate=30", "rate must be"),
        ("svm.loss=l1", "'squared_hinge', 'hinge'"),
        ("som.rule=fast", "'online', 'minibatch', 'batch'"),
        ("som.units=16000000 patch.size=1 pyramid.levels=4", "GB"),
    ],
)
def test_bad_settings_are_refused_before_any_work(override, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        run(tmp_path / "run", *PATCHES, write_npz(tmp_path / "x.npz"), *override.split())
    assert (tmp_path / "run" / "error.txt").exists() and not list(tmp_path.glob("**/*.ckpt"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["svm.subsets=3", "svm.loss=hinge"],
        ["som.rule=minibatch", "som.patches=3000", "som.units=[2,4]", "pyramid.group=[1,2]"],
        ["som.control=kmeans", "som.patches=3000", "som.output=triangle", "pyramid.reduce=max"],
        ["features=icon", "views.train=[[0,0,0],[0,1,1]]"],
        ["features=phog"],
        STACK,
        AUTOENCODER,
        [
            *AUTOENCODER,
            "autoencoder.tied=false",
            "finetune.adversarial=0.3",
            "autoencoder.activation=sigmoid",
            "finetune.lr=0.03",
        ],
    ],
)
@pytest.mark.filterwarnings("error:.*max_iterations")
def test_a_loaded_run_repeats_its_test_pass(overrides, tmp_path):
    result = run(tmp_path / "run", *PATCHES, write_npz(tmp_path / "x.npz"), *overrides)
    rows, images = read_csv(tmp_path / "run" / "test_predictions.csv"), stripes(31, 1)[0]
    model = load_run(tmp_path / "run")
    scores = model(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).amax(1)
    torch.testing.assert_close(
        scores, torch.tensor([float(row["score"]) for row in rows]), atol=1e-4, rtol=0
    )
    assert model.predict(list(map(Image.fromarray, images))) == [row["label"] for row in rows]
    assert result["test_accuracy"] > 0.9 and result["test_images"] == 31


def test_test_labels_decide_nothing(tmp_path):
    run(tmp_path / "a", *PATCHES, write_npz(tmp_path / "x.npz"))
    run(tmp_path / "b", *PATCHES, write_npz(tmp_path / "x.npz", y_test=np.zeros(31)))
    torch.testing.assert_close(
        *(load_run(tmp_path / name).state_dict() for name in "ab"), atol=0, rtol=0
    )


def test_predict_on_a_folder_matches_the_run_and_keeps_text_as_text(tmp_path):
    path = write_folder(tmp_path / "my images", names=("=1+1", "-1", "a, 猫"))
    Image.fromarray(stripes(1)[0][0]).resize((500, 20)).save(
        tmp_path / "my images" / "-1" / "wide.JPG"
    )
    run(tmp_path / "run", *PATCHES, path, "data.size=16", "data.test_fraction=0.5")
    arguments = "run=run", f"input={tmp_path / 'my images'}", "output=out/p.csv", "features=f.npy"
    command(tmp_path, *arguments, module="lightning_modules.predict")
    rows = read_csv(tmp_path / "out" / "p.csv")
    assert list(rows[0]) == ["path", "label", "score"] and len(rows) == 31
    labels = {row["path"]: row["label"] for row in rows}
    assert set(labels.values()) == {"'=1+1", "-1", "a, 猫"}
    assert all(
        labels[row["path"]] == row["label"]
        for row in read_csv(tmp_path / "run" / "test_predictions.csv")
    )
    scores = load_run(tmp_path / "run").head(torch.from_numpy(np.load(tmp_path / "f.npy"))).amax(1)
    assert scores.tolist() == pytest.approx([float(row["score"]) for row in rows], abs=1e-5)

    np.save(tmp_path / "x.npy", stripes(4)[0])
    assert predict(tmp_path / "run", tmp_path / "x.npy", tmp_path / "p.csv", None, "cpu") == 4


def test_a_job_takes_an_earlier_map_and_unlabeled_images_change_it(tmp_path):
    base = [*PATCHES, write_npz(tmp_path / "x.npz")]
    earlier = f"som.from_run={tmp_path / 'a'}"
    np.save(tmp_path / "more.npy", np.full((200, 12, 12, 3), 255, np.uint8))
    run(tmp_path / "a", *base)
    regrouped = run(tmp_path / "b", *base, earlier, "pyramid.group=2", "pyramid.levels=3", "seed=5")
    run(tmp_path / "c", *base, f"data.unlabeled={tmp_path / 'more.npy'}")
    a, b, c = (load_run(tmp_path / name).features.branches[0].som.weight for name in "abc")
    assert torch.equal(a, b) and "map" not in regrouped["seconds"] and regrouped["features"] == 84
    assert c.mean(1).max() > 0.95 > a.mean(1).max()
    with pytest.raises(ValueError, match=r"has som\.units=8, and this job 9"):
        run(tmp_path / "d", *base, earlier, "som.units=9")


def test_the_pretrained_stack_is_a_plain_sequential(tmp_path):
    result = run(tmp_path / "run", *AUTOENCODER, write_folder(tmp_path / "set"))
    stack, tuned = (
        load_run(tmp_path / "run" / "pretrained.ckpt").features,
        load_run(tmp_path / "run").features,
    )
    assert [type(layer) for layer in stack] == [nn.Flatten, nn.Linear, nn.ReLU, nn.Linear, nn.ReLU]
    assert stack(torch.rand(2, 3, 12, 12)).shape == (2, 16) and not torch.equal(
        stack[1].weight, tuned[1].weight
    )
    assert {"layer1", "layer2", "softmax", "finetune"} < set(result["seconds"])
    assert all(
        (tmp_path / "run" / f"{name}.png").exists()
        for name in ("map_over_image", "corruption", "filters")
    )


@pytest.mark.parametrize(
    ("method", "first"), [("none", type(None)), ("mask", MaskCorruption), ("som", SOMCorruption)]
)
def test_the_corruption_switch_changes_nothing_else(method, first):
    config = compose("+exp=mnist_paper", f"corruption={method}")
    layers = plan.autoencoder_recipe(
        config, build_model(config, ImageFormat(1, 28, 28), ["a", "b"]), print
    ).layers
    assert type(layers[0].corruption) is first
    rates = [getattr(layer.corruption, "rate", None) for layer in layers[1:]]
    assert rates == ([None, None] if method == "none" else [0.2, 0.3])
    assert set(run_folder.differences(config, compose("+exp=mnist_paper"))) <= {"corruption.method"}


@pytest.mark.parametrize(
    "path", sorted(Path(CONFIG_DIR).glob("[es][xw]*/*.yaml")), ids=lambda path: path.stem
)
def test_every_experiment_and_sweep_builds(path):
    config = compose(f"+{path.parent.name}={path.stem}")
    model = build_model(config, ImageFormat(3, 32, 32), ["a", "b"])
    assert config.data.name != "digits" and model(torch.rand(1, 3, 32, 32)).shape == (1, 2)


def test_a_full_disk_is_named_and_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    from lightning_modules.train import train

    base, folder = [*PATCHES, write_npz(tmp_path / "x.npz")], tmp_path / "run"

    def fail_after_the_map(descriptor):
        if (folder / "work" / "map.ckpt").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"cannot write .*No space left"),
    ):
        patch.setattr("os.fsync", fail_after_the_map)
        run(folder, *base)
    assert sorted(path.name for path in (folder / "work").iterdir()) == ["data.txt", "map.ckpt"]
    write_npz(tmp_path / "x.npz", x_train=stripes(90, seed=7)[0])
    with pytest.raises(ValueError, match="training data has changed"):
        train(run_folder.read_config(folder), folder)
    write_npz(tmp_path / "x.npz")
    train(run_folder.read_config(folder), folder)
    run(tmp_path / "whole", *base)
    torch.testing.assert_close(
        load_run(folder).state_dict(), load_run(tmp_path / "whole").state_dict()
    )


STORED = sorted(Path(__file__).parent.glob("stored_runs/v*/*"))


def test_there_is_a_stored_run_for_each_format_version():
    from lightning_modules.checkpoint import FORMAT_VERSION

    assert {folder.parent.name for folder in STORED} == {f"v{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_stored_runs_give_their_stored_scores(folder, tmp_path):
    scores = load_run(folder)(torch.from_numpy(np.load(folder.parents[1] / "images.npy"))).amax(1)
    stored = [float(row["score"]) for row in read_csv(folder / "test_predictions.csv")]
    assert scores.tolist() == pytest.approx(stored, abs=1e-3)
    shutil.copytree(folder, tmp_path / "run")
    assert "test accuracy" in command(tmp_path, "resume=run")[0]


def test_truncated_foreign_and_future_checkpoints_are_named(tmp_path):
    path, whole = tmp_path / "model.ckpt", (STORED[0] / "model.ckpt").read_bytes()
    for content, message in (
        (whole[:-200], "truncated"),
        (b"", "truncated"),
        (b"hello", "foreign"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_run(tmp_path)
    for content, message in (
        (nn.ReLU(), "foreign"),
        ({}, "foreign"),
        ({"som_torch_format": 99}, "version 99"),
    ):
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            load_run(tmp_path)
