import math

import pytest
import torch

from som_torch import MaskCorruption, SOMCorruption


def test_kept_pixels_are_the_ink_nearest_to_the_nodes(device):
    images = torch.rand(3, 1, 9, 14) * (torch.rand(3, 1, 9, 14) < 0.4)
    images[1] = 0
    images[2, 0, 1:] = 0  # fewer ink pixels than nodes
    corrupted, nodes = SOMCorruption((2, 5), steps=12)(images.to(device), return_nodes=True)
    assert nodes.shape == (3, 2, 5, 2) and not corrupted[1].any() and nodes[1].isnan().all()
    for index in (0, 2):
        ink, expected = images[index, 0].nonzero(), torch.zeros(9, 14)
        rows, cols = ink[torch.cdist(nodes[index].flatten(0, 1).cpu(), ink.float()).argmin(1)].T
        expected[rows, cols] = images[index, 0, rows, cols]
        assert torch.equal(corrupted[index, 0].cpu(), expected)


def test_the_map_follows_a_stroke_in_order():
    image = torch.eye(28)[None, None]
    nodes = SOMCorruption((1, 7))(image, return_nodes=True)[1][0, 0]
    assert nodes[:, 0].diff().sign().sum().abs() == 6 and nodes[:, 0].std() > 6


def test_color_counts_by_brightness_above_the_threshold():
    images = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
    images[0, 2, :4] = images[0, 1, 4:] = 255  # blue is dark, and green bright
    corrupted = SOMCorruption(2, threshold=0.3)(images)
    assert corrupted.dtype == torch.uint8 and corrupted[0].sum((1, 2)).tolist() == [0, 4 * 255, 0]


def test_masking_removes_its_share():
    assert (MaskCorruption(0.3)(torch.ones(100_000)) == 0).float().mean() == pytest.approx(
        0.3, abs=0.01
    )


@pytest.mark.parametrize("corruption", [SOMCorruption(3), MaskCorruption()])
def test_a_generator_repeats_the_corruption(corruption):
    images = torch.rand(4, 1, 9, 9)
    twice = [corruption(images, generator=torch.Generator().manual_seed(3)) for _ in range(2)]
    assert torch.equal(*twice) and not torch.equal(corruption(images), twice[0])
    assert corruption(images[:0]).shape == (0, 1, 9, 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SOMCorruption(0), "grid must be at least 1, got 0"),
        (lambda: SOMCorruption()(torch.full((1, 1, 4, 4), math.nan)), "NaN"),
        (lambda: SOMCorruption()(torch.rand(5, 784)), r"got \(5, 784\)"),
        (lambda: MaskCorruption(1.5), "at most 1, got 1.5"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
