"""DETR-R50, the paper's baseline: the same transformer after torchvision's ResNet-50 with frozen BatchNorm."""

from collections import OrderedDict

from torch import nn
from torchvision.models import resnet50
from torchvision.ops import FrozenBatchNorm2d

from ...settings.config import Config
from ...settings.detr import ResNetEncoderSettings
from ...util.interface import Role
from ...util.structures import ImageBatch, TokenGrid
from ..elements import Element
from ..init import xavier
from ..loss import SetLoss
from ..parts import Parts
from ..predictions import RawOutput
from ..set_detector import SetDetector
from ..tokeniser import Normalise
from ..transformer import Encoder
from .hub import load_resnet

STRIDE, CHANNELS = 32, 2048
TRAINED_PARTS = ("layer2", "layer3", "layer4")  # DETR leaves the earliest layers as they are.


class Backbone(nn.Module):
    """As in DETR, the convolutions see a batch's padding, so results near an edge depend a little on the batch."""

    def __init__(self, width: int, trainable: bool) -> None:
        super().__init__()
        *parts, _pool, _classifier = resnet50(norm_layer=FrozenBatchNorm2d).named_children()
        self.resnet = nn.Sequential(OrderedDict(parts))
        for name, parameter in self.resnet.named_parameters():
            parameter.requires_grad_(trainable and name.startswith(TRAINED_PARTS))
        self.project = xavier(nn.Linear(CHANNELS, width))

    def forward(self, images: ImageBatch) -> TokenGrid:
        features = self.resnet(images.pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return TokenGrid(self.project(features), (images.sizes + STRIDE - 1) // STRIDE, images.padded, STRIDE, 0.5)


class DetrR50(SetDetector):
    def __init__(
        self, backbone: Backbone, encoder: Encoder, decoder: nn.Module, set_loss: SetLoss, queries: int
    ) -> None:
        super().__init__("DETR-R50", set_loss, queries)
        self.normalise = Normalise()
        self.backbone, self.encoder, self.decoder = backbone, encoder, decoder

    def forward(self, images: ImageBatch) -> RawOutput:
        images = self.normalise(images)
        return self.decoder([self.encoder(self.backbone(images))], images)

    def load_pretrained(self, source: str) -> None:
        load_resnet(self.backbone.resnet, source, "50")

    def role_of(self, name: str) -> Role:
        return "backbone" if name.startswith("backbone.resnet") else super().role_of(name)

    def warning_from_scratch(self, config: Config, steps: float) -> str:
        untrained = "This ResNet-50 is untrained. Add --pretrained imagenet, or --weights facebook/detr-resnet-50. "
        return (("" if config.get("pretrained") else untrained) + super().warning_from_scratch(config, steps)).strip()


class DetrParts(Parts):
    def ffn_width(self, width: int) -> int:
        return self.transformer.dim_feedforward


def build_detr_r50(config: Config, num_classes: int, element: Element) -> DetrR50:
    make, settings = DetrParts(config), config.of(ResNetEncoderSettings)
    width = make.transformer.hidden_dim
    return DetrR50(
        backbone=Backbone(width, trainable=settings.lr_backbone > 0),
        encoder=make.encoder(width, settings.enc_layers, "softmax", first=True),
        decoder=make.decoder({STRIDE: width}, num_classes, element),
        set_loss=make.set_loss(element),
        queries=make.queries,
    )
