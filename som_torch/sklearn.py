"""The map as a scikit-learn estimator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from som_torch import encodings, fitting
from som_torch.checks import check_finite
from som_torch.inputs import as_tensor, check_columns
from som_torch.schedule import Schedule, Span
from som_torch.som import SOM, SOM1d, SOM2d

PARTIAL_STEPS = 100


class SelfOrganizingMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A map with the interface of `KMeans`. Options are those of `SOM2d`, `SOM` and `SOM.fit`.

    Args:
        shape: ``(rows, cols)``, or the number of units of a chain.
        random_state: As elsewhere in scikit-learn.
        device: Where the map lives and computes.

    Attributes:
        som_: The fitted `SOM`, for its U-matrix, labels and plots.
        cluster_centers_: The ``(units, features)`` prototypes.
        labels_: The winner of each training row.

    >>> SelfOrganizingMap(shape=(3, 4)).fit_transform(np.random.rand(100, 5)).shape
    (100, 12)
    """

    def __init__(
        self,
        shape: int | Sequence[int] = (10, 10),
        *,
        hexagonal: bool = False,
        periodic: bool = False,
        distance: str = "euclidean",
        neighborhood: str = "gaussian",
        missing: str = "error",
        rule: str | None = None,
        epochs: int | None = None,
        sigma: Span | None = None,
        lr: Span | None = None,
        batch_size: int = 256,
        init: Any = "pca",
        random_state: Any = None,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        self.shape = shape
        self.hexagonal = hexagonal
        self.periodic = periodic
        self.distance = distance
        self.neighborhood = neighborhood
        self.missing = missing
        self.rule = rule
        self.epochs = epochs
        self.sigma = sigma
        self.lr = lr
        self.batch_size = batch_size
        self.init = init
        self.random_state = random_state
        self.device = device
        self.progress = progress

    def _table(self, X: Any, reset: bool) -> torch.Tensor:
        if not reset:
            check_is_fitted(self, "som_")
        if hasattr(X, "columns"):
            check_columns(X)
        # The map finds NaN and inf itself, without another pass over the data.
        X = validate_data(
            self, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=False
        )
        return as_tensor(X)

    def _weights(self, sample_weight: Any, x: torch.Tensor) -> Any:
        return None if sample_weight is None else _check_sample_weight(sample_weight, x.numpy())

    def _fitted(self, x: torch.Tensor, sample_weight: Any, epochs: int | None) -> SOM:
        options = {
            name: getattr(self, name)
            for name in ("periodic", "distance", "neighborhood", "missing")
        }
        seed = int(check_random_state(self.random_state).randint(1 << 31))
        # The constructor's random weights are replaced, and must not advance torch's generator.
        with torch.random.fork_rng(devices=[]):
            if np.ndim(self.shape):
                shape = tuple(np.asarray(self.shape).tolist())
                som: SOM = SOM2d(x.shape[1], shape, hexagonal=self.hexagonal, sync=False, **options)
            elif self.hexagonal:
                raise ValueError(f"hexagonal=True needs shape=(rows, cols), got {self.shape}")
            else:
                som = SOM1d(x.shape[1], self.shape, sync=False, **options)  # type: ignore[arg-type]
        names = "rule", "sigma", "lr", "batch_size", "progress"
        return som.to(self.device, x.dtype).fit(
            x,
            epochs=epochs,
            init="uniform" if self.init is None else self.init,
            sample_weight=sample_weight,
            generator=torch.Generator().manual_seed(seed),
            **{name: getattr(self, name) for name in names},
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "SelfOrganizingMap":
        """Train a new map."""
        x = self._table(X, reset=True)
        self.som_ = self._fitted(x, self._weights(sample_weight, x), self.epochs)
        self.labels_ = self._winners(x)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "SelfOrganizingMap":
        """One `SOM.update`. The first call on a new estimator starts the map from its batch.

        The rates then fall over 100 calls. After `fit`, calls only refine the map.
        """
        is_new = not hasattr(self, "som_")
        x = self._table(X, reset=is_new)
        weights = self._weights(sample_weight, x)
        if is_new:
            self.som_ = self._fitted(x, weights, epochs=0)
            rates = (
                self.lr or (0.5, 0.01),
                self.sigma or fitting.default_sigma(self.som_.grid, self.neighborhood),
            )
            self.som_.schedule = Schedule.geometric(PARTIAL_STEPS, *rates)
            self.som_.steps.zero_()
        self.som_.update(x.numpy(), sample_weight=weights)
        self.labels_ = self._winners(x)
        return self

    def _winners(self, x: torch.Tensor) -> Any:
        return self.som_.winners(x.numpy()).cpu().numpy()

    def predict(self, X: Any) -> Any:
        """Each row's winner."""
        return self._winners(self._table(X, reset=False))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, then each row's winner."""
        return self.fit(X, y, sample_weight).labels_

    def transform(self, X: Any) -> Any:
        """``(rows, units)`` distances."""
        x, som = self._table(X, reset=False), self.som_
        check_finite("X", x, allow_nan=som.missing == "mask")
        rows = x.to(som.weight.device)
        return encodings.codes("distance", rows, som.weight, som._metric, 0).cpu().numpy()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the quantization error, so that higher is better."""
        x = self._table(X, reset=False)
        gaps = self.som_._gaps(self.som_._rows(x.numpy())).cpu().double()
        return -float(np.average(gaps, weights=self._weights(sample_weight, x)))

    @property
    def cluster_centers_(self) -> Any:
        return self.som_.weight.cpu().numpy()

    @property
    def _n_features_out(self) -> int:
        return self.som_.units

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "mask"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
