"""Labels, metrics and the scikit-learn estimator."""

import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from som_torch import SOM1d, SOM2d
from som_torch.metrics import QuantizationError, TopographicError
from som_torch.sklearn import SelfOrganizingMap


def test_units_take_the_majority_label_or_that_of_the_nearest_labeled_one():
    som = SOM1d(1, 4).fit([[0.0]], init=[[0.0], [1.0], [8.0], [9.0]], epochs=0)
    x = [[0.1], [0.2], [0.3], [9.5]]
    assert som.hits(x).tolist() == [3, 0, 0, 1]
    assert som.label_units(x, [7, 5, 7, -2]).tolist() == [7, 7, -2, -2]
    names = som.label_units(x, ["b", "a", "b", "c"])
    assert som.classify([[7.9], [1.2]], names).tolist() == ["c", "b"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [(QuantizationError, "quantization_error"), (TopographicError, "topographic_error")],
)
def test_metrics_add_up_over_unequal_batches(kind, name):
    som, x = SOM2d(3, (4, 4)), torch.rand(100, 3)
    metric = kind(som)
    for batch in x.split([1, 0, 70, 29]):
        metric.update(batch)
    torch.testing.assert_close(metric.compute(), getattr(som, name)(x))
    assert not metric.state_dict()


@pytest.mark.parametrize("options", [{}, {"shape": 5, "missing": "mask"}])
def test_check_estimator(options):
    results = check_estimator(SelfOrganizingMap(**options), on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 40 and not failed


def test_pipeline_grid_search_and_set_output():
    x, y = load_iris(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(
        StandardScaler(), SelfOrganizingMap(), LogisticRegression(max_iter=500)
    )
    grid = {"selforganizingmap__shape": [(1, 1), (3, 4)]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=3).fit(x, y)
    assert search.best_params_ == {"selforganizingmap__shape": (3, 4)} and search.best_score_ > 0.9
    assert search.best_estimator_[:-1].transform(x).columns[-1] == "selforganizingmap11"
    with pytest.raises(TypeError, match="column 'name'"):
        SelfOrganizingMap().fit(x.assign(name="iris"))


def test_partial_fit_comes_close_to_fit():
    x, streamed = np.random.default_rng(0).random((6400, 2)), SelfOrganizingMap((6, 6))
    for batch in np.split(x, 200):
        streamed.partial_fit(batch)
    assert streamed.score(x) > 1.1 * SelfOrganizingMap((6, 6)).fit(x).score(x)


def test_a_cloned_metric_follows_the_live_map_and_a_copied_model_its_own():
    som, x = SOM2d(3, (4, 4)), torch.rand(100, 3) + 5
    model = torch.nn.ModuleList([som, QuantizationError(som)])
    clone, copied, before = model[1].clone(), copy.deepcopy(model), som.quantization_error(x)
    som.fit(x)
    torch.testing.assert_close([clone(x), copied[1](x)], [som.quantization_error(x), before])


def test_reordered_columns_are_refused():
    x = load_iris(as_frame=True).data
    with pytest.raises(ValueError, match="fitted on columns"):
        SOM1d(4, 3).fit(x).winners(x.iloc[:, ::-1])
