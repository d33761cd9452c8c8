"""The rules, against loops written from the papers and against peers."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from som_torch import Schedule, SOM1d, SOM2d

RULES = "batch", "minibatch", "online"


def papers_loop(weight, x, steps):
    """Eq. 1 to 3 with the schedule of section 3.2."""
    m, index = len(weight), np.arange(len(weight))
    for t in range(steps):
        if t < 1000:
            alpha, sigma = 0.1 - 0.09 * t / 1000, m / 2 + (1 - m / 2) * t / 1000
        else:
            done = (t - 1000) / (500 * m)
            alpha, sigma = 0.01 - 0.009 * done, 1 - done
        b = x[t % len(x)]
        k = np.linalg.norm(b - weight, axis=1).argmin()
        weight = weight + alpha * np.exp(-((index - k) ** 2) / (2 * sigma**2))[:, None] * (
            b - weight
        )
    return weight


@pytest.mark.parametrize("units", [3, 128])
def test_online_rule_equals_the_papers_loop(units):
    x, som = torch.rand(7000, 48), SOM1d(48, units)
    expected = papers_loop(som.weight.double().numpy(), x.double().numpy(), 1000 + 500 * units)
    som.fit(x, rule="online", schedule=Schedule.kohonen(units), shuffle=False, init=None)
    np.testing.assert_allclose(som.weight, expected, atol=1e-7)


# MiniSom's Chebyshev distance takes no absolute value, so it is no oracle for that one.
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
def test_online_rule_agrees_with_minisom_step_for_step(distance):
    from minisom import MiniSom

    x = np.random.default_rng(0).normal(size=(200, 4))
    peer = MiniSom(5, 7, 4, 2.0, 0.5, activation_distance=distance, random_seed=0)
    start = peer.get_weights().copy()
    som = SOM2d(4, (5, 7), distance=distance).double()
    for step, row in enumerate(x):
        peer.update(row, peer.winner(row), step, len(x))
        # MiniSom divides both rates by 1 + 2 * step / steps.
        shrink = 1 + 2 * (step + 1) / len(x)
        schedule = Schedule.inverse_time(step + 1, (0.5, 0.5 / shrink), (2.0, 2.0 / shrink))
        som.fit(x, rule="online", schedule=schedule, init=start, shuffle=False)
        np.testing.assert_allclose(som.weight, peer.get_weights().reshape(35, 4), atol=1e-9)


def test_batch_rule_and_errors_agree_with_fastersom():
    import fastersom

    x = np.random.default_rng(0).random((600, 5), dtype=np.float32)
    peer = fastersom.SOM(6, 8, 6, 3.0, 0.8, init=x[:48], device="cpu").fit(x)
    som = SOM2d(5, (6, 8)).fit(x, schedule=Schedule.geometric(6, 1.0, (3.0, 0.8)), init=x[:48])
    np.testing.assert_allclose(som.weight, peer.weights_, atol=1e-5)
    assert float(som.quantization_error(x)) == pytest.approx(peer.quantization_error(x), rel=1e-4)
    assert float(som.topographic_error(x)) == pytest.approx(peer.topographic_error(x), abs=1e-6)


def test_one_row_gives_equation_2(device):
    som, x = SOM1d(3, 9).to(device), torch.rand(3, device=device)
    before = som.weight.clone()
    h = torch.exp(-((torch.arange(9, device=device) - som.winners(x)) ** 2) / 8)
    som.update(x, lr=0.1, sigma=2.0)
    torch.testing.assert_close(som.weight, before + 0.1 * h[:, None] * (x - before))


@given(
    st.integers(0, 1000),
    st.sampled_from(RULES),
    st.sampled_from(["gaussian", "bubble", "triangle"]),
    st.sampled_from(["pca", "sample", "uniform"]),
    st.integers(1, 300),
)
def test_weights_stay_in_the_range_of_the_data(seed, rule, neighborhood, init, rows):
    x = torch.rand(rows, 3, generator=torch.Generator().manual_seed(seed)) ** 4
    som = SOM2d(3, (4, 5), neighborhood=neighborhood).fit(x, rule=rule, init=init, epochs=2)
    som.update(x.repeat(50, 1), lr=1.0, sigma=3.0)
    assert (som.weight >= x.amin(0) - 1e-6).all() and (som.weight <= x.amax(0) + 1e-6).all()


@pytest.mark.parametrize("rule", RULES)
def test_constant_data_stays_exact(rule):
    assert (SOM1d(2, 200).fit(torch.full((9, 2), 3.0), rule=rule, epochs=5).weight == 3).all()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
def test_defaults_order_a_chain(rule, scale):
    som = SOM2d(1, (1, 30)).fit(torch.rand(500, 1) * scale, rule=rule, init="sample")
    assert som.weight.diff(dim=0).sign().sum().abs() == 29
    assert som.history[-1] < max(som.history) / 2


@pytest.mark.parametrize("rule", RULES)
def test_a_generator_fixes_the_map_and_leaves_the_global_one_alone(rule):
    x, maps = torch.rand(300, 4), [SOM2d(4, (3, 3)) for _ in range(2)]
    state = torch.get_rng_state()
    for som in maps:
        som.fit(x, rule=rule, epochs=2, init="sample", generator=torch.Generator().manual_seed(1))
    assert torch.equal(maps[0].weight, maps[1].weight) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rule", RULES)
def test_every_kind_of_input_gives_the_same_map(rule, tmp_path, monkeypatch):
    x = torch.rand(512, 4)
    options = {"rule": rule, "epochs": 3, "shuffle": False, "batch_size": 64}
    expected = SOM2d(4, (3, 4)).fit(x, **options).weight
    np.save(tmp_path / "x.npy", x)
    monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", 400)
    for data in (
        x.view(8, 64, 4),
        x.tolist(),
        np.asfortranarray(x.numpy()),
        x.flip(0).numpy()[::-1],
        pd.DataFrame(x.numpy()).astype({0: "Float64"}),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        list(x.split(64)),
        DataLoader(TensorDataset(x, torch.zeros(512)), 64),
    ):
        torch.testing.assert_close(SOM2d(4, (3, 4)).fit(data, **options).weight, expected)


def test_the_start_sees_all_of_a_long_sorted_stream():
    x = torch.linspace(0, 1, 50_000)[:, None]
    for data in (x, list(x.split(333))):
        weight = SOM1d(1, 200).fit(data, epochs=0, init="sample").weight
        assert weight.histc(4, 0, 1).min() > 30


def test_shuffling_in_slices_visits_each_row_once(monkeypatch):
    from som_torch.source import Source

    monkeypatch.setattr("som_torch.source.SHUFFLE_ROWS", 30)
    x = torch.arange(100.0)[:, None]
    blocks = [block.rows for block in Source(x, None, x, False, 10).blocks(16, True, None)]
    assert list(map(len, blocks)) == [16] * 6 + [4]
    assert torch.equal(torch.cat(blocks).sort(0).values, x)


def test_sample_weights_count_as_repeats():
    x, repeats = torch.rand(80, 3), torch.randint(4, (80,))
    weighted = SOM2d(3, (3, 4)).fit(x, sample_weight=repeats)
    repeated = SOM2d(3, (3, 4)).fit(x.repeat_interleave(repeats, 0))
    torch.testing.assert_close(weighted.weight, repeated.weight)
    assert weighted.history == pytest.approx(repeated.history, rel=1e-5)
    for rule in ("minibatch", "online"):
        assert SOM1d(3, 5).fit(x, rule=rule, sample_weight=x[:, 0] < 0.5).weight[:, 0].max() < 0.5


@pytest.mark.parametrize("rule", RULES)
def test_missing_values_are_masked_and_imputed(rule):
    full = torch.rand(600, 1) * torch.tensor([1.0, 2, -1, 3])
    x = full.clone()
    x[torch.arange(600), torch.randint(4, (600,))] = math.nan
    som = SOM1d(4, 40, missing="mask").fit(x, rule=rule)
    imputed = som.impute(x)
    assert (imputed - full).abs().mean() < 0.01 and torch.equal(imputed[x == x], full[x == x])


def test_schedules():
    lr, sigma = Schedule.kohonen(8).at(torch.tensor([0, 500, 1000, 3000, 5000, 2**40]))
    assert lr.tolist() == pytest.approx([0.1, 0.055, 0.01, 0.0055, 0.001, 0.001])
    assert sigma.tolist() == pytest.approx([4, 2.5, 1, 0.5, 0, 0])
    assert Schedule.geometric(2, 1.0, (4, 1)).at(torch.arange(3))[1].tolist() == [4, 2, 1]
    assert Schedule.inverse_time(3, 1.0, (6, 1.5)).at(torch.arange(3))[1].tolist() == [6, 3, 2]


def test_the_mexican_hat_pushes_far_units_away():
    som = SOM1d(1, 3, neighborhood="mexican_hat")
    som.fit([[0.0]], init=[[0.5], [1.0], [1.0]], schedule=Schedule.linear(1, 0.5, 0.5))
    assert som.weight.flatten().tolist() == pytest.approx([0.25, 1, 1 + 1.5 * math.exp(-8)])


@pytest.mark.parametrize("shape", [(1, 30), (10, 10)])
def test_the_mexican_hat_gives_a_usable_map_by_default(shape):
    x = torch.rand(2000, 3)
    hat, bell = (SOM2d(3, shape, neighborhood=name).fit(x) for name in ("mexican_hat", "gaussian"))
    assert (
        hat.quantization_error(x) < 1.05 * bell.quantization_error(x) and hat.weight.abs().max() < 2
    )


@pytest.mark.parametrize("method", ["fit", "update", "winners", "quantization_error"])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor([[0, 0], [1, math.nan]]), r"NaN at index \(1, 1\)"),
        (torch.tensor([[-math.inf, 0]]), "-inf"),
        (torch.rand(5, 1), r"2 features, got shape \(5, 1\)"),
        (pd.DataFrame({"size": [1.0], "color": ["red"]}), "column 'color'"),
    ],
)
def test_bad_rows_are_named_and_change_nothing(method, x, message):
    som = SOM1d(2, 4)
    before = som.weight.clone()
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(som, method)(x)
    assert torch.equal(som.weight, before) and som.steps == 0 and not som.frozen


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SOM1d(2, 0), "units must be at least 1, got 0"),
        (lambda: SOM1d(2, 2.5), "units must be an integer, got 2.5"),
        (lambda: SOM2d(2, (5000, 5000)), "at most 16777216 units"),
        (lambda: SOM1d(2, 3, distance="l3"), "'euclidean', 'cosine', 'manhattan', 'chebyshev'"),
        (lambda: SOM1d(2, 3, distance="cosine", missing="mask"), "cannot serve"),
        (lambda: SOM2d(2, (3, 4), hexagonal=True, periodic=True), "even number of rows, got 3"),
        (lambda: SOM1d(2, 3).fit(torch.empty(0, 2)), "empty"),
        (lambda: SOM1d(2, 3).fit(torch.rand(4, 2), rule="sgd"), "'batch', 'minibatch', 'online'"),
        (lambda: SOM1d(2, 3).fit(torch.rand(4, 2), init="zeros"), "'pca', 'sample', 'uniform'"),
        (lambda: SOM1d(2, 3).fit(torch.rand(4, 2), sigma=(2, -1)), "sigma.* got -1"),
        (lambda: SOM1d(2, 3).fit(torch.rand(2, 2), sample_weight=[1, -1]), "negative"),
        (lambda: SOM1d(2, 3).fit(iter([torch.rand(4, 2)])), "re-iterable"),
        (lambda: SOM1d(2, 3).fit(torch.rand(4, 2, dtype=torch.float64) * 1e200), "range of"),
        (lambda: SOM1d(2, 3).update(torch.rand(4, 2), lr=-1), "lr must be at least 0"),
        (lambda: SOM1d(2, 3, neighborhood="mexican_hat").update(torch.rand(4, 2)), "online"),
        (lambda: SOM1d(2, 3)(torch.empty(4, 2, device="meta")), "device meta and the map on cpu"),
        (lambda: SOM1d(2, 3, missing="mask").winners([[math.nan] * 2]), "only NaN"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_inf_among_huge_and_missing_values_is_named():
    x = torch.full((300, 40), -1e38)
    x[0, 0], x[1, 1] = torch.inf, torch.nan
    with pytest.raises(ValueError, match=r"got inf at index \(0, 0\)"):
        SOM1d(40, 4, missing="mask").winners(x)


def test_the_online_rule_takes_rows_in_one_order_whatever_their_layout(device, monkeypatch):
    monkeypatch.setattr("som_torch.source.PICKS", 16)
    x, shares, schedule = torch.rand(40, 9), torch.rand(40), Schedule.linear(70, 0.3, (2, 0))
    maps = [
        SOM1d(9, 7)
        .to(device)
        .fit(
            rows,
            rule="online",
            schedule=schedule,
            init=x[:7],
            sample_weight=shares,
            generator=torch.Generator().manual_seed(0),
        )
        for rows in (x, x.T.contiguous().T)
    ]
    assert torch.equal(maps[0].weight, maps[1].weight)
    assert maps[0].history == pytest.approx(maps[1].history)
