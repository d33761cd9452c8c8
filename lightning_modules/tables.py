"""Results as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def percent(value: float | None, deviation: float | None = None) -> str:
    if value is None:
        return ""
    return f"{value:.2%}" + (f" +- {100 * deviation:.2f}" if deviation is not None else "")


def run_table(metrics: dict[str, Any], folder: Path) -> str:
    get = metrics.get
    rows = [
        ("test accuracy", percent(get("test_accuracy"), get("test_accuracy_std"))),
        ("  mean per class", percent(get("test_mean_class_accuracy"))),
        ("  before fine-tuning", percent(get("test_accuracy_before_fine_tuning"))),
        ("validation accuracy", percent(get("validation_accuracy"))),
        ("images", f"{metrics['train_images']:,} training, {metrics['test_images']:,} test"),
        ("image shape", " x ".join(map(str, metrics["image_format"]))),
        ("features", f"{metrics['features']:,}"),
        ("SVM penalty C", f"{metrics['C']:.3g}" if "C" in metrics else ""),
        ("seconds", ", ".join(f"{name} {time:.1f}" for name, time in metrics["seconds"].items())),
        ("device", metrics["device"]),
        ("run folder", str(folder)),
    ]
    return "\n" + table([row for row in rows if row[1]])
