"""A run takes just the settings that it reads."""

import pickle
from dataclasses import replace

import pytest
import torch
from helpers import BOX_AWARE, RETINANET, TINY, WHEATLO, noise, objects, shaken, tiny_config, wbdetr

from wbdetr import Config, ImageBatch, UserError, build_model
from wbdetr.settings.schema import choices_of, settings_of


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--cfg quick --eos_coef 0.1", "--decoder detr"),
        ("--cfg quick --no_aux_loss", "--decoder detr"),
        ("--cfg quick --lr_drop 5", "--schedule step"),
        ("--cfg quick --position_at input", "absolute position"),
        ("--cfg quick --first_stage 0.5", "--model wheatlo"),
        ("--decoder_levels 2", "--decoder box_aware"),
        ("--cfg config.yaml --mosaic 1", "--augment mosaic"),
        ("--point_radius 3", "--element point"),
        ("--element point --max_dets 200", "--element box"),
        ("--backbone t2t --gate_reduction 4", "--backbone lie_t2t"),
        ("--token_attention softmax --redraw_every 5", "Performer"),
        ("--N 0 --token_dim 64", "--N 1 or more"),
        ("--mix_share 0.2", "--mix"),
        ("--cfg detr_r50 --gate_reduction 4", "--backbone lie_t2t"),
        ("--cfg retinanet --dropout 0.2", "--model detr"),
        ("--cfg wheatlo --hidden_dim 64", "--model detr or --model retinanet"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(words, said, capsys):
    assert wbdetr(*words.split()) == 2
    error = capsys.readouterr().err
    assert "does not apply" in error and said in error


def test_config_is_flat_and_refuses_what_it_would_not_read():
    config = replace(Config(N=3, lr=1), K=1)
    assert (config.N, config.K, config.lr) == (3, 1, 1) and pickle.loads(pickle.dumps(config)) == config
    assert "eos_coef" in config.stored() and "anchors" not in config.stored()
    for settings, said in (({"decoder_levels": 2}, "does not apply"), ({"epoch": 1}, "Did you mean epochs")):
        with pytest.raises(UserError, match=said):
            Config(**settings)


def test_a_yaml_file_may_serve_several_models_and_what_is_unread_is_named(shapes, capsys):
    assert wbdetr(cfg=TINY, data=shapes, token_attention="softmax", epochs=1) == 0
    assert "does not read redraw_every" in capsys.readouterr().err


def fingerprint(config):
    torch.manual_seed(0)
    model = shaken(build_model(config, 1), 0.1)
    model.begin_step(2, 0.9)
    losses = model.loss(model(ImageBatch.of([noise(72, 88)])), [objects(6, classes=1)])
    weights = vars(model.set_loss.matcher) if hasattr(model, "set_loss") else {}  # They seldom change a match.
    return (
        sum(losses.values()).item(),
        [each for each in weights.values() if isinstance(each, float)],
        [each.requires_grad for each in model.parameters()],
    )


OTHER_VALUES = {"hidden_dim": 24, "nheads": 4, "out_stride": 8, "anchors": "9x9", "unfold_padding": 0, "dropout": 0.3}
OTHER_VALUES |= {"token_dim": 8, "anchor_size": 9, "point_radius": 3, "first_stage": 1, "gate_reduction": 3}
READ_ELSEWHERE = {"grad_checkpoint", "max_dets", "match_distance", "first_stage_images", "first_stage_augment"}
READ_BY_TRAINING = {"pretrained", "class_boost"}  # With the box-aware decoder. test_accurate.py follows them.


@pytest.mark.parametrize(
    "base",
    [
        {"N": 2, "patch_step": 4, "token_dim": 16},
        BOX_AWARE | {"N": 2, "patch_step": 4, "token_dim": 16, "element": "point"},
        RETINANET,
        WHEATLO,
    ],
    ids=["detr", "box_aware", "retinanet", "wheatlo"],
)
def test_every_setting_that_a_model_takes_changes_it(base):
    config = tiny_config(**base)
    expected = fingerprint(config)
    for name, spec in settings_of(*map(type, config.sections)).items():
        if not config.reads(name) or name in READ_ELSEWHERE or ("decoder" in base and name in READ_BY_TRAINING):
            continue
        value = getattr(config, name)
        if choices_of(spec):
            other = next(each for each in choices_of(spec) if each != value)
        elif name in OTHER_VALUES or isinstance(value, str):
            other = OTHER_VALUES.get(name, "file")
        else:
            other = not value if isinstance(value, bool) else (value or 0) + 1
        assert fingerprint(tiny_config(**base | {name: other})) != expected, name
