"""Each fast path against its formula, written plainly."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from helpers import AFFINITY, BOX_AWARE, noise, objects, shaken, tiny_config, tiny_model
from torchvision.ops import box_iou, generalized_box_iou

from wbdetr import accelerate
from wbdetr.models.accelerate import kernels
from wbdetr.models.attention import PerformerAttention, favor_attention, orthogonal_features
from wbdetr.models.boxes import compare_boxes, to_centred
from wbdetr.models.lie_t2t import LIET2T
from wbdetr.training.muon import Muon, orthogonalise
from wbdetr.util.structures import ImageBatch, TokenGrid


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (3, 1, 1), (2, 2, 0), (5, 3, 2)])
@pytest.mark.parametrize("gated", [True, False])
def test_lie_t2t_is_the_papers_three_formulas(kernel, stride, padding, gated):
    lie = shaken(LIET2T(6, 5, kernel, stride, padding, 4 if gated else None))
    tokens = torch.randn(2, 7 * 10, 6, requires_grad=True)

    t = F.unfold(rearrange(tokens, "b (h w) c -> b c h w", h=7), kernel, padding=padding, stride=stride)
    t = rearrange(t, "b (c place) n -> b n (place c)", c=6)
    s = 1
    if gated:
        w1, w2 = lie.gate.w1, lie.gate.w2
        s = torch.sigmoid(torch.relu(t @ w1.weight.T + w1.bias) @ w2.weight.T + w2.bias)
    expected = (t * s) @ lie.w3.weight.T + lie.w3.bias

    got = lie(TokenGrid(tokens.view(2, 7, 10, 6), torch.tensor([[7, 10]] * 2), False, 8, 4.0)).tokens.flatten(1, 2)
    torch.testing.assert_close(got, expected)
    inputs, direction = [tokens, *lie.parameters()], torch.randn_like(got)
    gradients = (torch.autograd.grad(output, inputs, direction) for output in (got, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_favor_is_the_performers_quotient():
    q, k, v = torch.randn(3, 2, 2, 30, 8, dtype=torch.float64)
    features = orthogonal_features(20, 8).double()

    def phi(x):
        x = x * 8**-0.25
        return torch.exp(x @ features.T - x.square().sum(-1, keepdim=True) / 2)

    weights = phi(q) @ phi(k[:, :, :21]).mT
    expected = weights / weights.sum(-1, keepdim=True) @ v[:, :, :21]
    mask = (torch.arange(30) < 21).expand(2, 1, 1, 30)
    torch.testing.assert_close(favor_attention(q, k, v, features, mask), expected)


def test_the_performers_error_falls_as_features_grow():
    q, k, v = 0.6 * torch.randn(3, 1, 2, 64, 16)
    exact = F.scaled_dot_product_attention(q, k, v)

    def error(count):
        estimates = torch.stack([favor_attention(q, k, v, orthogonal_features(count, 16), None) for _ in range(8)])
        return ((estimates - exact).square().mean() / exact.square().mean()).sqrt()

    errors = [error(count) for count in (16, 128, 1024, 8192)]
    assert all(later < 0.7 * earlier for earlier, later in pairwise(errors))
    assert errors[-1] < 0.1


def test_features_are_orthogonal_with_a_gaussians_length_and_no_favoured_direction():
    features = orthogonal_features(16 * 500, 16)
    gram = features[:16] @ features[:16].T
    torch.testing.assert_close(gram, gram.diag().diag(), atol=1e-4, rtol=0)
    squares = features.square().sum(1)
    assert squares.mean() == pytest.approx(16, rel=0.03) and squares.var() == pytest.approx(32, rel=0.1)
    assert features[::16].mean(0).abs().max() < 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 300])
def test_the_performer_is_finite_in_half_precision(dtype, size):
    attention, x = PerformerAttention(16, 2, 16), (size * torch.randn(1, 70_000, 16)).requires_grad_()
    with torch.autocast("cpu", dtype):
        y = attention(x, x, x, (torch.arange(70_000) < 69_000).view(1, 1, 1, -1))
    y.float().mean().backward()
    assert y.dtype == dtype and y.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("outputs", [5, 40])
def test_linear(relu, outputs):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 7, 12), (outputs, 12), (outputs,))]
    got, expected = kernels.linear(*inputs, relu), F.linear(*inputs).clamp(min=0 if relu else -torch.inf)
    direction = torch.randn_like(got)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (got, expected)))
    with torch.no_grad(), torch.autocast("cpu"):
        halved = kernels.linear(*(each.bfloat16() for each in inputs), relu)
    torch.testing.assert_close(halved.float(), expected, atol=0.1, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed(dtype):
    ones = torch.ones(1001, 999, dtype=dtype)
    torch.manual_seed(1)
    first, second = kernels.dropout(ones, 0.1), kernels.dropout(ones, 0.1)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.float().mean() == pytest.approx(1, abs=0.001)
    torch.manual_seed(1)
    assert torch.equal(kernels.dropout(ones, 0.1), first) and not torch.equal(first, second)


@pytest.mark.parametrize(
    "mask", [None, torch.arange(40).view(1, 1, 1, 40) < 31, torch.linspace(-2, 2, 23 * 40).view(1, 1, 23, 40)]
)
def test_attention_in_pieces(mask, monkeypatch):
    monkeypatch.setattr(kernels, "PIECE_ELEMENTS", 1000)
    monkeypatch.setattr(kernels, "dropout", lambda x, rate: x)
    q, k, v = torch.randn(2, 3, 23, 8), torch.randn(2, 3, 40, 8), torch.randn(2, 3, 40, 8)
    torch.testing.assert_close(
        kernels.softmax_attention(q, k, v, mask, 0.5), F.scaled_dot_product_attention(q, k, v, mask)
    )


@pytest.mark.parametrize(
    "settings",
    [{"N": 2, "position_embedding": "sine1d"}, BOX_AWARE | {"position_embedding": "local"}, AFFINITY],
    ids=["detr", "box_aware", "affinity"],
)
@pytest.mark.parametrize("exporting", [False, True])
def test_the_fast_paths_together_give_what_the_plain_modules_do(settings, exporting, monkeypatch):
    model, images = shaken(tiny_model(dropout=0, **settings)), ImageBatch.of([noise(70, 90), noise(50, 101)])
    targets, names = [objects(3), objects(2)], list(model.state_dict())

    def results():
        gradients = torch.autograd.grad(sum(model.loss(model(images), targets).values()), model.parameters())
        with torch.no_grad():
            return model(images).layers.shapes / 100, gradients

    plain = results()
    monkeypatch.setattr(kernels, "PIECE_ELEMENTS", 3000)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: exporting)
    assert list(accelerate(model).state_dict()) == names and type(model.tokeniser.project) is not torch.nn.Linear
    torch.testing.assert_close(results(), plain, atol=1e-4, rtol=1e-3)


def test_a_compiled_model_agrees_and_does_not_recompile_for_new_sizes(monkeypatch):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    plain, compiled = tiny_model().eval(), accelerate(tiny_model(), tiny_config(compile=True)).eval()
    counts = []
    for height, width in ((70, 90), (101, 75), (55, 131), (150, 99), (83, 200)):
        images = ImageBatch.of([noise(height, width), noise(40, 50), noise(45, 50)])
        with torch.no_grad():
            torch.testing.assert_close(
                compiled(images).layers.shapes / 100, plain(images).layers.shapes / 100, atol=1e-4, rtol=0
            )
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


def test_box_overlaps_match_torchvision():
    a, b = objects(30).boxes, objects(20).boxes
    gaps, iou, giou = compare_boxes(to_centred(a).T[:, :, None], to_centred(b).T[:, None])
    l1 = gaps.sum(0)
    torch.testing.assert_close(l1, torch.cdist(to_centred(a), to_centred(b), p=1))
    torch.testing.assert_close(iou, box_iou(a, b))
    torch.testing.assert_close(giou, generalized_box_iou(a, b))


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    matrices = torch.randn(3, 16, 48) * torch.logspace(0, -1, 16)[:, None]
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalise(matrices) @ vh.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-3, rtol=0)
    assert diagonal.min() > 0.5 and diagonal.max() < 1.5


def test_relative_muon_moves_small_and_large_matrices_by_the_same_share():
    start, gradient = 0.02 * torch.randn(16, 32), torch.randn(16, 32)
    small, large, usual = start / 10, start * 10, start.clone()
    small.grad = large.grad = usual.grad = gradient
    Muon([small, large], 0.01, 0, torch.float32, relative=True).step()
    Muon([usual], 0.01, 0, torch.float32).step()
    torch.testing.assert_close(small * 10, large / 10)
    assert float((large / 10 - start).norm() / (usual - start).norm()) == pytest.approx(1, rel=0.1)


def test_muon_on_a_group_is_muon_on_each_and_skips_a_bad_step():
    together = [torch.randn(shape) for shape in ((16, 32), (32, 16), (16, 32))]
    apart = [matrix.clone() for matrix in together]
    optimizers = [Muon(group, 0.1, 0.1, torch.float32) for group in (together, *([matrix] for matrix in apart))]
    for step in range(3):
        for ours, theirs in zip(together, apart, strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours) * (torch.nan if step == 1 else 1)
        optimizers[0].found_inf = torch.tensor(float(step == 1))
        for optimizer in optimizers[:1] if step == 1 else optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=0)
