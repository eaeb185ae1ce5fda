"""The .pth files of facebookresearch/detr, released or saved by its training, as checkpoints of ours."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...settings.config import Config
from ...settings.resolve import read_settings
from ...util.checkpoint import Checkpoint
from ...util.errors import UserError, some
from ...util.structures import Category
from ..build import build_model
from .hub import renamed

COCO_CLASSES = 91  # One for each id up to 90, used or not.
# Applied in order, from DETR's names to ours.
RENAMES = (
    (r"^module\.", ""),
    (r"^backbone\.0\.body", "backbone.resnet"),
    (r"^input_proj", "backbone.project"),
    (r"^transformer\.(encoder\.layers\.\d+)\.self_attn", r"\1.attention"),
    (r"^transformer\.", ""),
    (r"^query_embed\.weight", "decoder.queries"),
    (r"^class_embed", "decoder.class_head.layers.0"),
    (r"^bbox_embed", "decoder.box_head"),
    (r"self_attn", "self_attention"),
    (r"multihead_attn", "cross_attention"),
    (r"out_proj", "out"),
    (r"linear1", "ffn.expand"),
    (r"linear2", "ffn.contract"),
)
# By a part of a name that only such a file has.
OTHER_MODELS = {
    "mask_head.": "a DETR with a mask head",
    "layer3.22.": "DETR-R101",
    "row_embed": "a DETR with learned positions",
}
QUERIES, CLASS_BIAS, FFN_BIAS = (
    "decoder.queries",
    "decoder.class_head.layers.0.bias",
    "decoder.layers.0.ffn.expand.bias",
)


def from_detr(contents: Any, path: Path) -> Checkpoint:
    """`contents` is what the file holds: DETR's checkpoint, or just its weights. Its optimiser is left behind."""
    theirs = contents.get("model", contents) if isinstance(contents, dict) else None
    if not isinstance(theirs, dict) or not any("transformer.decoder.layers." in str(name) for name in theirs):
        raise UserError(f"{path} is not a WB-DETR checkpoint, nor one of DETR's.")
    flags = contents.get("args") or {}
    flags = vars(flags) if isinstance(flags, Namespace) else flags
    _refuse_other_models(theirs, flags, path)
    weights = _unpacked(renamed(theirs, RENAMES))
    if not {QUERIES, CLASS_BIAS, FFN_BIAS} <= weights.keys():
        raise UserError(
            f"{path} lacks DETR's class head, queries or FFNs. Give the whole file: --weights fits the head and the "
            "queries to your data by itself."
        )
    config = Config(**read_settings("detr_r50") | _architecture(weights, flags))
    classes = _classes(len(weights[CLASS_BIAS]) - 1, flags)
    with torch.device("meta"):
        expected = build_model(config, len(classes)).state_dict()
    ours, found = ({(name, tensor.shape) for name, tensor in each.items()} for each in (expected, weights))
    if misfits := sorted({name for name, _ in ours ^ found}):
        raise UserError(f"{path} holds a variant of DETR, not DETR-R50. It differs in {some(misfits)}.")
    return Checkpoint(weights, config.stored(), classes)


def _refuse_other_models(weights: dict[str, Tensor], flags: dict[str, Any], path: Path) -> None:
    found = [model for part, model in OTHER_MODELS.items() if any(part in name for name in weights)]
    # DC5's weights have DETR-R50's shapes. The released files hold no flags, so only their names tell.
    if flags.get("dilation", re.search(r"(?<![0-9a-z])dc5(?![0-9a-z])", path.name.lower())):
        found.append("DETR-DC5, with a dilated ResNet")
    if found:
        raise UserError(f"{path} holds {found[0]}. Of DETR's models, only DETR-R50 with sine positions loads.")


def _unpacked(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`nn.MultiheadAttention` keeps its three projections in one tensor."""
    unpacked: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        owner, packed, kind = name.partition(".in_proj_")
        if packed:
            parts = zip(("query", "key", "value"), tensor.chunk(3), strict=True)
            unpacked |= {f"{owner}.{role}.{kind}": part.clone() for role, part in parts}
        else:
            unpacked[name] = tensor
    return unpacked


def _architecture(weights: dict[str, Tensor], flags: dict[str, Any]) -> dict[str, Any]:
    """All but the number of heads shows in the weights."""

    def layers(part: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(f"{part}.layers.")})

    queries, width = weights[QUERIES].shape
    return {
        "num_queries": queries,
        "hidden_dim": width,
        "dim_feedforward": len(weights[FFN_BIAS]),
        "enc_layers": layers("encoder"),
        "dec_layers": layers("decoder"),
        "pre_norm": "encoder.norm.weight" in weights,
        "nheads": flags.get("nheads", 8),
    }


def _classes(count: int, flags: dict[str, Any]) -> list[Category]:
    """DETR's labels are its dataset's category ids, and it stores no names."""
    if count != COCO_CLASSES or flags.get("dataset_file", "coco") != "coco":
        return [Category(number, f"class {number}") for number in range(count)]
    from torchvision.models.detection import RetinaNet_ResNet50_FPN_Weights

    names = RetinaNet_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return [Category(number, name) for number, name in enumerate(["N/A", *names[1:]])]
