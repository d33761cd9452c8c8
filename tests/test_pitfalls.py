"""What users of other map libraries ran into. The cases with two ranks are in test_distributed."""

import math
import tracemalloc

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from torch import nn

from som_torch import Schedule, SOM1d, SOM2d, plot


@pytest.mark.parametrize("shape", [(11, 7), (7, 11), (7, 6), (7, 7)])
def test_training_u_matrix_and_topographic_error_agree_on_six_neighbors(shape):
    som = SOM2d(2, shape, hexagonal=True, neighborhood="bubble")
    for unit in (2 * shape[1] + 3, 3 * shape[1] + 3):
        gaps = (som.positions - som.positions[unit]).norm(dim=1)
        near = (gaps - 1).abs() < 1e-5
        assert near.sum() == 6
        som.weight.copy_(som.positions)
        torch.testing.assert_close(som.u_matrix(), torch.ones(shape))
        som.update(som.positions[unit], lr=0.5, sigma=1.0)
        assert torch.equal((som.weight != som.positions).any(1), near)
        for other in set(range(som.units)) - {unit}:
            som.weight.fill_(9)
            som.weight[unit], som.weight[other] = 0, 1
            assert som.topographic_error(torch.zeros(1, 2)) == 1 - int(near[other])


def test_the_u_matrix_of_a_torus_wraps_and_edges_are_means():
    for periodic, corner, far_corner in ((True, 1, 1 / 8), (False, 1, 0)):
        som = SOM2d(1, (4, 5), periodic=periodic)
        som.weight.zero_()[0] = 1
        assert (som.u_matrix()[0, 0], som.u_matrix()[3, 4]) == (corner, far_corner)
    ring = SOM1d(1, 4, periodic=True)
    ring.weight.copy_(torch.arange(4.0)[:, None])
    assert ring.u_matrix().tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize("features", [5, 40])
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_the_pca_start_lays_the_long_side_along_the_first_component(shape, features):
    rotation = torch.linalg.qr(torch.randn(features, features)).Q
    x = torch.randn(1500, features) * torch.tensor([5, 2] + [0.5] * (features - 2)) @ rotation + 100
    sheet = SOM2d(features, shape).fit(x, epochs=0).weight.view(*shape, features)
    along = sheet[-1, 0] - sheet[0, 0] if shape[0] > shape[1] else sheet[0, -1] - sheet[0, 0]
    assert torch.cosine_similarity(along, rotation[0], 0).abs() > 0.99
    torch.testing.assert_close(sheet.mean((0, 1)), x.mean(0), atol=0.01, rtol=0)


def test_every_method_uses_the_cosine():
    x = torch.randn(200, 4) * torch.rand(200, 1) * 10
    original = x.clone()
    som = SOM2d(4, (3, 3), distance="cosine", output="prototype").fit(x)
    table = 1 - torch.cosine_similarity(x[:, None], som.weight, -1)
    assert torch.equal(som.top_k(x, 3), table.argsort(1)[:, :3])
    assert torch.equal(som(x), som.weight[table.argmin(1)]) and torch.equal(x, original)
    torch.testing.assert_close(som.quantization_error(x), table.amin(1).mean())
    corner = 1 - torch.cosine_similarity(som.weight[:1], som.weight[[1, 3, 4]])
    torch.testing.assert_close(som.u_matrix()[0, 0], corner.mean())


def test_quantization_error_is_a_distance():
    som = SOM1d(4, 1).fit([[1, 2, 3, 4]], init=[[5, 6, 7, 8]], epochs=0)
    assert som.quantization_error([[1, 2, 3, 4]]) == 8


def test_a_short_online_run_draws_from_all_sorted_rows():
    som, x = SOM1d(1, 1), torch.arange(300.0)[:, None]
    som.fit(x, rule="online", schedule=Schedule.inverse_time(100, (1, 1 / 101), 1.0))
    assert 120 < som.weight.item() < 180  # these rates make the unit the mean of its rows


def test_saving_halfway_changes_nothing_and_leaves_no_stale_cache():
    batches, whole, resumed = torch.rand(100, 8, 3), SOM1d(3, 9), SOM1d(3, 9)
    resumed(batches[0])
    for step, batch in enumerate(batches):
        if step == 50:
            resumed.load_state_dict(whole.state_dict())
        winners = whole(batch)
        assert step < 50 or torch.equal(resumed(batch), winners)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_data_in_the_unit_range_keeps_weights_there():
    som = SOM2d(5, (6, 6))
    for rows in (1, 32, 4096):
        som(torch.rand(rows, 5).round())
    assert 0 <= som.weight.min() <= som.weight.max() <= 1


@pytest.mark.parametrize("rule", ["batch", "minibatch", "online"])
def test_working_memory_is_flat_in_the_rows(rule, monkeypatch):
    monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", 1 << 16)
    monkeypatch.setattr("som_torch.source.SHUFFLE_ROWS", 1 << 14)
    monkeypatch.setattr("som_torch.source.PICKS", 1 << 13)
    peaks = []
    for rows in (1 << 15, 1 << 15, 10 << 15):
        x = torch.rand(rows, 8)
        tracemalloc.start()
        with torch.profiler.profile(profile_memory=True) as profile:
            SOM1d(8, 4).fit(x, rule=rule, epochs=1, batch_size=8192)
            in_numpy = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        peaks.append(in_numpy + max(event.self_cpu_memory_usage for event in profile.events()))
    assert peaks[2] < 1.2 * peaks[1]


def test_one_nan_or_one_feature_is_an_error():
    x = torch.rand(50, 6)
    x[7, 2] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        SOM1d(6, 4).fit(x)
    assert SOM1d(6, 4, missing="mask").fit(x).weight.isfinite().all()
    with pytest.raises(ValueError, match="6 features"):
        SOM1d(6, 4)(x[:, :1])


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.double]
)
def test_other_dtypes_give_the_same_results(dtype):
    x = torch.randint(256, (300, 5)).float()
    som, other = SOM1d(5, 9).fit(x), SOM1d(5, 9).fit(x.to(dtype))
    assert torch.equal(som.winners(x), other.winners(x.to(dtype)))
    assert float(other.quantization_error(x.to(dtype))) == pytest.approx(
        float(som.quantization_error(x))
    )


@pytest.mark.parametrize("method", ["kmeans", "ward"])
def test_clustering_the_map_labels_old_and_new_rows(method):
    x, y = make_blobs(2500, 5, centers=4, random_state=1)
    som = SOM2d(5, (10, 10)).fit(x[:2000])
    clusters = som.cluster(4, x[:2000], method)
    assert len(som.classify(x[:2000], clusters)) == 2000
    assert adjusted_rand_score(som.classify(x[2000:], clusters), y[2000:]) > 0.95


def test_the_step_counter_passes_2_to_the_31():
    som = SOM1d(2, 3)
    som.steps.fill_(2**31 - 1)
    som(torch.rand(4, 2))
    som(torch.rand(4, 2))
    assert som.steps == 2**31 + 1


def test_a_frozen_map_passes_gradients_and_changes_nothing():
    model = nn.Sequential(nn.Linear(3, 3), SOM1d(3, 4, output="prototype")).train()
    model[1].frozen, before = True, model[1].weight.clone()
    model(torch.rand(5, 3)).sum().backward()
    assert model[0].weight.grad.abs().sum() > 0 and torch.equal(model[1].weight, before)


@pytest.mark.parametrize("hexagonal", [False, True])
def test_plots_take_and_return_axes_and_leave_rcparams_alone(hexagonal):
    x = torch.rand(100, 4)
    som = SOM2d(4, (3, 5), hexagonal=hexagonal).fit(x)
    labels = som.label_units(x, np.where(x[:, 0] > 0.5, "$x^", "_b"))
    axes = plt.subplots(1, 9)[1]
    before = dict(mpl.rcParams)
    drawn = [
        plot.u_matrix(som, axes[0]),
        plot.hits(som, x, axes[1]),
        plot.label_map(som, labels, axes[2]),
        plot.prototypes(som, (2, 2), axes[3]),
        plot.training_curve(som, axes[4]),
        *plot.component_planes(som, "abcd", axes=axes[5:]),
    ]
    axes[0].figure.canvas.draw()
    assert drawn == list(axes) and dict(mpl.rcParams) == before
    cells = axes[1].collections[0]
    assert cells.get_array().tolist() == som.hits(x).flatten().tolist()
    assert len(cells.get_paths()[0].vertices) == (7 if hexagonal else 5)
    plt.close("all")
