"""Every back end against float64 oracles and against the reference."""

import contextlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from som_torch import Grid, force_backend, functional, kernels
from som_torch.functional import DISTANCES, Distance
from som_torch.neighborhood import NEIGHBORHOODS

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:numpy"
)

seeds = st.integers(0, 1000)
grids = st.builds(
    lambda rows, cols, hexagonal, periodic: Grid(
        (rows + (rows % 2) * (hexagonal and periodic), cols), hexagonal, periodic
    ),
    st.integers(1, 8),
    st.integers(1, 60),
    st.booleans(),
    st.booleans(),
)


def true_distances(x, weight, p=2):
    gaps = np.nan_to_num(x.double().numpy()[:, None] - weight.double().numpy(), nan=0)
    return np.linalg.norm(gaps, p, axis=2)


def on_reference(function, *arguments):
    with force_backend("reference"):
        return function(*arguments)


def moved(device, *arguments):
    return [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]


HARD_DATA = {
    "offset": lambda n: torch.rand(n, 48) + 1000,
    "far clusters": lambda n: torch.rand(n, 48) + 1e4 * (torch.randint(2, (n, 1)) * 2 - 1),
    "tiny": lambda n: torch.rand(n, 48) * 1e-30,
    "denormal": lambda n: torch.rand(n, 48) * 1e-40,
    "huge": lambda n: (torch.rand(n, 48) - 0.5) * 3e38,
    "mixed scales": lambda n: torch.rand(n, 48) * 10.0 ** torch.randint(-20, 20, (n, 1)),
    "float64 offset": lambda n: torch.rand(n, 48, dtype=torch.float64) + 1e12,
}


@pytest.mark.parametrize("p", [2, 1, math.inf])
@pytest.mark.parametrize("kind", HARD_DATA)
def test_winners_are_right_on_hard_data(device, kind, p):
    x, weight = HARD_DATA[kind](64), HARD_DATA[kind](23)
    with torch.autocast(device.type, torch.bfloat16):
        winners = kernels.nearest(x.to(device), weight.to(device), p, False, False)[0].cpu()
    table = true_distances(x, weight, p)
    assert (table[range(len(x)), winners] <= table.min(1) * (1 + 1e-9)).all()


def on_a_line(count):
    """Neighbors differ by far less than one step of int16."""
    return torch.rand(count, 1) * torch.ones(48) + 1e-4 * torch.rand(count, 48)


# At these sizes the CPU scores in int16, and starts over in float32 where that decides too little.
LARGE_DATA = HARD_DATA | {
    "plain": lambda n: torch.randn(n, 13),
    "one outlier": lambda n: torch.rand(n, 48).index_fill_(0, torch.tensor(7), 1e5),
    "a line": on_a_line,
}


@pytest.mark.parametrize("kind", LARGE_DATA)
def test_winners_are_right_on_a_large_map(kind):
    x, weight = LARGE_DATA[kind](1001), LARGE_DATA[kind](203)
    winners, distances = kernels.nearest(x, weight, 2, False, True)
    table = true_distances(x, weight)
    assert (table[range(len(x)), winners] <= table.min(1) * (1 + 1e-12)).all()
    assert torch.allclose(distances, torch.from_numpy(table.min(1)).to(x.dtype), atol=1e-44)


@pytest.mark.parametrize("rows", [1, 7, 130])
@pytest.mark.parametrize("p", [2, math.inf])
@pytest.mark.parametrize("kind", LARGE_DATA)
def test_ranks_and_distances_on_hard_data(kind, p, rows):
    x, weight = (LARGE_DATA[kind](count).repeat(1, 2) for count in (130, 203))
    table = true_distances(x[:rows], weight, p)
    for k in (1, 5):
        ranks = kernels.ranks(x[:rows], weight, p, False, k).view(k, rows).T.numpy()
        found = np.take_along_axis(table, ranks, 1)
        np.testing.assert_allclose(found, np.sort(table)[:, :k], rtol=1e-12)
    expected = torch.from_numpy(table).to(x.dtype)
    found = kernels.distances(x[:rows], weight, p, False)
    torch.testing.assert_close(found, expected, rtol=2e-6, atol=1e-44)


@pytest.mark.parametrize("scale", [2.0**700, 2.0**-700])
def test_float64_distances_at_any_scale(scale):
    x, weight = torch.rand(20, 5, dtype=torch.float64), torch.rand(9, 5, dtype=torch.float64)
    table = kernels.distances(x * scale, weight * scale, 2, False)
    np.testing.assert_allclose(table / scale, true_distances(x, weight), rtol=1e-12)


def test_one_row_has_a_winner_when_all_its_distances_overflow():
    weight = torch.tensor([[-3e307], [-2e307]], dtype=torch.float64).repeat(1, 64)
    assert kernels.ranks(-weight[:1], weight, 2, False, 1).tolist() == [1]


@pytest.mark.parametrize("features", [1, 2, 3, 4])
def test_winners_among_crowded_points(features):
    """Many units lie within float32's error of the best score, in any groups and classes."""
    x, weight = (
        torch.randint(2, (count, 1)) + 1e-3 * torch.rand(count, features) for count in (300, 2003)
    )
    for points in (x, weight):
        points[::2] = torch.rand_like(points[::2])
    winners = kernels.nearest(x, weight, 2, False, False)[0]
    assert winners.tolist() == true_distances(x, weight).argmin(1).tolist()


@pytest.mark.parametrize("p", [2, 1, math.inf])
@pytest.mark.parametrize("kind", LARGE_DATA)
def test_the_online_rule_picks_float64_winners_on_hard_data(kind, p):
    weight, samples = LARGE_DATA[kind](150).double()[None], LARGE_DATA[kind](60).double()[None]
    rule = torch.full((60,), 0.3), torch.ones(60), Grid((150,)), NEIGHBORHOODS["gaussian"]
    arguments = weight, samples, torch.zeros(60), *rule[1:], Distance(p)
    table = true_distances(samples[0], weight[0], p)
    winners = functional.scan(*arguments)[1][0]
    assert (table[range(60), winners] <= table.min(1) * (1 + 1e-12)).all()
    if kind != "mixed scales":  # there, rounding alone decides between the small units
        arguments = weight, samples, *rule, Distance(p)
        moving = functional.scan(*arguments)[1]
        assert torch.equal(moving, on_reference(functional.scan, *arguments)[1])


def test_float64_beyond_the_range_of_its_squares(device):
    x, weight = torch.rand(20, 5, dtype=torch.float64), torch.rand(9, 5, dtype=torch.float64)
    for scale in (2.0**700, 2.0**-700):
        winners = kernels.nearest(*moved(device, x * scale, weight * scale), 2, False, False)[0]
        assert winners.tolist() == true_distances(x, weight).argmin(1).tolist()
        rule = torch.full((20,), 0.3), torch.ones(20), Grid((9,)), NEIGHBORHOODS["gaussian"]
        plain, scaled = (
            functional.scan(*moved(device, weight[None] * s, x[None] * s, *rule))
            for s in (1, scale)
        )
        assert torch.equal(plain[0] * scale, scaled[0]) and torch.equal(plain[2] * scale, scaled[2])


@given(
    seeds,
    st.integers(0, 140),
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([2, 1, math.inf]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_ties_go_to_the_lowest_index(device, seed, rows, features, units, p, masked, dtype):
    torch.manual_seed(seed)
    x = torch.randint(4, (features, 2 * rows)).to(dtype).T[::2]
    weight = torch.randint(4, (units, features)).to(dtype)
    if masked:
        x[:, 1:][torch.rand(rows, features - 1) < 0.3] = math.nan
    winners, distances = kernels.nearest(*moved(device, x, weight), p, masked, True)
    table = true_distances(x, weight, p)
    assert winners.tolist() == table.argmin(1).tolist()
    np.testing.assert_allclose(distances.cpu(), table.min(1), rtol=1e-6)
    k = 1 + seed % units
    ranks = kernels.ranks(*moved(device, x, weight), p, masked, k).view(k, rows).T
    assert ranks.tolist() == table.argsort(1, kind="stable")[:, :k].tolist()


@given(
    seeds,
    st.integers(0, 200),
    st.integers(1, 20),
    st.integers(1, 100),
    st.sampled_from([2, 1, math.inf]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_all_distances_and_their_ranks(device, seed, rows, features, units, p, masked, dtype):
    torch.manual_seed(seed)
    x, weight = torch.rand(rows, features, dtype=dtype) + 100, torch.rand(units, features) + 100
    if masked:
        x[:, 1:][torch.rand(rows, features - 1) < 0.3] = math.nan
    table, k = true_distances(x, weight, p), 1 + seed % units
    arguments = moved(device, x, weight.to(dtype), p, masked)
    np.testing.assert_allclose(kernels.distances(*arguments).cpu(), table, rtol=1e-6, atol=1e-7)
    ranks = kernels.ranks(*arguments, k).view(k, rows).T.cpu().numpy()
    assert all(len(set(row)) == k for row in ranks)
    np.testing.assert_allclose(np.take_along_axis(table, ranks, 1), np.sort(table)[:, :k])


@pytest.mark.parametrize("spare", [0, 70])
@pytest.mark.parametrize("units", [1, 7])
@pytest.mark.parametrize("p", [2, 1, math.inf])
def test_unusable_rows_have_no_winner(device, p, units, spare):
    x = torch.tensor([[0, 1], [math.nan, 1], [1, -math.inf], [math.nan, math.nan]])
    x = torch.cat([x, x[:1].expand(spare, 2)])
    for masked, usable in ((False, [1, 0, 0, 0]), (True, [1, 1, 0, 0])):
        usable += [1] * spare
        winners, distances = kernels.nearest(
            *moved(device, x, torch.rand(units, 2)), p, masked, True
        )
        assert (winners >= 0).tolist() == distances.isfinite().tolist() == usable
        table = kernels.distances(*moved(device, x, torch.rand(units, 2)), p, masked)
        assert (~table.isnan()).sum(1).tolist() == [units * good for good in usable]
        for good, row in zip(usable, x[:4]):
            rows = torch.cat([x[:1].expand(spare, 2), row[None]])
            with (
                contextlib.nullcontext() if good else pytest.raises(ValueError, match="not finite")
            ):
                kernels.ranks(*moved(device, rows, torch.rand(units, 2)), p, masked, 1)


@given(
    seeds,
    grids,
    st.sampled_from([1, 2, 5, 130]),
    st.sampled_from(list(NEIGHBORHOODS)),
    st.sampled_from([*DISTANCES.values(), Distance(masked=True)]),
)
def test_scan_agrees_with_the_reference(device, seed, grid, features, neighborhood, distance):
    torch.manual_seed(seed)
    features += distance.angular  # one feature has only two directions, so all would be ties
    weight = torch.randn(2, grid.units, features, dtype=torch.float64)
    samples = torch.randn(2, 6, features, dtype=torch.float64)
    if distance.masked:
        samples[:, ::2, 1:2] = math.nan
    rule = (
        torch.full((6,), 0.3),
        torch.linspace(2.6, 0, 6),
        grid,
        NEIGHBORHOODS[neighborhood],
        distance,
    )
    found = functional.scan(*moved(device, weight, samples, *rule))
    for result, expected in zip(found, on_reference(functional.scan, weight, samples, *rule)):
        torch.testing.assert_close(result.cpu(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scan_with_a_narrow_neighborhood_on_a_long_ring(dtype, masked):
    weight, samples = torch.randn(1, 150, 13, dtype=dtype), torch.randn(1, 300, 13)
    if masked:
        samples[:, ::3, 4] = math.nan
    rates = torch.full((300,), 0.2), torch.linspace(1.5, 0, 300)
    rule = Grid((150,), periodic=True), NEIGHBORHOODS["gaussian"], Distance(masked=masked)
    found = functional.scan(weight, samples, *rates, *rule)
    expected = on_reference(functional.scan, weight, samples, *rates, *rule)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=tolerance)
    torch.testing.assert_close(found[2], expected[2], rtol=1e-5, atol=0)


@given(
    seeds,
    grids,
    st.integers(1, 40),
    st.sampled_from([0, 1, 300]),
    st.sampled_from(["gaussian", "bubble", "triangle"]),
    st.sampled_from([(0.1, 2.0), (math.inf, 1.0), (0.5, 0.0), (0.0, 1.0)]),
    st.booleans(),
)
def test_pull_is_the_dense_formula(device, seed, grid, features, rows, neighborhood, rates, masked):
    torch.manual_seed(seed)
    weight, x = torch.randn(grid.units, features), torch.randn(rows, features)
    winners, shares = torch.randint(grid.units, (rows,)), torch.rand(rows, dtype=torch.float64)
    seen = torch.rand(rows, features) < (0.7 if masked else 2)
    totals = functional.unit_totals(
        *moved(device, torch.where(seen, x, math.nan), winners, shares), grid.units, masked
    )
    lr, sigma = rates = torch.tensor(rates, dtype=torch.float64)
    found = (weight.T.contiguous().T if seed % 2 else weight).to(device, copy=True)
    learned = functional.pull(found, totals, rates.to(device), grid, NEIGHBORHOODS[neighborhood])
    assert learned == totals[:, features:].any()

    positions = grid.positions(torch.device("cpu"))
    gaps = (positions[:, None] - positions[winners]).abs()
    if grid.periodic:
        gaps = torch.minimum(gaps, torch.tensor(grid.period, dtype=torch.float64) - gaps)
    r = gaps.norm(dim=2) / max(sigma, 1e-9)
    h = {
        "gaussian": torch.exp(-(r**2) / 2),
        "bubble": 1.0 * (r < 1.0001),
        "triangle": (1 - r).relu(),
    }
    h = h[neighborhood] * shares
    mass, sums = h @ seen.double(), h @ (x * seen).double()
    expected = weight + ((sums - mass * weight) / mass.clamp_min(1 / lr)).nan_to_num()
    # At the Gaussian's far edge, the batch map may either move a unit or keep it.
    certain = (mass > 1e-6) | (mass == 0) | (lr < math.inf)
    torch.testing.assert_close(
        found.cpu()[certain], expected.float()[certain], atol=1e-5, rtol=1e-5
    )


@given(seeds, st.integers(0, 70), st.integers(1, 1200), st.integers(1, 12), st.booleans())
def test_skinny_products(device, seed, rows, cols, count, half):
    torch.manual_seed(seed)
    x = torch.randn(rows, cols, dtype=torch.float16 if half else torch.float32)
    vectors, coefficients = torch.randn(count, cols), torch.randn(count, rows)
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(
        kernels.project(*moved(device, x, vectors)).cpu(), vectors @ x.float().T, **close
    )
    torch.testing.assert_close(
        kernels.combine(*moved(device, x, coefficients)).cpu(), coefficients @ x.float(), **close
    )


@pytest.mark.parametrize("scale", [1.0, 1e-250, 1e250])
def test_cosine_winners_at_any_length_and_with_zero_vectors(device, scale):
    x, weight = torch.randn(30, 4, dtype=torch.float64), torch.randn(6, 4, dtype=torch.float64)
    weight[2] = x[0] = 0
    table = 1 - torch.cosine_similarity(x[:, None], weight, -1)
    table[0, 2] = 0
    winners, gaps = functional.nearest(*moved(device, x * scale, weight), DISTANCES["cosine"])
    assert torch.equal(winners.cpu(), table.argmin(1))
    torch.testing.assert_close(gaps.cpu(), table.amin(1))


def operations():
    x, weight, grid = torch.rand(9, 4), torch.rand(6, 4), Grid((2, 3))
    cpu, gaussian = torch.device("cpu"), list(NEIGHBORHOODS["gaussian"])
    rates, cells = (
        torch.tensor([0.5, 0.5], dtype=torch.float64),
        torch.zeros(2, 4, dtype=torch.int64),
    )
    patches = (
        torch.rand(2, 1, 5, 5),
        cells,
        cells,
        1,
        weight,
        [2, 2],
        [1, 1],
        [],
        torch.zeros(4),
        None,
    )
    scanned = weight[None], x[None], x[:, 0], x[:, 1], grid.positions(cpu).float()
    return {
        "directions": (x,),
        "nearest": (x, weight, 2.0, False, True),
        "distances": (x, weight, 2.0, False),
        "ranks": (x, weight, 2.0, False, 3),
        "unit_totals": (x, torch.arange(9) % 6, None, 6, True),
        "pull": (
            weight,
            torch.rand(6, 5).double(),
            rates,
            *grid.lattice(cpu),
            grid.period,
            gaussian,
        ),
        "scan": (*scanned, grid.period, gaussian, 2.0, False, False, torch.arange(9).flip(0)),
        "patch_counts": patches,
        "patch_codes": (*patches, "threshold", 0.1, False),
        "project": (x, weight),
        "combine": (x, torch.rand(2, 9)),
    }


@pytest.mark.parametrize("name", operations())
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.som_torch, name).default, operations()[name])
    assert set(results.values()) == {"SUCCESS"}


def test_the_compiled_back_end_is_the_default():
    assert kernels.pick_backend(torch.device("cpu")).__name__.endswith(".cpu")


def test_a_forced_back_end_that_cannot_serve_raises():
    with force_backend("cpu"), pytest.raises(RuntimeError, match="need CPU tensors"):
        kernels.pick_backend(torch.device("mps"))


def test_another_device_gets_the_reference_and_one_warning():
    with pytest.warns(RuntimeWarning, match="no kernels for this device") as caught:
        chosen = [kernels.pick_backend(torch.device("xpu")) for _ in range(2)]
    assert chosen == [kernels.reference] * 2 and len(caught) == 1
