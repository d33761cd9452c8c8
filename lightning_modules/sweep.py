"""A sweep's summary, built from its jobs' files: only those survive a launcher or a crash."""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lightning_modules import run_folder, tables
from lightning_modules.files import write_csv, write_json

SUMMARY, JOBS, MAPS = "summary.csv", ".jobs", ".maps"
COLUMNS = (
    "test_accuracy",
    "test_accuracy_std",
    "test_mean_class_accuracy",
    "test_accuracy_before_fine_tuning",
    "validation_accuracy",
    "features",
)


class Job(NamedTuple):
    name: str
    overrides: list[str]
    metrics: dict[str, Any]
    status: str
    error: str

    @property
    def settings(self) -> dict[str, str]:
        pairs = (override.partition("=") for override in self.overrides)
        return {key.lstrip("+"): value for key, _, value in pairs}


def enroll(root: Path, folder: Path, overrides: list[str]) -> None:
    name = folder.relative_to(root).as_posix()
    write_json(root / JOBS / f"{name.replace('/', '_')}.json", [name, overrides])


def read_jobs(root: Path) -> list[Job]:
    jobs = []
    for path in (root / JOBS).glob("*.json"):
        name, overrides = json.loads(path.read_text(encoding="utf-8"))
        metrics, error = root / name / run_folder.METRICS, root / name / run_folder.ERROR
        if metrics.exists():
            jobs.append(Job(name, overrides, json.loads(metrics.read_text("utf-8")), "ok", ""))
        elif error.exists():
            jobs.append(Job(name, overrides, {}, "failed", error.read_text("utf-8").split("\n")[0]))
        else:
            jobs.append(Job(name, overrides, {}, "unfinished", ""))
    return sorted(jobs, key=lambda job: re.sub(r"\d+", lambda n: n[0].zfill(9), job.name))


def swept_keys(jobs: list[Job]) -> list[str]:
    keys = dict.fromkeys(key for job in jobs for key in job.settings)
    return [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]


def write_summary(root: Path) -> list[Job]:
    jobs = read_jobs(root)
    keys = swept_keys(jobs)
    # An override may share its name with a metric, as `features` does.
    names = [f"{key} (override)" if key in COLUMNS else key for key in keys]
    rows = [
        [
            job.name,
            *(job.settings.get(key) for key in keys),
            *(job.metrics.get(column) for column in COLUMNS),
            job.metrics.get("seconds", {}).get("total"),
            job.status,
            job.error,
            " ".join(job.overrides),
        ]
        for job in jobs
    ]
    header = ["job", *names, *COLUMNS, "seconds", "status", "error", "overrides"]
    write_csv(root / SUMMARY, header, rows)
    return jobs


def over_seeds(
    jobs: list[Job], keys: list[str]
) -> dict[tuple[str, ...], tuple[float, float | None]]:
    """The mean test accuracy for each setting of `keys`, and its deviation if there is one."""
    groups: dict[tuple[str, ...], list[Job]] = {}
    for job in jobs:
        if job.metrics:
            groups.setdefault(tuple(job.settings.get(key, "") for key in keys), []).append(job)
    result = {}
    for setting, runs in groups.items():
        values = [run.metrics["test_accuracy"] for run in runs]
        spread = statistics.stdev(values) if runs[1:] else runs[0].metrics.get("test_accuracy_std")
        result[setting] = statistics.mean(values), spread
    return result


def _plotted(jobs: list[Job]) -> tuple[list[str], Any]:
    keys = [key for key in swept_keys(jobs) if key != "seed"] or ["seed"]
    if "pyramid.group" in keys:
        # Grouping is about the length of the features, so that is its axis.
        keys[keys.index("pyramid.group")] = "feature size"
        jobs = [
            job._replace(overrides=[*job.overrides, f"feature size={job.metrics.get('features')}"])
            for job in jobs
        ]
    return keys, over_seeds(jobs, keys)


def _report(jobs: list[Job]) -> str:
    keys = swept_keys(jobs)
    rows = [["job", *keys, "test accuracy", "validation", "seconds", "status"]]
    for job in jobs:
        get = job.metrics.get
        rows.append(
            [
                job.name,
                *(job.settings.get(key, "") for key in keys),
                tables.percent(get("test_accuracy"), get("test_accuracy_std")),
                tables.percent(get("validation_accuracy")),
                f"{job.metrics['seconds']['total']:.1f}" if job.metrics else "",
                f"{job.status}: {job.error}" if job.error else job.status,
            ]
        )
    if "seed" not in keys:
        return tables.table(rows)
    keys.remove("seed")
    means = [[*setting, tables.percent(*pair)] for setting, pair in over_seeds(jobs, keys).items()]
    return tables.table(rows) + "\n\n" + tables.table([[*keys, "test accuracy over seeds"], *means])


class Summary(Callback):
    """Guards the sweep folder, and ends a sweep with its table, its plot and its exit status."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        root = Path(config.hydra.sweep.dir)
        if (root / JOBS).exists() and config.get("resume") is None:
            sys.exit(f"Error: {root} holds an earlier sweep; choose another hydra.sweep.dir")

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        from lightning_modules.pictures import draw_sweep

        root = Path(config.hydra.sweep.dir)
        if not (root / JOBS).exists():
            return
        jobs = write_summary(root)
        draw_sweep(root / "summary.png", *_plotted(jobs))
        print(f"\n{_report(jobs)}\n\nSummary: {root / SUMMARY}")
        if failed := sum(job.status != "ok" for job in jobs):
            sys.exit(f"Error: {failed} of {len(jobs)} jobs failed")
