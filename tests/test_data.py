"""Files as people really have them."""

import functools
import hashlib
import http.server
import io
import pickle
import socket
import tarfile
import threading
import unicodedata

import numpy as np
import pytest
import torch
import torchvision
from jobs import compose, stripes, write_folder, write_npz
from PIL import Image

from lightning_modules.data import downloads
from lightning_modules.data.images import View, apply_view, decode
from lightning_modules.data.loading import load_data


@pytest.fixture
def load(tmp_path):
    return lambda *overrides: load_data(compose(*overrides).data, tmp_path)


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def with_palette(image):
    """The indices run against the gray levels, so only the palette gives the picture."""
    indexed = Image.fromarray(255 - np.array(image)[..., 0])
    indexed.putpalette(np.arange(256, dtype=np.uint8)[::-1].repeat(3).tobytes())
    return indexed


VARIANTS = {
    "x.PNG": lambda image: (image, {}),
    "x.bmp": lambda image: (image, {}),
    "x.gif": lambda image: (image, {}),
    "x.webp": lambda image: (image, {"lossless": True}),
    "x.JPG": lambda image: (image, {"quality": 100}),
    "gray.png": lambda image: (image.convert("L"), {}),
    "gray, alpha.png": lambda image: (image.convert("LA"), {}),
    "палитра.png": lambda image: (with_palette(image), {}),
    "alpha.png": lambda image: (image.convert("RGBA"), {}),
    "cmyk.tif": lambda image: (image.convert("CMYK"), {}),
    "cmyk.jpeg": lambda image: (image.convert("CMYK"), {"quality": 100}),
    "16.png": lambda image: (Image.fromarray(np.array(image)[..., 0] * np.uint16(257)), {}),
    "16.tiff": lambda image: (Image.fromarray(np.array(image)[..., 0] * np.uint16(257)), {}),
    "float.tif": lambda image: (Image.fromarray(np.array(image)[..., 0] / np.float32(255)), {}),
    "turned.png": rotated,
    "turned.tif": rotated,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_kind_of_file_gives_the_clean_image(name, tmp_path, load):
    clean = Image.fromarray(stripes(1)[0][0, :9, :, 0]).convert("RGB")
    image, options = VARIANTS[name](clean)
    for folder in ("a", "a/deeper", "b", "b/deeper"):
        (tmp_path / "set" / folder).mkdir(parents=True)
        image.save(tmp_path / "set" / folder / name, **options)
    images, sizes = load(f"data.path={tmp_path / 'set'}").train.load()
    assert images.shape == (3, 1, 9, 12) and sizes is None
    lossy = name.lower().endswith(("jpg", "jpeg"))
    assert (images.int() - decode(clean)[0]).abs().max() <= (2 if lossy else 0)


def test_transparency_is_white():
    assert (decode(Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == 255).all()


def test_litter_changes_nothing_and_the_split_is_seeded_and_stratified(tmp_path, load):
    path = write_folder(tmp_path / "set", 60)
    clean = load(path)
    for name in (
        ".DS_Store",
        "a/._0.png",
        "b/Thumbs.db",
        ".git/x.png",
        "c/.thumbs/1.png",
        "__MACOSX/a",
    ):
        (tmp_path / "set" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "set" / name).write_bytes(b"junk")
    littered = load(path)
    assert littered.classes == ["a", "b", "c"] and littered.test.paths() == clean.test.paths()
    assert clean.test.labels.bincount().tolist() == [5, 5, 5]
    assert not set(clean.test.paths()) & set(clean.train.paths())
    assert load(path, "data.seed=1").test.paths() != clean.test.paths()


def test_train_test_and_unlabeled_folders_of_mixed_sizes(tmp_path, load):
    root = tmp_path / "set"
    write_folder(root / "train", 6, ("é", "猫"))
    write_folder(root / "Test", 2, (unicodedata.normalize("NFD", "é"),))
    write_folder(root / "unlabeled", 5)
    Image.new("L", (200, 100)).save(root / "train" / "猫" / "wide.png")
    data = load(f"data.path={root}")
    assert (len(data.train), len(data.test), len(data.unlabeled)) == (7, 2, 5)
    assert data.format == (3, 64, 64) and data.train.sizes.unique(dim=0).tolist() == [
        [32, 64],
        [64, 64],
    ]


def test_every_kind_of_array_gives_the_same_data(tmp_path, load):
    x, y = stripes(90)
    x = x[..., 0]
    clean = load(write_npz(tmp_path / "x.npz", x_train=x)).train
    for images, labels in (
        (x[..., None], y[:, None]),
        (x[:, None] / 255, y.astype(float)),
        (np.stack([x] * 3, -1).astype(np.int64), np.eye(3)[y]),
    ):
        other = load(write_npz(tmp_path / "x.npz", x_train=images, y_train=labels)).train
        assert torch.equal(other.load()[0], clean.load()[0]) and torch.equal(
            other.labels, clean.labels
        )
    shifted = load(write_npz(tmp_path / "x.npz", y_train=y * 5 + 1, y_test=y[:31] * 5 + 1))
    assert shifted.classes == ["1", "6", "11"] and torch.equal(shifted.train.labels, clean.labels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": stripes(90)[0] / 1.0}, r"x_train must lie in 0..1, got 0..249"),
        ({"x_test": np.full((31, 12, 12), np.nan)}, "x_test must be finite, got NaN"),
        ({"x_train": np.zeros((0, 12, 12))}, "x_train is empty"),
        ({"x_train": np.zeros((90, 144))}, r"got \(90, 144\)"),
        ({"y_train": np.zeros(90)}, "two classes, got only 0"),
        ({"y_train": np.zeros(89)}, r"one label an image \(90\)"),
        ({"y_test": np.full(31, 7)}, "test class 7 is unknown"),
        ({"y_train": np.array([{}] * 90)}, "pickled"),
    ],
)
def test_bad_arrays_are_named(changes, message, tmp_path, load):
    with pytest.raises(ValueError, match=message):
        load(write_npz(tmp_path / "x.npz", **changes))


def test_bad_files_and_folders_are_named(tmp_path, load, monkeypatch):
    archive, root = tmp_path / "x.npz", tmp_path / "set"
    with pytest.raises(FileNotFoundError, match=r"data\.path does not exist"):
        load(f"data.path={archive}")
    write_npz(archive)
    for content in (archive.read_bytes()[:5000], b"", b"text"):
        archive.write_bytes(content)
        with pytest.raises(ValueError, match=r"x\.npz is corrupt"):
            load(f"data.path={archive}")

    path = write_folder(root)
    (root / "d").mkdir()
    with pytest.raises(ValueError, match="d is empty"):
        load(path)
    (root / "d" / "cut.png").write_bytes((root / "a" / "0.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cannot read the image .*cut\.png"):
        load(path)
    monkeypatch.setattr("lightning_modules.data.images.MAX_PIXELS", 100)
    with pytest.raises(ValueError, match="limit of 100 pixels"):
        load(path)


def test_views_stay_inside_each_image():
    images, sizes = torch.arange(5.0).expand(2, 1, 1, 5), torch.tensor([[1, 5], [1, 3]])
    assert apply_view(images, sizes, View(True)).flatten(1).tolist() == [
        [4, 3, 2, 1, 0],
        [2, 1, 0, 3, 4],
    ]
    assert apply_view(images, sizes, View(right=1)).flatten(1).tolist() == [
        [1, 0, 1, 2, 3],
        [1, 0, 1, 3, 4],
    ]
    assert apply_view(images.mT, None, View(down=-2))[0].flatten().tolist() == [2, 3, 4, 3, 2]


def test_split_folders_under_other_names_do_not_become_classes(tmp_path, load):
    for name in ("Training", "Testing"):
        write_folder(tmp_path / "set" / name)
    with pytest.raises(ValueError, match="train and test"):
        load(f"data.path={tmp_path / 'set'}")


def test_only_the_bundled_digits_are_enlarged_and_other_arrays_are_not_read(tmp_path):
    path = write_npz(tmp_path / "x.npz", x_train=stripes(90)[0].astype("u2"), notes=np.array([{}]))
    assert load_data(compose(path).data, tmp_path).format == (3, 12, 12)
    assert load_data(compose().data, tmp_path).format == (1, 24, 24)


def test_cifar_downloads_once_and_is_then_cached(tmp_path, load, monkeypatch):
    cifar, served = torchvision.datasets.CIFAR10, tmp_path / "served"
    served.mkdir()
    batch = pickle.dumps(
        {"data": np.random.randint(256, size=(8, 3072), dtype="u1"), "labels": [0, 1] * 4}
    )
    files = {"train": batch, "test": batch, "meta": pickle.dumps({"label_names": ["plane", "car"]})}
    with tarfile.open(served / cifar.filename, "w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(f"{cifar.base_folder}/{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in {
            "url": f"http://127.0.0.1:{server.server_port}/{cifar.filename}",
            "tgz_md5": None,
            "train_list": [["train", hashlib.md5(batch).hexdigest()]],
            "test_list": [["test", hashlib.md5(batch).hexdigest()]],
            "meta": {"filename": "meta", "key": "label_names", "md5": None},
        }.items():
            monkeypatch.setattr(cifar, name, value)
        monkeypatch.setenv("no_proxy", "*")
        first = load("data=cifar10", f"data.root={tmp_path / 'cache'}")
        server.shutdown()
    cached = load("data=cifar10", f"data.root={tmp_path / 'cache'}")
    assert cached.classes == ["plane", "car"] and cached.format == (3, 32, 32)
    assert torch.equal(cached.train.store, first.train.store)


@pytest.mark.parametrize("silent", [False, True])
def test_without_a_network_the_message_names_data_path(silent, tmp_path, load, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if silent:
            port.listen()
        monkeypatch.setattr(
            torchvision.datasets.CIFAR10, "url", f"http://127.0.0.1:{port.getsockname()[1]}/x"
        )
        with pytest.raises(OSError, match=r"CIFAR10 is not cached .* data\.path"):
            load("data=cifar10", f"data.root={tmp_path}")


@pytest.mark.parametrize(("name", "side"), [("fashion_mnist", 28), ("kmnist", 28), ("stl10", 96)])
def test_other_sets_open_from_torchvisions_own_files(name, side, tmp_path, load, monkeypatch):
    kind = getattr(torchvision.datasets, compose(f"data={name}").data.name)
    monkeypatch.setattr(kind, "download", lambda self: None)
    labels = np.arange(20, dtype="u1") % 10
    if name == "stl10":
        monkeypatch.setattr(kind, "_check_integrity", lambda self: True)
        files = {
            f"{s}_X.bin": np.random.bytes(20 * 3 * 96 * 96) for s in ("train", "test", "unlabeled")
        }
        files |= {f"{s}_y.bin": (labels + 1).tobytes() for s in ("train", "test")}
        files["class_names.txt"], folder = (
            "\n".join("abcdefghij").encode(),
            tmp_path / kind.base_folder,
        )
    else:
        header = np.array([0x803, 20, 28, 28, 0x801, 20], ">u4").tobytes()
        files = {
            f"{s}-images-idx3-ubyte": header[:16] + np.random.bytes(20 * 784)
            for s in ("train", "t10k")
        }
        files |= {
            f"{s}-labels-idx1-ubyte": header[16:] + labels.tobytes() for s in ("train", "t10k")
        }
        folder = tmp_path / kind.__name__ / "raw"
    folder.mkdir(parents=True)
    for file, content in files.items():
        (folder / file).write_bytes(content)
    data = load(f"data={name}", f"data.root={tmp_path}")
    assert data.format[1:] == (side, side) and len(data.classes) == 10 and data.classes[0] != "0"
    assert (data.unlabeled is not None) == (name == "stl10")
