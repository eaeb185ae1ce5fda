"""Our ViT against transformers' DINOv2, and its cached tokens against the pixels that they belong to."""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from helpers import downloaded, noise, shaken, tiny_config

from wbdetr import ImageBatch, UserError
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.loading.detection import feature_loader
from wbdetr.datasets.tiles import cut_into_tiles
from wbdetr.models.pretrained.dinov2 import load_dinov2
from wbdetr.models.pretrained.vit import READ_BLOCKS, ViT
from wbdetr.models.tokeniser import Normalise

SHIFTS = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]


def test_it_gives_what_transformers_does_on_the_image_scaled_by_14_over_16():
    from transformers import Dinov2Model

    folder, vit = downloaded("facebook/dinov2-small"), ViT(patch=16)
    load_dinov2(vit, str(folder))
    images = Normalise()(ImageBatch.of([noise(64, 112)]))
    scaled = F.interpolate(images.pixels.permute(0, 3, 1, 2), (56, 98), mode="bilinear")
    with torch.no_grad():
        states = Dinov2Model.from_pretrained(folder)(scaled, output_hidden_states=True).hidden_states
        expected = torch.cat([F.layer_norm(states[block][:, 1:], [384], eps=1e-6) for block in READ_BLOCKS], dim=-1)
        torch.testing.assert_close(vit(images).flatten(1, 2), expected, atol=1e-4, rtol=0)


def test_an_image_gives_the_same_tokens_alone_and_padded():
    vit, normalise = shaken(ViT(patch=16)), Normalise()
    with torch.no_grad():
        alone, padded = (vit(normalise(ImageBatch.of([noise(37, 50), *more]))) for more in ([], [noise(70, 81)]))
    torch.testing.assert_close(padded[:1, :3, :4], alone, atol=1e-4, rtol=0)


def test_a_folder_with_other_weights_is_refused_by_name(tmp_path):
    (tmp_path / "model.safetensors").write_text("text")
    for source, said in ((tmp_path, "does not hold"), (tmp_path / "nowhere", "nowhere is neither")):
        with pytest.raises(UserError, match=said):
            load_dinov2(ViT(patch=16), str(source))


@pytest.mark.parametrize("progress", [0.0, 1.0], ids=["zoomed", "calm"])
@pytest.mark.parametrize("tile", [0, 64])
def test_cached_tokens_lie_on_their_own_pixels(shapes, progress, tile):
    """With each patch's mean colour for its token, a sample's tokens must be its own patches' mean colours."""

    def mean_colours(pixels):
        return F.avg_pool2d(pixels.permute(2, 0, 1).float(), 4, ceil_mode=True).permute(1, 2, 0) - 116

    settings = {"vit": "dinov2", "vit_views": 6, "augment": "mosaic", "mosaic": 0.7, "stretch": 1.2, "jitter_chance": 0}
    config = tiny_config(**settings, image_size=120, max_size=160, tile=tile, blend=0.3 * (not progress))
    table = cut_into_tiles(open_dataset(shapes).splits["train"], tile)
    loader, renderer = feature_loader(table, config, torch.device("cpu"), torch.float32, patch=4, channels=3)
    renderer.fill(mean_colours)
    flips, errors = set(), []
    for number in range(20):
        plan = loader.planner.augment(number % len(table), Random(number), progress)
        pixels, tokens = renderer.sample(plan).inputs
        wanted = mean_colours(pixels)[..., 1]  # Green is zero where no image lies.
        errors.append([(tokens[..., 1].roll(shift, (0, 1)) - wanted).abs().mean() for shift in SHIFTS])
        flips |= {each.flip for each in plan.placements}
    in_place, *one_token_off = torch.tensor(errors).mean(0)
    assert in_place < 0.5 * min(one_token_off) and flips == {False, True}
