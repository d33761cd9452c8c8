"""The patch paper's pipeline: fit the maps, encode the images, solve the SVM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.data.images import View
from lightning_modules.data.splits import Data
from lightning_modules.feature_store import FeatureStore
from lightning_modules.model import ImageClassifier, JoinedFeatures
from lightning_modules.recipes import Trained, held_out
from lightning_modules.recipes.maps import MapTraining, fit_maps
from lightning_modules.session import Run
from lightning_modules.svm import LinearSVM
from som_torch.checks import check_count, check_option

# Each standardized feature adds about 1 to a row's squared length, so C scales with 1 / features.
# The hinge starts higher: below that its best answer is "never this class", whatever the features.
PENALTIES = {
    "squared_hinge": (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0),
    "hinge": (3.0, 10.0, 30.0, 100.0, 300.0, 1000.0),
}


@dataclass(frozen=True)
class PatchRecipe:
    maps: Sequence[MapTraining]
    earlier_maps: dict[str, Tensor] | None
    map_cache: Path | None
    views: Sequence[View]
    validation: float
    subsets: int
    C: float | Sequence[float] | None
    loss: str
    tolerance: float

    def __call__(self, run: Run, data: Data, model: ImageClassifier) -> Trained:
        width, count = model.head.in_features, len(data.train)
        if check_count("svm.subsets", self.subsets) * len(data.classes) > count:
            raise ValueError(f"{count} training images are too few for svm.subsets={self.subsets}")
        first_held_out = count - held_out(count, self.validation, len(data.classes))
        check_option("svm.loss", self.loss, PENALTIES)
        search = self._svm(
            model, [c / width for c in PENALTIES[self.loss]] if self.C is None else self.C
        )
        store = FeatureStore(run, data.train, width, self.views)

        self._prepare_maps(run, data, model)
        with run.timed("encode"):
            store.fill(model)

        def choose() -> tuple[Any, Any]:
            rows = store.training_batches(0, min(count // self.subsets, first_held_out))
            _fit(run, search, rows, store.validation_batches(first_held_out, count))
            return search.best_C, search.best_accuracy

        C, accuracy = run.stage("penalty", search, choose)
        svms = nn.ModuleList(self._svm(model, C) for _ in range(self.subsets))

        def solve() -> None:
            for index, svm in enumerate(svms):
                svm.load_state_dict(search.state_dict())  # a warm start; the minimum is unique
                bounds = (count * edge // self.subsets for edge in (index, index + 1))
                _fit(run, svm, store.training_batches(*bounds))

        run.stage("svm", svms, solve)
        heads: list[Any] = [svm.linear for svm in svms]
        model.head.load_state_dict(heads[0].state_dict())
        return Trained({"validation_accuracy": accuracy, "C": C}, heads)

    def _svm(self, model: ImageClassifier, C: Any) -> LinearSVM:
        shape = model.head.in_features, len(model.classes)
        return LinearSVM(*shape, C, self.loss, standardize=True, tolerance=self.tolerance)

    def _prepare_maps(self, run: Run, data: Data, model: ImageClassifier) -> None:
        features = model.features
        assert isinstance(features, JoinedFeatures)
        if not self.maps:
            return
        if self.earlier_maps is not None:
            features.load_state_dict(self.earlier_maps)
        else:
            splits = [data.train] if data.unlabeled is None else [data.train, data.unlabeled]
            splits = [replace(split, sizes=model.roomy(split.sizes)) for split in splits]
            branches = list(features.branches)
            run.stage(
                "map", features, lambda: fit_maps(run, branches, splits, self.maps), self.map_cache
            )
        if self.maps[0].control == "shuffled":
            run.reseed("shuffle")
            weight = features.get_buffer("branches.0.som.weight")
            weight.copy_(weight[torch.randperm(len(weight))])


def _fit(run: Run, svm: Any, training: Any, validation: Any = None) -> None:
    # An SVM's epoch is one whole solution, so the user's limits on epochs and steps do not apply.
    trainer = run.trainer(
        "SVM",
        max_epochs=len(svm.penalties),
        min_epochs=0,
        max_steps=-1,
        precision="32-true",
        limit_train_batches=1.0,
        limit_val_batches=0 if validation is None else 1.0,
        check_val_every_n_epoch=1,
        gradient_clip_val=None,
        accumulate_grad_batches=1,
    )
    trainer.fit(svm, training, validation)
