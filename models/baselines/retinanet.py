"""RetinaNet (Lin et al., 2017), from torchvision's ResNet, pyramid, heads, anchors and focal loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import box_iou, sigmoid_focal_loss
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from ...settings.baselines import RetinaNetSettings
from ...settings.config import Config
from ...util.device import full_precision, send
from ...util.interface import Losses
from ...util.structures import Instances
from ..boxes import move_box, to_centred, to_corners
from ..detector import DEFAULT_OBJECT_SIDE, DEFAULT_QUERIES
from ..tokeniser import Normalise
from .anchored import AnchorDetector, Candidates
from .detr_r50 import TRAINED_PARTS
from .hub import load_resnet

STRIDES = (8, 16, 32, 64, 128)
SCALES, PROPORTIONS = (1, 2 ** (1 / 3), 2 ** (2 / 3)), (0.5, 1.0, 2.0)
OBJECT_IOU, BACKGROUND_IOU = 0.5, 0.4  # An anchor between the two is not trained on.


def build_retinanet(config: Config, num_classes: int) -> "RetinaNet":
    settings = config.of(RetinaNetSettings)
    return RetinaNet(
        settings.resnet_depth,
        settings.hidden_dim,
        num_classes,
        anchor_size=settings.anchor_size or DEFAULT_OBJECT_SIDE,
        queries=config.num_queries or DEFAULT_QUERIES,
        pretrained=bool(settings.pretrained),
        trainable=settings.lr_backbone > 0,
    )


class RetinaNet(AnchorDetector):
    class_head = ("head.classification_head.cls_logits", len(SCALES) * len(PROPORTIONS))

    def __init__(
        self, depth: str, width: int, classes: int, anchor_size: float, queries: int, pretrained: bool, trainable: bool
    ) -> None:
        """`anchor_size` is the side of the second level's smallest anchor."""
        super().__init__(Normalise(), queries, pretrained)
        self.title, self.depth = f"RetinaNet-R{depth}", depth
        resnet = getattr(models, f"resnet{depth}")(zero_init_residual=not pretrained)
        widths = [resnet.fc.in_features // 4, resnet.fc.in_features // 2, resnet.fc.in_features]
        levels = {name: name for name in TRAINED_PARTS}
        self.backbone = BackboneWithFPN(resnet, levels, widths, width, LastLevelP6P7(width, width))
        self.head = RetinaNetHead(width, self.class_head[1], classes)
        sides = [[anchor_size * stride / STRIDES[1] * scale for scale in SCALES] for stride in STRIDES]
        self.generator = AnchorGenerator(sides, [PROPORTIONS] * len(STRIDES))
        for name, parameter in self.extractor.named_parameters():
            parameter.requires_grad_(not pretrained or name.startswith(TRAINED_PARTS))
        self.freeze_extractor(trainable)

    @property
    def extractor(self) -> nn.Module:
        return self.backbone.body

    def load_pretrained(self, source: str) -> None:
        load_resnet(self.extractor, source, self.depth)

    def predict_anchors(self, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = list(self.backbone(planes).values())
        outputs = self.head(features)
        self.generator.set_cell_anchors(torch.float32, planes.device)
        # torchvision centres an anchor on its cell's top-left corner.
        anchors = self.generator.grid_anchors([each.shape[2:] for each in features], [(s, s) for s in STRIDES])
        return outputs["bbox_regression"], outputs["cls_logits"], to_centred(torch.cat(anchors))

    def boxes(self, changes: Tensor, anchors: Tensor) -> Tensor:
        return move_box(anchors.T, changes.T).T

    def loss(self, raw: Candidates, targets: Sequence[Instances], totals: Sequence[float] | None = None) -> Losses:
        """Each image's terms are divided by its own number of matched anchors, as torchvision's are."""
        (images,) = totals or self.count(targets)
        with full_precision(raw.input_sizes):
            terms = torch.stack([self._terms(raw, image, target) for image, target in enumerate(targets)])
        losses = Losses()
        losses["loss_ce"], losses["loss_bbox"] = terms.sum(0) / max(images, 1)
        return losses

    def _terms(self, raw: Candidates, image: int, target: Instances) -> Tensor:
        logits, anchors, valid = raw.logits[image], raw.anchors[image], raw.valid[image]
        # A first box that overlaps nothing gives every anchor a best one, also in an image without objects.
        boxes = send(torch.cat([torch.tensor([[-2e6, -2e6, -1e6, -1e6]]), target.boxes]), logits.device)
        labels = send(torch.cat([torch.tensor([0]), target.labels]), logits.device)
        overlaps = box_iou(boxes, to_corners(anchors)) * valid  # [1 + objects, A]
        best, owner = overlaps.max(0)
        nearest_to_an_object = ((overlaps == overlaps.amax(1, keepdim=True)) & (overlaps > 0)).any(0)
        matched = (best >= OBJECT_IOU) | nearest_to_an_object
        counted = valid & (matched | (best < BACKGROUND_IOU))
        wanted = torch.zeros_like(logits).scatter_(1, labels[owner, None], matched[:, None].float())
        focal = sigmoid_focal_loss(logits, wanted).sum(1)

        truth, sides = to_centred(boxes)[owner], anchors[:, 2:].clamp(min=1)
        changes = torch.cat([(truth[:, :2] - anchors[:, :2]) / sides, (truth[:, 2:] / sides).log()], dim=1)
        l1 = (raw.changes[image] - changes).abs().sum(1)
        return torch.stack([(focal * counted).sum(), (l1 * matched).sum()]) / matched.sum().clamp(min=1)
