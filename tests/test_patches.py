import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from som_torch import (
    PHOG,
    ColorHistogram,
    GridPool,
    Icon,
    PatchEncoder,
    PatchExtractor,
    PatchNorm,
    PowerNorm,
    PyramidHistogram,
    PyramidPool,
    SOM1d,
    SOM2d,
    Whiten,
    force_backend,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:numpy"
)

pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@given(pairs, pairs, st.integers(1, 4))
def test_patches_are_those_of_unfold(size, stride, channels):
    images = torch.randint(256, (2, channels, 9, 11), dtype=torch.uint8)
    expected = F.unfold(images / 255, size, stride=stride).mT
    assert torch.equal(PatchExtractor(size, stride)(images).flatten(1, 2), expected)


def test_sampling_reaches_every_patch_and_no_padding():
    images, sizes = torch.rand(2, 3, 6, 7), torch.tensor([[6, 7], [4, 3]])
    extractor = PatchExtractor(2, stride=(2, 1), gray=True)
    own = [extractor(images[i, None, :, :h, :w]).flatten(0, 2) for i, (h, w) in enumerate(sizes)]
    sampled = extractor.sample(images, 2000, sizes)
    torch.testing.assert_close(sampled.unique(dim=0), torch.cat(own).unique(dim=0))


def test_normalization_follows_the_paper_and_flat_patches_are_half():
    patches = torch.rand(50, 48)
    z = (patches - patches.mean(1, keepdim=True)) / patches.std(1, correction=0, keepdim=True)
    torch.testing.assert_close(PatchNorm()(patches), (z + 0.5).clamp(0, 1))
    assert (PatchNorm()((torch.arange(256) / 255)[:, None].expand(-1, 48)) == 0.5).all()


@given(st.integers(1, 3), st.integers(1, 5), st.integers(4, 29), st.integers(4, 29))
def test_histograms_count_each_patch_once_a_level(levels, group, height, width):
    winners = torch.randint(10, (1, height, width))
    expected = []
    for side in (2**level for level in range(levels)):
        rows, cols = torch.arange(height) * side // height, torch.arange(width) * side // width
        for cell in range(side * side):
            inside = winners[0][rows == cell // side][:, cols == cell % side].flatten()
            expected.append((inside // group).bincount(minlength=-(-10 // group)) / len(inside))
    found = PyramidHistogram(10, levels, group)(winners)
    torch.testing.assert_close(found[0], torch.cat(expected))
    torch.testing.assert_close(found.view(len(expected), -1).sum(1), torch.ones(len(expected)))


@pytest.mark.parametrize(("reduce", "pool"), [("mean", F.avg_pool2d), ("max", F.max_pool2d)])
def test_overlapping_windows_are_torchs_pooling(reduce, pool):
    codes = torch.randn(2, 27, 27, 4)
    expected = pool(codes.permute(0, 3, 1, 2), 15, 6).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(GridPool(4, 9, 5, 2, reduce=reduce)(codes), expected)


def test_grouping_merges_blocks_of_a_sheet_for_each_sign():
    codes = torch.rand(1, 1, 1, 2 * 4 * 6)
    expected = F.avg_pool2d(codes.view(2, 4, 6), (2, 3), divisor_override=1).flatten()
    torch.testing.assert_close(PyramidPool((4, 6), 1, (2, 3))(codes)[0], expected)


def test_power_norm_has_a_finite_gradient_at_zero():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    PowerNorm()(x).sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_whitening_from_a_stream_at_an_offset():
    x = torch.randn(3000, 6, dtype=torch.float64) @ torch.randn(6, 6, dtype=torch.float64) + 1e4
    zca = Whiten(6, eps=0).double().fit(iter(x.split(700)))
    torch.testing.assert_close(zca(x).T.cov(correction=0), torch.eye(6).double())
    torch.testing.assert_close(zca.matrix, zca.matrix.T)
    leading = torch.linalg.svd(x - x.mean(0), full_matrices=False).U[:, :2] * 3000**0.5
    torch.testing.assert_close(Whiten(6, "pca", 0, 2).double().fit(x)(x).abs(), leading.abs())


@pytest.mark.parametrize("eps", [0, 1e-5])
def test_whitening_of_degenerate_data_stays_finite(eps):
    for x in (torch.full((50, 4), 0.3), torch.rand(50, 1).expand(-1, 4), torch.rand(1, 4)):
        assert Whiten(4, eps=eps).fit(x)(torch.rand(9, 4)).abs().max() < 10


@given(
    st.integers(0, 1000),
    pairs,
    st.sampled_from([(1, 1), (1, 1), (2, 3)]),
    st.sampled_from([None, {}, {"eps": 0.01, "clip": False}]),
    st.booleans(),
    st.sampled_from(["winner", "soft", "triangle", "threshold"]),
    st.sampled_from(["share", "mean", "max"]),
    st.sampled_from([6, 70]),
)
def test_encoder_equals_its_layers(device, seed, size, stride, norm, whiten, output, reduce, units):
    torch.manual_seed(seed)
    images = torch.randint(256, (3, 3, 13, 17), dtype=torch.uint8)
    images[0, :, :6] = 77
    layers = [PatchExtractor(size, stride), *([] if norm is None else [PatchNorm(**norm)])]
    features = layers[0].features(3)
    if whiten:
        layers.append(
            Whiten(features, "pca", 0.1, features - 1).fit(nn.Sequential(*layers)(images))
        )
    layers.append(SOM1d(features - whiten, units, output=output))
    layers.append(
        PyramidPool(units, 2, 2, reduce) if seed % 2 else GridPool(units, 3, 2, 1, 1, reduce)
    )
    with force_backend("reference"):
        expected = nn.Sequential(*layers).eval()(images)
    found = PatchEncoder(*layers).to(device).eval()(images.to(device))
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)


def make_layers(output="winner", **options):
    som = SOM2d(27, (3, 4), output=output, **options)
    return PatchExtractor(3), PatchNorm(), som, PyramidHistogram((3, 4), 2)


@pytest.mark.parametrize("output", ["winner", "soft", "triangle", "threshold"])
def test_padding_casts_no_votes_and_nan_spoils_only_its_cells(device, output):
    encoder = PatchEncoder(*make_layers(output)).eval().to(device)
    images, sizes = (
        torch.rand(3, 3, 12, 14, device=device),
        torch.tensor([[12, 14], [7, 9], [12, 4]]),
    )
    expected = torch.cat([encoder(images[i, None, :, :h, :w]) for i, (h, w) in enumerate(sizes)])
    images[1, :, 7:] = images[2, :, :, 4:] = math.nan
    torch.testing.assert_close(encoder(images, sizes), expected)

    images[0, 1, 0, 0] = math.inf
    cells = encoder(images, sizes)[0].view(5, -1)
    assert cells.isnan().all(1).tolist() == cells.isnan().any(1).tolist() == [1, 1, 0, 0, 0]
    assert encoder(images[:0]).shape == (0, encoder.out_features)


def test_a_learning_encoder_takes_the_step_of_its_layers(monkeypatch):
    monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", 5000)
    images, ours, plain = torch.rand(9, 3, 10, 10), make_layers(), make_layers()
    plain[2].load_state_dict(ours[2].state_dict())
    torch.testing.assert_close(PatchEncoder(*ours)(images), nn.Sequential(*plain)(images))
    torch.testing.assert_close(ours[2].state_dict(), plain[2].state_dict())
    assert ours[2].steps == 1


def test_the_encoder_passes_gradients_and_announces_slower_paths():
    images = torch.rand(2, 3, 8, 8, requires_grad=True)
    PatchEncoder(*make_layers("soft")).eval()(images).square().sum().backward()
    assert images.grad.abs().sum() > 0
    layers = make_layers(distance="manhattan")
    with pytest.warns(RuntimeWarning, match="no fused kernel.*manhattan"):
        found = PatchEncoder(*layers).eval()(images)
    torch.testing.assert_close(found, nn.Sequential(*layers)(images))


def test_threads_and_chunks_change_nothing(monkeypatch):
    images, threads = torch.rand(300, 3, 32, 32), torch.get_num_threads()
    encoders = [PatchEncoder(*make_layers(output)).eval() for output in ("winner", "threshold")]
    results = []
    for count, values in ((1, 1 << 22), (3, 200_000)):
        monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", values)
        torch.set_num_threads(count)
        results.append(torch.cat([encoder(images) for encoder in encoders], 1))
    torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: PatchExtractor(9)(torch.rand(1, 3, 8, 20)),
            "9 x 9 patch is larger than the 8 x 20",
        ),
        (lambda: PatchExtractor(0), "patch size must be at least 1, got 0"),
        (lambda: PatchExtractor(2)(torch.rand(3, 8, 8)), r"got \(3, 8, 8\)"),
        (lambda: PatchExtractor(2)(torch.ones(1, 1, 4, 4).long()), "got torch.int64"),
        (
            lambda: PyramidHistogram(4, 4)(torch.zeros(1, 7, 9).long()),
            "4 levels is finer than the 7 x 9",
        ),
        (lambda: PyramidHistogram(4, group=5), "group must be at most"),
        (lambda: PatchEncoder(*make_layers())(torch.rand(1, 1, 8, 8)), "9 features.* takes 27"),
        (lambda: PatchEncoder(*make_layers()[:3], PyramidHistogram(5)), "the map has shape"),
        (lambda: PatchEncoder(*make_layers()[::-1]), "layers must be"),
        (lambda: PatchEncoder(*make_layers())(torch.rand(1, 3, 8, 8), [[9, 8]]), r"got \(9, 8\)"),
        (lambda: Whiten(3).fit(torch.full((2, 3), math.nan)), "NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_baselines_on_images_with_known_answers():
    ramp = torch.linspace(0, 1, 8).expand(1, 3, 8, 8)
    assert PHOG(4, 1, gray=True)(ramp).tolist() == [[1, 0, 0, 0]]
    assert PHOG(4, 1, gray=True)(1 - ramp.mT).tolist() == [[0, 0, 1, 0]]
    assert not PHOG()(torch.ones(1, 3, 8, 8)).any()
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 4, 4)
    assert ColorHistogram(2, 1)(red).tolist() == [[0, 0, 0, 0, 1, 0, 0, 0]]
    torch.testing.assert_close(Icon(8)(ramp), ramp.flatten(1))
    torch.testing.assert_close(Icon(1, gray=True)(ramp), torch.tensor([[0.5]]))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_baseline_takes_any_batch(monkeypatch):
    monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", 1)
    images = torch.rand(5, 3, 8, 8)
    torch.testing.assert_close(torch.jit.trace(PHOG(), images[:2])(images), PHOG()(images))


@pytest.mark.parametrize("baseline", [Icon(3), PHOG(), ColorHistogram()])
@pytest.mark.parametrize("block", [1, 1 << 21])
def test_baselines_ignore_padding(baseline, block, monkeypatch):
    monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", block)
    images = torch.rand(2, 3, 12, 12)
    expected = torch.cat([baseline(images[:1]), baseline(images[1:, :, :7, :9])])
    torch.testing.assert_close(baseline(images, torch.tensor([[12, 12], [7, 9]])), expected)
