"""Apply a finished run: ``python -m lightning_modules.predict run=RUN_DIR input=IMAGES``."""

import contextlib
from pathlib import Path

import hydra
from omegaconf import DictConfig, OmegaConf

from lightning_modules.cli import CONFIG_DIR, collect_less_often, one_message
from lightning_modules.files import atomic, write_csv


def predict(run: Path, source: Path, output: Path, features: Path | None, device: str) -> int:
    """Write ``path,label,score`` for every image, and return their number."""
    import numpy as np
    import torch
    from tqdm.auto import tqdm

    from lightning_modules.checkpoint import load_run
    from lightning_modules.data.folders import decode_all
    from lightning_modules.data.loading import unlabeled_images

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load_run(run)
    try:
        model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={device} cannot be used: {error}") from error
    images = unlabeled_images(source, "input")
    rows: list[tuple[str, str, float]] = []
    with torch.no_grad(), atomic(features) if features else contextlib.nullcontext() as file:
        if file:
            shape = len(images), model.head.in_features
            header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        for start in tqdm(range(0, len(images), model.batch_size), "Predicting", disable=None):
            batch = images[start : start + model.batch_size]
            if isinstance(batch, list):
                names, embedded = (
                    list(map(str, batch)),
                    model.embed(*decode_all(batch, model.format)),
                )
            else:
                names, embedded = (
                    list(map(str, range(start, start + len(batch)))),
                    model.embed(batch),
                )
            scores, labels = model.head(embedded).max(1)
            rows += zip(
                names, [model.classes[i] for i in labels.tolist()], scores.tolist(), strict=True
            )
            if file:
                file.write(embedded.cpu().numpy().data)
    write_csv(output, ["path", "label", "score"], rows)
    return len(rows)


def _path(config: DictConfig, key: str) -> Path:
    if OmegaConf.is_missing(config, key):
        raise ValueError(f"{key}= is required, as in: run=RUN_DIR input=IMAGE_OR_FOLDER")
    return Path(str(config[key])).expanduser()


@hydra.main(config_path=CONFIG_DIR, config_name="predict", version_base="1.3")
def main(config: DictConfig) -> None:
    with one_message():
        run, source, output = (_path(config, key) for key in ("run", "input", "output"))
        features = None if config.features is None else _path(config, "features")
        for key, path, suffix in (("output", output, ".csv"), ("features", features, ".npy")):
            # This also keeps a slip from replacing an image or a run's own files.
            if path and (path.suffix.lower() != suffix or path.resolve() == source.resolve()):
                raise ValueError(f"{key} must be a {suffix} file other than the input, got {path}")
        count = predict(run, source, output, features, config.device)
    print(f"Wrote {count} prediction(s) to {output}")


if __name__ == "__main__":
    collect_less_often()
    main()
