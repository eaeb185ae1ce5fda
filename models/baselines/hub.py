"""Published weights from the Hugging Face hub: DETR-R50 as a checkpoint of ours, and ImageNet ResNets."""

import re
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from ...settings.config import Config
from ...settings.resolve import read_settings
from ...util.checkpoint import Checkpoint
from ...util.errors import UserError
from ...util.files import read_json
from ...util.structures import Category
from ..download import download, download_model

DETR_R50 = "facebook/detr-resnet-50"
# Applied in order, from the hub's names to ours.
RENAMES = (
    (r"^model\.backbone\.conv_encoder\.model", "backbone.resnet"),
    (r"^model\.input_projection", "backbone.project"),
    (r"^model\.(encoder\.layers\.\d+)\.self_attn_layer_norm", r"\1.norm1"),
    (r"^model\.(encoder\.layers\.\d+)\.final_layer_norm", r"\1.norm2"),
    (r"^model\.(encoder\.layers\.\d+)\.self_attn", r"\1.attention"),
    (r"^model\.encoder", "encoder"),
    (r"^model\.decoder\.layernorm", "decoder.norm"),
    (r"^model\.decoder", "decoder"),
    (r"^model\.query_position_embeddings\.weight", "decoder.queries"),
    (r"^class_labels_classifier", "decoder.class_head.layers.0"),
    (r"^bbox_predictor", "decoder.box_head"),
    (r"self_attn_layer_norm", "norm1"),
    (r"encoder_attn_layer_norm", "norm2"),
    (r"final_layer_norm", "norm3"),
    (r"self_attn", "self_attention"),
    (r"encoder_attn", "cross_attention"),
    (r"q_proj", "query"),
    (r"k_proj", "key"),
    (r"v_proj", "value"),
    (r"out_proj", "out"),
    (r"fc1", "ffn.expand"),
    (r"fc2", "ffn.contract"),
)


def load_resnet(resnet: nn.Module, source: str, depth: str) -> None:
    """`source` is `imagenet`, a hub name or a .safetensors file, with torchvision's names for the layers."""
    source = f"timm/resnet{depth}.a1_in1k" if source == "imagenet" else source
    path = Path(source).expanduser()
    if not path.is_file() and (path.suffix == ".safetensors" or not re.fullmatch(r"[\w-]+/[\w.-]+", source)):
        raise UserError(f"--pretrained {source} is not imagenet, a hub name or a file.")
    try:
        weights = safetensors.torch.load_file(path if path.is_file() else download(source, "model.safetensors"))
        resnet.load_state_dict({name: tensor for name, tensor in weights.items() if not name.startswith("fc.")})
    except (safetensors.SafetensorError, RuntimeError):
        raise UserError(f"--pretrained {source} does not hold a ResNet-{depth}'s weights as safetensors.") from None


def renamed(weights: dict[str, Tensor], renames: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    """A DETR's weights under our names. Its 1x1 convolution becomes a linear layer."""
    ours = {}
    for name, tensor in weights.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            ours[name] = tensor.flatten(1) if name == "backbone.project.weight" else tensor
    return ours


def load_detr_r50() -> Checkpoint:
    """Its 91 classes are numbered by COCO id, the unused ids included."""
    folder = download_model(DETR_R50)
    weights = renamed(safetensors.torch.load_file(folder / "model.safetensors"), RENAMES)
    names = read_json(folder / "config.json")["id2label"]
    classes = [Category(number, names[str(number)]) for number in range(len(names))]
    return Checkpoint(weights, Config(**read_settings("detr_r50")).stored(), classes)
