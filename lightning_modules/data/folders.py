"""Images from folders, decoded once into a file on disk so that memory stays flat."""

import os
import shutil
import sys
import tempfile
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags
from torch import Tensor
from tqdm.auto import tqdm

from lightning_modules.data.images import EXTENSIONS, ImageFormat, decode, open_image

DEFAULT_SIDE = 64
LARGEST_NATIVE_SIDE = 128
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in a fixed order, less hidden files and what systems leave behind."""
    names = [n for n in os.listdir(folder) if not n.startswith(".") and n.lower() not in _LITTER]
    return [folder / name for name in sorted(names, key=class_name)]


def class_name(name: str) -> str:
    """macOS spells accents in file names with combining marks, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def image_files(folder: Path) -> list[Path]:
    """All images at any depth. Other files are counted aloud, in case they are images too."""
    images, others, pending, seen = [], [], [folder], set()
    while pending:
        current = pending.pop(0)
        if current.resolve() in seen:
            continue
        seen.add(current.resolve())
        for path in entries(current):
            if path.is_dir():
                pending.append(path)
            elif path.suffix.lower() in EXTENSIONS:
                images.append(path)
            else:
                others.append(path)
    if others:
        print(
            f"Left out {len(others)} file(s) of no image type, such as {others[0]}", file=sys.stderr
        )
    return images


def labeled_files(folders: list[Path], may_be_empty: bool = False) -> tuple[list[Path], list[str]]:
    """The images in these class folders, and each one's class."""
    files, labels = [], []
    for folder in folders:
        found = image_files(folder)
        if not found and not may_be_empty:
            raise ValueError(f"the class folder {folder} is empty: it has no images")
        files += found
        labels += [class_name(folder.name)] * len(found)
    return files, labels


def natural_format(files: list[Path]) -> ImageFormat:
    """The images' own size if they share a small one, and otherwise 64 x 64."""
    sizes = set()
    for path in files:
        with open_image(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            # Pillow already reports a TIFF's upright size.
            sizes.add(image.size if turned and image.format != "TIFF" else image.size[::-1])
        if len(sizes) > 1 or max(*next(iter(sizes))) > LARGEST_NATIVE_SIDE:
            return ImageFormat(3, DEFAULT_SIDE, DEFAULT_SIDE)
    return ImageFormat(3, *sizes.pop())


def decode_all(files: list[Path], image_format: ImageFormat) -> tuple[Tensor, Tensor]:
    """The images and their sizes, decoded on torch's number of threads."""

    def read(paths: list[Path]) -> list[tuple[Tensor, tuple[int, int]]]:
        return [image_format.fit(decode(path)[None]) for path in paths]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        groups = pool.map(read, [files[start : start + 32] for start in range(0, len(files), 32)])
        images, sizes = zip(*(pair for group in groups for pair in group), strict=True)
    return torch.cat(images), torch.tensor(sizes)


def store_images(
    files: list[Path], image_format: ImageFormat, scratch: Path, progress: bool
) -> tuple[Tensor, Tensor]:
    """`decode_all`, into a nameless file under `scratch` that is mapped into memory."""
    needed, free = len(files) * image_format.values, shutil.disk_usage(scratch).free
    if needed > free:
        raise OSError(
            f"the decoded images need {needed / 1e9:.1f} GB in {scratch}, which has "
            f"{free / 1e9:.1f} GB free; lower data.size"
        )
    # Small tensors kept from each block can pin the heap, so that no freed block is used again.
    sizes = torch.empty(len(files), 2, dtype=torch.int64)
    with (
        tempfile.TemporaryFile(dir=scratch) as file,
        tqdm(total=len(files), desc="Reading images", disable=not progress) as bar,
    ):
        for start in range(0, len(files), 512):
            images, own = decode_all(files[start : start + 512], image_format)
            file.write(images.contiguous().numpy().data)
            sizes[start : start + 512] = own
            bar.update(len(own))
        file.flush()
        store = np.memmap(file, np.uint8, "r+", shape=(len(files), *image_format))
    return torch.from_numpy(store), sizes
