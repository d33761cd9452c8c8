"""The map inside someone else's model."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from som_torch import PatchEncoder, PatchExtractor, PatchNorm, PyramidHistogram, SOM1d, SOM2d
from som_torch.encodings import OUTPUTS

DISTANCES = "euclidean", "cosine", "manhattan", "chebyshev"
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_outputs_are_their_formulas():
    x, weight = torch.randn(2, 5, 4), torch.randn(6, 4)
    d, products = (x[..., None, :] - weight).norm(dim=-1), x @ weight.T
    expected = {
        "winner": d.argmin(-1),
        "prototype": weight[d.argmin(-1)],
        "distance": d,
        "soft": (-(d**2) / 2).softmax(-1),
        "triangle": (d.mean(-1, keepdim=True) - d).relu(),
        "threshold": torch.cat([products - 0.25, -products - 0.25], -1).relu(),
    }
    for output in OUTPUTS:
        som = SOM1d(4, 6, output=output, temperature=2.0)
        som.weight.copy_(weight)
        torch.testing.assert_close(som(x), expected[output])
        assert not torch.equal(som.weight, weight)
        assert som(x[0, 0]).shape == expected[output].shape[2:]
        assert som(x[:0]).shape == (0, *expected[output].shape[1:])


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("output", ["distance", "soft", "triangle", "threshold"])
def test_gradients_are_right_also_while_the_map_learns(output, distance):
    som = SOM2d(3, (2, 3), output=output, distance=distance).double()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(som.eval(), x)
    gradients = [
        torch.autograd.grad(som.train(mode)(x).square().sum(), x) for mode in (False, True)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("distance", [*DISTANCES, "mask"])
@pytest.mark.parametrize("output", ["distance", "soft", "triangle", "threshold"])
def test_codes_are_the_same_with_gradients_and_in_blocks(output, distance, monkeypatch):
    options = {"missing": "mask"} if distance == "mask" else {"distance": distance}
    som, x = SOM1d(3, 5, output=output, **options).eval(), torch.randn(23, 3)
    x[3, 0], x[7, 1] = math.nan, math.inf
    expected = som(x)
    monkeypatch.setattr("som_torch.kernels.reference.BLOCK_VALUES", 100)
    for result in (som(x), som(x.requires_grad_())):
        torch.testing.assert_close(result, expected, equal_nan=True)
    result.nan_to_num().square().sum().backward()
    assert x.grad.isfinite().all() and x.grad.any() and not x.grad[7].any()


@pytest.mark.parametrize("output", ["distance", "soft", "triangle"])
def test_float32_codes_and_gradients_hold_for_rows_very_near_and_very_far(output):
    som = SOM1d(4, 9, output=output, temperature=50.0).eval()
    som.weight[:4] += 1000
    x = torch.cat([som.weight + 1e-3, torch.randn(5, 4), torch.randn(5, 4) * 30 - 300])
    x, wide, upstream = x.requires_grad_(), x.detach().double().requires_grad_(), torch.randn(19, 9)
    d = (wide[:, None] - som.weight).norm(dim=-1)
    expected = {
        "distance": d,
        "soft": (-(d**2) / 50).softmax(1),
        "triangle": (d.mean(1, keepdim=True) - d).relu(),
    }[output]
    result = som(x)
    torch.testing.assert_close(result, expected.float(), rtol=3e-5, atol=1e-7)
    (gradient,) = torch.autograd.grad(expected, wide, upstream.double())
    (found,) = torch.autograd.grad(result, x, upstream)
    torch.testing.assert_close(found, gradient.float(), rtol=1e-4, atol=1e-5)


def test_distances_have_second_and_batched_derivatives_and_may_be_written_to():
    som = SOM1d(3, 5, output="distance").double().eval()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: som(x).neg_(), x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(som, x)


@pytest.mark.parametrize("output", ["distance", "soft", "triangle", "threshold"])
def test_backward_survives_writes_and_runs_each_hook_once(output):
    som, x = SOM1d(3, 5, output=output).eval(), torch.rand(40, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(som(x).square().sum(), x)
    for create_graph in (False, True):
        hidden = x * 1
        hidden.register_hook(lambda gradient: gradient / 4)
        codes = som(hidden).mul_(2)
        hidden.add_(1)
        (found,) = torch.autograd.grad(codes.square().sum(), x, create_graph=create_graph)
        torch.testing.assert_close(found, expected)


def test_one_far_unit_spoils_neither_distances_nor_ranks():
    som, x = SOM1d(1, 70, output="distance").eval(), torch.tensor([[30.25]], requires_grad=True)
    som.weight.copy_(torch.arange(70.0)[:, None])[0] = 1e9
    torch.testing.assert_close(som(x), (x - som.weight.T).abs())
    assert som.top_k(x, 70)[0].tolist() == som(x)[0].argsort().tolist()


def test_a_row_on_a_prototype_has_a_finite_gradient():
    som = SOM1d(3, 4, output="distance").eval()
    x = som.weight.clone().requires_grad_()
    som(x).sum().backward()
    assert x.grad.isfinite().all() and som(x).diagonal().max() < 1e-7


def test_straight_through_and_commitment_loss():
    som, x = SOM1d(3, 4, output="prototype").eval(), torch.rand(5, 3, requires_grad=True)
    upstream = torch.randn(5, 3)
    assert torch.equal(torch.autograd.grad(som(x), x, upstream)[0], upstream)
    gradient = torch.autograd.grad(som.commitment_loss(x), x)[0]
    torch.testing.assert_close(gradient, 2 * (x - som(x)).detach() / 15)


@pytest.mark.parametrize("output", OUTPUTS)
def test_non_finite_rows_give_nan_and_teach_nothing(device, output):
    som, x = SOM1d(3, 5, output=output).to(device), torch.rand(6, 3, device=device)
    clean = copy.deepcopy(som)
    x[1, 0], x[4, 2] = math.nan, math.inf
    result, good = som(x), [0, 2, 3, 5]
    torch.testing.assert_close(result[good], clean(x[good]))
    assert (result[[1, 4]] == -1).all() if output == "winner" else result[[1, 4]].isnan().all()
    som(x[[1, 4]])
    torch.testing.assert_close(som.state_dict(), clean.state_dict())


def test_modes():
    som, x = SOM1d(3, 5), torch.rand(20, 3)

    def learns():
        before = som.weight.clone()
        som(x / 2)
        return not torch.equal(before, som.weight)

    assert learns()
    assert som.eval() and not learns()
    assert som.train().fit(x) and not learns() and "frozen=True" in repr(som)
    assert som.fit(x, freeze=False) and learns()
    som.steps.fill_(10**9)
    assert learns()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_updates_add_up_in_a_half_model(dtype):
    model = nn.Sequential(nn.Linear(2, 2), SOM1d(2, 1, output="prototype"), nn.Linear(2, 2)).to(
        dtype
    )
    assert model(torch.rand(3, 2, dtype=dtype)).dtype == dtype
    model[1].weight.fill_(1)
    for _ in range(100):
        model[1].update(torch.full((1, 2), 2, dtype=dtype), lr=1e-4)
    assert model[1].weight[0, 0].item() == pytest.approx(2 - 0.9999**100, abs=1e-5)


def test_autocast_changes_neither_winners_nor_learning():
    x, som = torch.rand(500, 16), SOM2d(16, (6, 6))
    other = copy.deepcopy(som)
    with torch.autocast("cpu", torch.bfloat16):
        winners = som(x)
    assert torch.equal(winners, other(x)) and torch.equal(som.weight, other.weight)


def test_copies_and_state_keep_everything():
    x = torch.rand(50, 3)
    som = SOM2d(3, (4, 4), hexagonal=True).fit(x)
    file, loaded = io.BytesIO(), SOM2d(3, (4, 4), hexagonal=True)
    torch.save(som.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in (loaded, copy.deepcopy(som), pickle.loads(pickle.dumps(som))):
        assert other.frozen and other.steps == som.steps and torch.equal(other(x), som(x))


def test_checkpointing_serves_a_frozen_map_and_refuses_a_learning_one():
    som, x = SOM1d(3, 4, output="soft"), torch.rand(9, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        checkpoint(som, x, use_reentrant=False).square().sum().backward()
    som.frozen = True
    outputs = som(x), checkpoint(som, x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outputs))


def test_fit_works_after_inference_mode():
    som, x = SOM1d(3, 4), torch.rand(20, 3)
    with torch.inference_mode():
        som(x)
        som.fit(x)
    assert not som.fit(x).weight.is_inference()


@pytest.mark.parametrize(
    ("output", "backend"),
    [
        *((output, "aot_eager_decomp_partition") for output in OUTPUTS),
        ("prototype", "inductor"),
        ("threshold", "inductor"),
    ],
)
def test_compile_in_one_graph(output, backend):
    torch.compiler.reset()
    som = SOM2d(4, (3, 3), output=output)
    # The last layer gives the compiler something to fuse the map's output into.
    model = nn.Sequential(nn.Linear(3, 4), som, nn.Identity() if output == "winner" else nn.SiLU())
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, backend=backend)
    for rows in (5, 9):
        x = torch.rand(rows, 3)
        results = compiled(x), eager(x)
        torch.testing.assert_close(*results)
        for result in results if output != "winner" else ():
            result.square().sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


def test_a_compiled_commitment_loss_uses_the_weights_from_before_the_update():
    def gradient(wrap):
        torch.manual_seed(0)
        som, x = SOM1d(3, 4, output="prototype"), torch.rand(9, 3, requires_grad=True)
        return torch.autograd.grad(wrap(lambda x: som.commitment_loss(x) + som(x).sum())(x), x)

    compiler = torch.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    torch.testing.assert_close(gradient(compiler), gradient(lambda step: step))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("output", ["winner", "prototype", "soft"])
def test_tracers_and_vmap_see_the_search(output):
    som, (x, other) = SOM1d(3, 9, output=output).eval(), torch.rand(2, 20, 3)
    for traced in (torch.jit.trace(som, x), make_fx(som)(x), torch.vmap(som)):
        torch.testing.assert_close(traced(other), som(other))


def test_straight_through_in_functional_and_forward_mode():
    som, (x, tangent) = SOM1d(3, 9, output="prototype").eval(), torch.rand(2, 20, 3)
    assert torch.equal(torch.func.grad(lambda x: (som(x) * tangent).sum())(x), tangent)
    with forward_ad.dual_level():
        assert torch.equal(
            forward_ad.unpack_dual(som(forward_ad.make_dual(x, tangent)))[1], tangent
        )


def exportable():
    cases = {output: (SOM2d(4, (2, 3), output=output), (7, 4)) for output in OUTPUTS}
    cases |= {name: (SOM1d(4, 5, distance=name), (7, 4)) for name in DISTANCES[1:]}
    layers = PatchExtractor(2), PatchNorm(), SOM1d(12, 5), PyramidHistogram(5)
    return cases | {"encoder": (PatchEncoder(*layers), (7, 3, 6, 6))}


@pytest.mark.parametrize("name", exportable())
def test_export_and_onnx_with_any_batch_size(name):
    import onnxruntime

    model, shape = exportable()[name]
    model, x = nn.Sequential(model).eval(), torch.rand(shape)
    example, dynamic = (x[:3],), ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, example, dynamic_shapes=dynamic).module()
    torch.testing.assert_close(exported(x), model(x))
    program = torch.onnx.export(model, example, dynamic_shapes=dynamic, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(x))


@pytest.mark.parametrize("output", OUTPUTS)
def test_forward_reads_no_value_on_the_host(output, monkeypatch):
    """Meta tensors have no values, so any step that waits for one raises, here with no GPU."""
    from som_torch.kernels import reference

    som = SOM2d(4, (3, 4), output=output, hexagonal=True).to("meta")
    for name in ("pull", "unit_totals"):  # CUDA runs these two from the reference
        monkeypatch.setattr(f"som_torch.kernels.{name}", getattr(reference, name))
    assert som(torch.empty(9, 4, device="meta")).shape[0] == 9


@gpu
@pytest.mark.parametrize("output", OUTPUTS)
def test_forward_does_not_synchronize(output):
    som, x = SOM2d(16, (8, 8), output=output).cuda(), torch.rand(100, 16, device="cuda")
    som(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        som(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert som.steps == 2


@gpu
def test_tf32_and_host_data_change_nothing_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x = torch.rand(20_000, 48) + 100
    maps = [SOM2d(48, (9, 9)).cuda().fit(data, epochs=3) for data in (x, x.cuda(), x.cuda())]
    assert torch.equal(maps[1].weight, maps[2].weight)
    torch.testing.assert_close(maps[0].weight, maps[1].weight)
    assert torch.equal(maps[0].winners(x.cuda()).cpu(), maps[0].cpu().winners(x))
