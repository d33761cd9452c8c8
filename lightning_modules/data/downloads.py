"""Public data sets, as arrays under the names that Keras uses, or as class folders."""

import http.client
import socket
from pathlib import Path
from typing import Any

from som_torch.checks import check_option

TORCHVISION = (
    "CIFAR10",
    "CIFAR100",
    "STL10",
    "MNIST",
    "FashionMNIST",
    "KMNIST",
    "QMNIST",
    "Caltech101",
)
TIMEOUT_SECONDS = 5


def _open(name: str, root: Path, **options: Any) -> Any:
    import torchvision

    before = socket.getdefaulttimeout()
    # torchvision sets no timeout, and would wait for minutes behind a firewall.
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        return getattr(torchvision.datasets, name)(str(root), download=True, **options)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise OSError(
            f"{name} is not cached in {root} and could not be downloaded "
            f"({' '.join(str(error).split())}). Set data.path to an .npz file or a folder of images"
        ) from error
    finally:
        socket.setdefaulttimeout(before)


def fetch(name: str, root: Path) -> tuple[dict[str, Any] | list[Path], list[str] | None]:
    """The arrays or the class folders, and the names of numbered classes."""
    check_option("data.name", name, ("digits", *TORCHVISION))
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return {"x_train": digits.images / 16, "y_train": digits.target}, None
    if name == "Caltech101":
        dataset = _open(name, root)
        return [Path(dataset.root, "101_ObjectCategories", c) for c in dataset.categories], None
    arrays = {}
    for split in ("train", "test"):
        options = {"split": split} if name == "STL10" else {"train": split == "train"}
        dataset = _open(name, root, **options)
        labels = dataset.labels if name == "STL10" else dataset.targets
        arrays[f"x_{split}"] = dataset.data
        arrays[f"y_{split}"] = labels[:, 0] if name == "QMNIST" else labels
    if name == "STL10":
        arrays["x_unlabeled"] = _open(name, root, split="unlabeled").data
    return arrays, None if name in ("MNIST", "QMNIST") else list(dataset.classes)
