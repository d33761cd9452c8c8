"""From the ``data`` config to checked training and test images."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_modules.data import arrays, folders
from lightning_modules.data.downloads import fetch
from lightning_modules.data.images import ImageFormat
from lightning_modules.data.splits import Data, Split
from som_torch.checks import check_count, check_number

MAX_SPARE = 10_000
# The 8 x 8 originals have too few patches for a histogram.
DIGITS_SIDE = 24


class Part(NamedTuple):
    images: Tensor | list[Path]
    labels: Any = None


def load_data(config: Any, scratch: Path, progress: bool = False) -> Data:
    """Training images come in a seeded order that `Split.mixed` stratifies."""
    parts, names = _find(config)
    if config.unlabeled is not None:
        parts["unlabeled"] = Part(unlabeled_images(Path(config.unlabeled), "data.unlabeled"))
    classes = np.unique(parts["train"].labels).tolist()
    if len(classes) < 2:
        raise ValueError(f"training needs at least two classes, got only {classes[0]!r}")
    numbers = {label: number for number, label in enumerate(classes)}
    unknown = set(parts["test"].labels.tolist()) - set(classes) if "test" in parts else None
    if unknown:
        raise ValueError(f"the test class {min(unknown)!r} is unknown to training")

    is_digits = config.path is None and config.name == "digits"
    size = DIGITS_SIDE if is_digits and config.size is None else config.size
    image_format = _format(parts["train"].images, size)
    splits = {}
    for name, (images, labels) in parts.items():
        store, sizes = _store(images, image_format, scratch, progress)
        paths = None if isinstance(images, Tensor) else list(map(str, images))
        labels = None if labels is None else [numbers[label] for label in labels.tolist()]
        splits[name] = Split.of(store, labels, sizes, paths)
    if _is_gray(splits["train"].store):
        splits = {name: replace(s, store=_one_channel(s.store)) for name, s in splits.items()}

    train = splits["train"].mixed(config.seed)
    test = splits.get("test")
    if test is None:
        share = check_number("data.test_fraction", config.test_fraction, most=0.9, positive=True)
        kept = max(len(classes), len(train) - max(1, round(share * len(train))))
        if kept >= len(train):
            raise ValueError(f"{len(train)} images are too few to set any aside for testing")
        train, test = train[:kept], train[kept:]
        test = test[test.index.argsort()]
    if config.test_size is not None:
        test = test.mixed(config.seed)[: _size("data.test_size", config.test_size, len(test), 1)]
    count = len(train)
    if config.train_size is not None:
        count = _size("data.train_size", config.train_size, count, len(classes))
    if names is not None and classes == list(range(len(names))):
        classes = names
    spare = train[count:][:MAX_SPARE]
    return Data(train[:count], test, list(map(str, classes)), splits.get("unlabeled"), spare)


def _size(name: str, value: Any, available: int, least: int) -> int:
    if check_count(name, value, least) > available:
        raise ValueError(f"{name} must be at most the {available} images there are, got {value}")
    return value


def unlabeled_images(path: Path, key: str) -> Tensor | list[Path]:
    """The images of a folder, an image file, an ``.npy`` or an ``.npz``."""
    if not path.exists():
        raise FileNotFoundError(f"{key} does not exist: {path}")
    if path.suffix.lower() in (".npy", ".npz") and path.is_file():
        content = arrays.read_npz(path)
        name = next(iter(content)) if len(content) == 1 else "x_test"
        if name not in content:
            raise ValueError(f"{path} must hold one array, or x_test; it has {list(content)}")
        return arrays.as_images(name, content[name])
    files = folders.image_files(path) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{key} holds no images: {path}")
    return files


def _find(config: Any) -> tuple[dict[str, Part], list[str] | None]:
    if config.path is None:
        source, names = fetch(config.name, Path(config.root).expanduser())
        if isinstance(source, dict):
            return _from_arrays(source, config.name), names
        return {"train": _from_classes(source)}, None
    path = Path(config.path)
    if not path.exists():
        raise FileNotFoundError(f"data.path does not exist: {path}")
    parts = _from_folder(path) if path.is_dir() else _from_arrays(arrays.read_npz(path), str(path))
    return parts, None


def _from_arrays(content: dict[str, Any], origin: str) -> dict[str, Part]:
    has_test = "x_test" in content or "y_test" in content
    parts = {}
    for split in ("train", "test") if has_test else ("train",):
        x, y = f"x_{split}", f"y_{split}"
        if missing := [key for key in (x, y) if key not in content]:
            raise ValueError(f"{origin} has no {missing[0]} array; it has {list(content)}")
        images = arrays.as_images(x, content.pop(x))
        parts[split] = Part(images, arrays.as_labels(y, content[y], len(images)))
    if "x_unlabeled" in content:
        parts["unlabeled"] = Part(arrays.as_images("x_unlabeled", content["x_unlabeled"]))
    return parts


def _from_classes(class_folders: list[Path], may_be_empty: bool = False) -> Part:
    files, labels = folders.labeled_files(class_folders, may_be_empty)
    return Part(files, np.array(labels))


def _class_folders(parent: Path) -> list[Path]:
    found = folders.entries(parent)
    loose = [path for path in found if path.suffix.lower() in folders.EXTENSIONS and path.is_file()]
    classes = [path for path in found if path.is_dir()]
    if not classes:
        raise ValueError(f"{parent} has no class folders: put each class's images in its own")
    if loose:
        print(
            f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}",
            file=sys.stderr,
        )
    return classes


def _check_not_splits(classes: list[Path]) -> None:
    """Two or three "classes" with the same subfolders are splits under other names."""
    contents = [[p.name for p in folders.entries(c) if p.is_dir()] for c in classes[:4]]
    if 2 <= len(classes) <= 3 and len(contents[0]) > 1 and contents.count(contents[0]) > 1:
        raise ValueError(
            f"{' and '.join(map(str, classes))} hold the same subfolders, as splits do; name them "
            "train and test, or if they are classes, put them inside a folder called train"
        )


def _from_folder(root: Path) -> dict[str, Part]:
    inside = {path: path.name.lower() for path in _class_folders(root)}
    parts = {}
    for path in [path for path, name in inside.items() if name in ("unlabeled", "unlabelled")]:
        parts["unlabeled"] = Part(unlabeled_images(path, "the unlabeled folder"))
        del inside[path]
    named = {name: path for path, name in inside.items()}
    # A folder called train that holds images itself is the class of railway trains.
    if "train" not in named or not any(path.is_dir() for path in folders.entries(named["train"])):
        if set(named) <= {"train", "test", "val"}:
            raise ValueError(f"{root} has no class folders: put each class's images in its own")
        _check_not_splits(list(inside))
        return {"train": _from_classes(list(inside)), **parts}
    parts["train"] = _from_classes(_class_folders(named.pop("train")))
    if "test" in named:
        parts["test"] = _from_classes(_class_folders(named.pop("test")), may_be_empty=True)
        if not parts["test"].images:
            raise ValueError(f"the test folder of {root} has no images")
    for path in named.values():
        print(f"Left out {path}: beside train, only test and unlabeled are read", file=sys.stderr)
    return parts


def _format(images: Tensor | list[Path], size: int | None) -> ImageFormat:
    channels = images.shape[1] if isinstance(images, Tensor) else 3
    if size is not None:
        return ImageFormat(channels, check_count("data.size", size), size)
    if isinstance(images, Tensor):
        return ImageFormat(*images.shape[1:])
    return folders.natural_format(images)


def _store(
    images: Tensor | list[Path], image_format: ImageFormat, scratch: Path, progress: bool
) -> tuple[Tensor, Tensor | None]:
    if isinstance(images, Tensor):
        return image_format.batch(images)
    store, sizes = folders.store_images(images, image_format, scratch, progress)
    return store, None if (sizes == torch.tensor(image_format[1:])).all() else sizes


def _is_gray(store: Tensor) -> bool:
    return store.shape[1] == 3 and all((part == part[:, :1]).all() for part in store.split(256))


def _one_channel(store: Tensor) -> Tensor:
    if _is_gray(store):
        return store[:, :1]
    image_format = ImageFormat(1, *store.shape[2:])
    return torch.cat([image_format.fit(part)[0] for part in store.split(256)])
