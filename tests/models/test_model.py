"""The contract that every detector keeps, and the faults of the public reproduction that ours must not have."""

from itertools import product

import pytest
import torch
from helpers import AFFINITY, BOX_AWARE, RETINANET, WHEATLO, noise, objects, shaken, tiny_config, tiny_model

from wbdetr import Config, accelerate, build_model
from wbdetr.models.attention import PerformerAttention
from wbdetr.models.positions import Sine1D
from wbdetr.settings.resolve import presets, read_settings
from wbdetr.util.structures import ImageBatch, TokenGrid

VARIANTS = {
    "paper": {"N": 2, "patch_step": 4},
    "sine_1d": {"position_embedding": "sine1d"},
    "t2t": {"backbone": "t2t"},
    "no_lie_layers": {"N": 0},
    "no_plain_layers": {"K": 0},
    "no_layers": {"N": 0, "K": 0, "position_embedding": "learned"},
    "sine_2d": {"position_embedding": "sine", "pre_norm": True, "position_at": "attention"},
    "learned": {"position_embedding": "learned", "position_at": "input"},
    "attention_swapped": {"token_attention": "softmax", "encoder_attention": "performer"},
    "odd_widths": {"hidden_dim": 45, "nheads": 3, "token_dim": 19, "N": 2, "patch_size": 7, "patch_step": 3},
    "other_unfold": {"unfold_kernel": 4, "unfold_padding": 0, "unfold_stride": 3, "patch_size": 4},
    "box_aware": BOX_AWARE,
    "box_aware_spare_queries": BOX_AWARE | {"num_queries": 200, "K": 0, "position_embedding": "learned"},
    "box_aware_other_unfold": BOX_AWARE | {"N": 2, "patch_step": 4, "unfold_padding": 0, "position_embedding": "local"},
    "quick": read_settings("quick") | {"num_queries": 20},
    "points": {"element": "point"},
    "quads": {"element": "quad"},
    "affinity": AFFINITY | {"N": 2, "out_stride": 32, "position_embedding": "local", "num_queries": 40},
    "affinity_other_unfold": AFFINITY | {"N": 2, "patch_step": 4, "unfold_padding": 0, "element": "point"},
    "affinity_one_grid": AFFINITY | {"N": 0, "element": "quad"},
    "box_aware_points": BOX_AWARE | {"element": "point"},
    "box_aware_quads": BOX_AWARE | {"element": "quad"},
    "retinanet": RETINANET,
    "wheatlo": WHEATLO,
    "wheatlo_coarse": WHEATLO | {"out_stride": 32},
    "wheatlo_fine": WHEATLO | {"out_stride": 8},
}
variants = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


@pytest.mark.parametrize(
    ("n", "k", "patch", "step"),
    [(n, k, *p) for n, k, p in product((0, 1, 3), (0, 2), ((16, 8), (32, 32), (7, 4), (4, 8)))],
)
def test_shapes(n, k, patch, step):
    model = tiny_model(N=n, K=k, patch_size=patch, patch_step=step, out_stride=32)
    images = ImageBatch.of([noise(70, 101), noise(33, 64)])
    stride = min(step * 2**n, 32)
    grid = model.encode(model.normalise(images))[-1]
    assert grid.tokens.shape == (2, -(-70 // stride), -(-101 // stride), 32)
    assert grid.extents[1].tolist() == [-(-33 // stride), 64 // stride]
    raw = model(images)
    assert (raw.layers.logits.shape, raw.layers.shapes.shape) == ((2, 2, 10, 4), (4, 2, 2, 10))


@variants
@pytest.mark.parametrize("speed", [lambda model: model, accelerate], ids=["plain", "fast"])
def test_an_image_gives_the_same_detections_alone_and_padded(settings, speed):
    model = speed(shaken(tiny_model(**settings))).eval()
    images = [noise(61, 47), noise(33, 90, seed=1), noise(5, 9, seed=2), noise(64, 96, seed=3)]
    batch = ImageBatch.of(images)
    batch.pixels[0, 61:] = batch.pixels[0, :, 47:] = 201  # Whatever the padding holds must not matter.
    with torch.no_grad():
        together = model.decode(model(batch), [(1, 1)] * 4)
        for image, padded in zip(images, together, strict=True):
            (alone,) = model.decode(model(ImageBatch.of([image])), [(1, 1)])
            torch.testing.assert_close(padded.scores, alone.scores, atol=1e-4, rtol=0)
            ours, theirs = (torch.cat([each.boxes, each.labels[:, None]], dim=1) for each in (alone, padded))
            assert len(alone) and (ours[:, None] - theirs).abs().amax(-1).amin(-1).max() < 1e-4


@variants
def test_a_user_sees_one_class_for_each_box_and_the_scorer_may_see_more(settings):
    model = shaken(tiny_model(**settings), 0.1).eval()
    with torch.no_grad():
        raw = model(ImageBatch.of([noise(64, 96)]))
        (seen,), (scored,) = model.decode(raw, [(64, 96)]), model.decode_for_scoring(raw, [(64, 96)])
    inner = seen.boxes[((seen.boxes > 0) & (seen.boxes < torch.tensor([96, 64] * 2))).any(1)]  # Not clipped all round.
    assert len(inner.unique(dim=0)) == len(inner) and 0 < len(seen) <= model.queries
    torch.testing.assert_close(scored.best_classes().scores, seen.scores)
    assert (len(scored) > len(seen)) == (settings.get("decoder") == "box_aware") or "model" in settings


@variants
@pytest.mark.parametrize("counts", [(3, 0), (0, 0)], ids=["objects", "no_objects"])
def test_every_parameter_gets_a_gradient(settings, counts):
    model = shaken(tiny_model(**settings))
    raw = model(ImageBatch.of([noise(72, 88), noise(48, 40)]))
    sum(model.loss(raw, [objects(count) for count in counts]).values()).backward()
    first_self_attention = ("decoder.layers.0.self_attention", "decoder.layers.0.norm1")
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
        # Softmax ignores a key's bias, and DETR's first self-attention sees nothing but zeros.
        may_be_zero = name.endswith("key.bias") or name.startswith(first_self_attention)
        assert parameter.grad.any() or may_be_zero or not any(counts), name


@pytest.mark.parametrize("settings", [{}, BOX_AWARE], ids=["detr", "box_aware"])
def test_bf16_trains_with_boxes_and_losses_in_fp32(settings):
    model = tiny_model(**settings)
    with torch.autocast("cpu", torch.bfloat16):
        raw = model(ImageBatch.of([noise(40, 56), noise(48, 40)]))
        losses = model.loss(raw, [objects(3), objects(1)])
    sum(losses.values()).backward()
    assert {raw.layers.shapes.dtype, raw.layers.logits.dtype, *(loss.dtype for loss in losses.values())} == {
        torch.float32
    }
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_recomputation_gives_the_same_gradients():
    gradients = []
    for recompute in (False, True):
        model = accelerate(tiny_model(), tiny_config(grad_checkpoint=recompute))
        sum(model.loss(model(ImageBatch.of([noise(40, 56), noise(48, 40)])), [objects(2)] * 2).values()).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("preset", "millions"),
    [("config", 20.3), ("wbdetr_2_12", 23.4), ("wbdetr_2_8_step32", 20.8), ("t2t_baseline", 16.0), ("detr_r50", 41.5)],
)
def test_presets_have_the_sizes_that_they_state(preset, millions):
    model = build_model(Config(**read_settings(preset)), 80)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


def test_config_yaml_is_there_and_states_the_defaults():
    assert Config(**read_settings(presets()["config"])) == Config()


def test_tokens_are_linear_projections_of_patches_with_no_other_encoder():
    model = build_model(Config(), 80)
    stem, image = model.tokeniser, model.normalise(ImageBatch.of([noise(32, 48)]))
    patch = image.pixels[0, 4:20, 12:28].flatten()
    torch.testing.assert_close(stem(image).tokens[0, 1, 2], stem.project.weight @ patch + stem.project.bias)
    assert not any(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert [len(stage.layers) for stage in (*model.n_layers, model.k_layers)] == [1, 1, 8]


def test_only_the_n_layers_have_lie_and_only_lie_has_a_gate():
    assert [merge.gate is not None for merge in tiny_model(N=2, K=3).merges] == [True, True]
    assert [merge.gate is not None for merge in tiny_model(N=2, backbone="t2t").merges] == [False, False]
    assert len(tiny_model(N=0).merges) == 0


def test_position_is_added_to_the_first_tokens():
    model, seen = tiny_model(position_embedding="sine1d"), []
    model.n_layers[0].layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images = ImageBatch.of([noise(24, 32)])
    model(images)
    grid = model.tokeniser(model.normalise(images))
    torch.testing.assert_close(seen[0], grid.tokens + Sine1D(32)(grid))


def test_the_1d_sine_turns_one_radian_for_each_of_an_images_own_tokens():
    grid = TokenGrid(torch.zeros(1, 4, 9, 8), torch.tensor([[3, 5]]), True, 8, 4.0)
    own = Sine1D(8)(grid)[0, :3, :5].flatten(0, 1)
    place = torch.arange(15.0)
    torch.testing.assert_close(
        own[:, :4], torch.stack([place.sin(), place.cos(), (place / 10).sin(), (place / 10).cos()], 1)
    )


def test_features_are_saved_and_redrawn_only_on_schedule():
    def features(model):
        return next(module for module in model.modules() if isinstance(module, PerformerAttention)).features.clone()

    model, other = tiny_model(redraw_every=5), tiny_model(redraw_every=5)
    first = features(model)
    assert any(torch.equal(first, tensor) for tensor in model.state_dict().values())
    model.begin_step(4)
    model.eval()(ImageBatch.of([noise(32, 32)]))
    assert torch.equal(features(model), first)
    model.begin_step(5)
    torch.rand(3)  # Processes differ in their global random state.
    other.begin_step(5)
    assert not torch.equal(features(model), first)
    assert torch.equal(features(model), features(other))
