"""DETR's backbone: torchvision's ResNet-50 with frozen BatchNorm, projected to the transformer's width."""

from collections import OrderedDict

from torch import nn
from torchvision.models import resnet50
from torchvision.ops import FrozenBatchNorm2d

from ...util.structures import ImageBatch, TokenGrid
from ..layers import Linear
from .hub import load_resnet

STRIDE, CHANNELS = 32, 2048
TRAINED_PARTS = ("layer2", "layer3", "layer4")  # DETR leaves the earliest layers as they are.


class ResNetStem(nn.Module):
    """As in DETR, the convolutions see a batch's padding, so results near an edge depend a little on the batch."""

    def __init__(self, width: int, trainable: bool) -> None:
        super().__init__()
        *parts, _pool, _classifier = resnet50(norm_layer=FrozenBatchNorm2d).named_children()
        self.resnet = nn.Sequential(OrderedDict(parts))
        for name, parameter in self.resnet.named_parameters():
            parameter.requires_grad_(trainable and name.startswith(TRAINED_PARTS))
        self.project = Linear(CHANNELS, width)

    def load_pretrained(self, source: str) -> None:
        load_resnet(self.resnet, source, "50")

    def forward(self, images: ImageBatch) -> TokenGrid:
        features = self.resnet(images.pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return TokenGrid(self.project(features), (images.sizes + STRIDE - 1) // STRIDE, images.padded, STRIDE, 0.5)
