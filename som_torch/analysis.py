"""Reading a trained map: the U-matrix, labels and clusters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from som_torch import functional
from som_torch.checks import check_count, check_option
from som_torch.grid import Grid
from som_torch.kernels.reference import directions, widest


def u_matrix(weight: Tensor, grid: Grid, distance: functional.Distance) -> Tensor:
    points = directions(weight) if distance.angular else weight.to(widest(weight.device))
    neighbors = grid.neighbors(weight.device)
    gaps = torch.stack(
        [torch.linalg.vector_norm(points - points[one], distance.p, 1) for one in neighbors.T], 1
    )
    gaps = functional.reported(gaps, distance) * (neighbors >= 0)
    return (gaps.sum(1) / (neighbors >= 0).sum(1).clamp_min(1)).to(weight.dtype).view(grid.shape)


def majority_labels(
    winners: Tensor, targets: Any, weight: Tensor, distance: functional.Distance
) -> Any:
    values = targets.cpu().numpy() if isinstance(targets, Tensor) else np.asarray(targets)
    if values.size != len(winners):
        raise ValueError(f"y must have one label a row ({len(winners)}), got {values.size}")
    classes, indices = np.unique(values.ravel(), return_inverse=True)
    pairs, votes = np.unique(winners.cpu().numpy() * len(classes) + indices, return_counts=True)
    units, labels = np.divmod(pairs[np.argsort(-votes, kind="stable")], len(classes))
    voted, first = np.unique(units, return_index=True)
    donors = functional.nearest(weight, weight[voted], distance, measured=False)[0].cpu().numpy()
    donors[voted] = np.arange(len(voted))
    result = classes[labels[first][donors]]
    return torch.from_numpy(result).to(weight.device) if result.dtype.kind in "biuf" else result


def clusters(
    weight: Tensor,
    grid: Grid,
    distance: functional.Distance,
    count: int,
    hits: Tensor | None,
    method: str,
) -> Tensor:
    # scikit-learn takes longer to import than all of this package.
    from scipy.sparse import coo_matrix
    from sklearn.cluster import AgglomerativeClustering, KMeans

    check_option("method", method, ("kmeans", "ward"))
    if check_count("clusters", count) > grid.units:
        raise ValueError(f"clusters must be at most the {grid.units} units, got {count}")
    points = (directions(weight) if distance.angular else weight).cpu().double().numpy()
    if method == "kmeans":
        model = KMeans(count, n_init=10, random_state=0)
        labels = model.fit_predict(points, sample_weight=None if hits is None else hits.cpu())
    else:
        neighbors = grid.neighbors(torch.device("cpu")).numpy()
        units, slots = np.nonzero(neighbors >= 0)
        links = coo_matrix((np.ones(len(units)), (units, neighbors[units, slots])))
        labels = AgglomerativeClustering(count, connectivity=links).fit_predict(points)
    return torch.as_tensor(labels, dtype=torch.int64, device=weight.device)
