import math

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits, load_wine
from sklearn.svm import LinearSVC
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import LinearSVM

X, Y = (torch.as_tensor(part) for part in load_digits(return_X_y=True))
X = (X / 16).float()


def fit(svm, x, y, validation=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": False, "max_epochs": 20, **quiet, **options}
    trainer = pl.Trainer(accelerator="cpu", **options)
    trainer.fit(svm, DataLoader(TensorDataset(x, y), 500, shuffle=True), validation)
    return trainer


def objective(weight, bias, x, y, C, loss):
    weight, bias = np.asarray(weight, float), np.asarray(bias, float)
    signs = np.where(y.numpy()[:, None] == np.arange(len(bias)), 1, -1)
    slack = np.maximum(0, 1 - signs * (x.numpy() @ weight.T + bias))
    return ((weight**2).sum() + bias @ bias) / 2 + C * (
        slack ** (1 if loss == "hinge" else 2)
    ).sum()


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize(("C", "width"), [(0.01, 64), (1.0, 64), (0.003, 1100)])
def test_it_reaches_the_objective_of_liblinear(C, width, loss):
    x = X if width == 64 else (X[:600] @ torch.randn(64, width)).relu()
    y, svm = Y[: len(x)], LinearSVM(width, 10, C, loss)
    fit(svm, x, y)
    peer = LinearSVC(C=C, loss=loss, tol=1e-5, max_iter=100_000, random_state=0).fit(x, y)
    ours = objective(svm.linear.weight.detach(), svm.linear.bias.detach(), x, y, C, loss)
    assert ours == pytest.approx(objective(peer.coef_, peer.intercept_, x, y, C, loss), rel=1e-3)
    assert (svm(x).argmax(1) == y).float().mean() == pytest.approx(peer.score(x, y), abs=0.003)


@pytest.mark.filterwarnings("error:.*max_iterations")
@pytest.mark.parametrize(("rows", "width", "C"), [(12, 5, 0.01), (30, 40, 0.075), (30, 40, 1.0)])
def test_the_hinge_converges_on_few_separable_rows(rows, width, C):
    y = torch.arange(rows) % 3
    x = torch.randn(3, width)[y] * 2 + 0.1 * torch.randn(rows, width)
    fit(svm := LinearSVM(width, 3, C, "hinge"), x, y)
    peer = LinearSVC(C=C, loss="hinge", tol=1e-6, max_iter=100_000, random_state=0).fit(x, y)
    ours = objective(svm.linear.weight.detach(), svm.linear.bias.detach(), x, y, C, "hinge")
    assert ours <= objective(peer.coef_, peer.intercept_, x, y, C, "hinge") * 1.001


@pytest.mark.filterwarnings("error:.*max_iterations")
@pytest.mark.parametrize("C", [10, 1000])
def test_raw_features_of_very_different_scales(C):
    x, y = map(torch.as_tensor, load_wine(return_X_y=True))
    fit(svm := LinearSVM(13, 3, C), x.float(), y)
    peer = LinearSVC(C=C, dual=False, tol=1e-10, max_iter=10_000).fit(x, y)
    rule = x, y, C, "squared_hinge"
    ours = objective(svm.linear.weight.detach(), svm.linear.bias.detach(), *rule)
    assert ours <= objective(peer.coef_, peer.intercept_, *rule) * 1.001


def test_standardizing_makes_scale_offset_and_half_precision_irrelevant():
    scores = []
    for x in (X, X * 800 + 50, X.half()):
        fit(svm := LinearSVM(64, 10, 0.01, standardize=True, tolerance=1e-5), x, Y)
        scores.append(svm(x))
    torch.testing.assert_close(scores[1:], [scores[0]] * 2, atol=0.02, rtol=0)


def test_validation_picks_the_penalty_and_the_checkpoint_holds_it(tmp_path):
    svm, held_out = (
        LinearSVM(64, 10, [1e-6, 0.1, 0.2]),
        DataLoader(TensorDataset(X[1300:], Y[1300:]), 200),
    )
    trainer = fit(
        svm, X[:1300], Y[:1300], held_out, enable_checkpointing=True, default_root_dir=tmp_path
    )
    loaded = LinearSVM.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=True
    )
    tested = trainer.test(loaded, held_out, verbose=False)[0]["test_accuracy"]
    assert svm.best_C >= 0.1 and tested == pytest.approx(svm.best_accuracy) and tested > 0.88


def test_bad_input_and_an_unfinished_solution_are_named():
    with pytest.raises(ValueError, match="NaN"):
        fit(LinearSVM(64, 10), torch.where(X > 0.99, math.nan, X), Y)
    with pytest.raises(ValueError, match="labels must be 0 to 4"):
        fit(LinearSVM(64, 5), X, Y)
    with pytest.raises(ValueError, match="validation loader"):
        fit(LinearSVM(64, 10, [1, 2]), X, Y)
    with pytest.warns(UserWarning, match="max_iterations=2"):
        fit(LinearSVM(64, 10, max_iterations=2), X, Y)
