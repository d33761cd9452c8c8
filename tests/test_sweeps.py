import pytest
import yaml
from jobs import PATCHES, command, metrics, read_csv, write_npz


def sweep(tmp_path, *overrides, status=0):
    latest = {override.partition("=")[0]: override for override in (*PATCHES, *overrides)}
    arguments = "-m", "hydra.sweep.dir=sweep", write_npz(tmp_path / "x.npz"), *latest.values()
    printed = command(tmp_path, *arguments, status=status)[0]
    return read_csv(tmp_path / "sweep" / "summary.csv"), printed


def test_a_failed_job_gets_its_row_and_regrouping_reuses_the_map(tmp_path):
    rows, printed = sweep(tmp_path, "pyramid.group=1,99,2", "seed=0,1", status=1)
    assert [row["status"] for row in rows] == ["ok", "ok", "failed", "failed", "ok", "ok"]
    assert rows[2]["test_accuracy"] == "" and "group must be at most" in rows[2]["error"]
    assert float(rows[4]["test_accuracy"]) == metrics(tmp_path / "sweep" / "4")["test_accuracy"]
    assert [metrics(tmp_path / "sweep" / job)["seconds"]["map"] > 0 for job in "0145"] == [
        1,
        1,
        0,
        0,
    ]
    assert "over seeds" in printed and (tmp_path / "sweep" / "summary.png").exists()
    assert "earlier sweep" in command(tmp_path, "-m", "hydra.sweep.dir=sweep", status=1)[1]


@pytest.mark.parametrize(
    "launcher",
    [
        ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
        ["hydra/launcher=submitit_local"],
        ["trainer.devices=2"],
    ],
    ids=["joblib", "submitit", "two processes"],
)
def test_launchers(launcher, tmp_path):
    rows, _ = sweep(tmp_path, *launcher, "som.units=6,8")
    assert [(row["som.units"], row["features"], row["status"]) for row in rows] == [
        ("6", "30", "ok"),
        ("8", "40", "ok"),
    ]


def test_optuna_searches_the_validation_score(tmp_path):
    rows, _ = sweep(
        tmp_path,
        "+search=optuna",
        "hydra.sweeper.n_trials=3",
        "som.units=int(interval(1,4))",
        "svm.C=1e-7",
        "patch.size=1",
    )
    best = yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())[
        "best_value"
    ]
    assert len(rows) == 3 and best == max(float(row["validation_accuracy"]) for row in rows)
    assert best != max(float(row["test_accuracy"]) for row in rows)


def test_a_failed_trial_does_not_end_a_search(tmp_path):
    rows, _ = sweep(
        tmp_path, "+search=optuna", "hydra.sweeper.n_trials=6", "patch.size=choice(3,99)", status=1
    )
    assert len(rows) == 6 and {row["status"] for row in rows} == {"ok", "failed"}
