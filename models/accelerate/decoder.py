"""The box-aware decoder, streamlined. Its queries are the rows of one matrix [B * Q, D]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import ImageBatch, TokenGrid
from ..box_aware.decoder import REFINEMENT_STEP, BoxAwareDecoder
from ..box_aware.layer import PREFERENCE_GAIN, OverlapAttention
from ..box_aware.reading import MEAN_COLOUR_KEPT, AffinityReader, BoxPatch, BoxReader
from ..boxes import TINY
from ..predictions import ABSENT, Predictions, RawOutput
from .encoder import Folded

# From a box's centre and size to how far it reaches leftwards, upwards, rightwards and downwards from the origin.
REACHES = torch.tensor([[-1, 0, 0.5, 0], [0, -1, 0, 0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])


class Planes(NamedTuple):
    """A grid as `grid_sample` reads it. (box + shift) * scale is a box in its units, in which the grid is 2 wide."""

    values: Tensor  # [B, channels, h, w]
    shift: Tensor  # [4]
    scale: Tensor  # [4]

    @classmethod
    def of(cls, grid: TokenGrid) -> "Planes":
        shift = torch.tensor([grid.stride / 2 - grid.origin] * 2 + [grid.stride] * 2)
        return cls(grid.tokens.permute(0, 3, 1, 2), shift, 2 / grid.stride / grid.extents[0, [1, 0, 1, 0]])


class StreamlinedPatch(nn.Module):
    """The grid's scale and shift go into the product that gives the samples' places."""

    def __init__(self, plain: BoxPatch) -> None:
        super().__init__()
        self.matrix, self.samples = nn.Buffer(plain.to_places), len(plain.to_places) // 2

    def places(self, boxes: Tensor, planes: Planes) -> Tensor:
        """Boxes [4, B * Q] to [B * Q, 2 * samples]."""
        matrix = self.matrix * planes.scale  # For a fixed size, this and the offset are worked out once.
        return F.linear(boxes.T, matrix, matrix @ planes.shift - 1)

    def forward(self, boxes: Tensor, planes: Planes) -> Tensor:
        """[B * Q, channels * samples]."""
        batch, channels, _, _ = planes.values.shape
        places = self.places(boxes, planes).view(batch, -1, self.samples, 2)
        samples = F.grid_sample(planes.values, places, align_corners=False)
        return samples.transpose(1, 2).reshape(-1, channels * self.samples)


class StreamlinedMapPatch(StreamlinedPatch):
    def forward(self, boxes: Tensor, planes: Planes) -> Tensor:
        """[B * Q, samples], where each box has a plane of its own."""
        places = self.places(boxes, planes).view(-1, 1, self.samples, 2)
        return F.grid_sample(planes.values, places, align_corners=False).view(-1, self.samples)


class StreamlinedAffinity(nn.Module):
    def __init__(self, plain: AffinityReader) -> None:
        super().__init__()
        self.ask, self.cut, self.from_map = plain.ask, StreamlinedMapPatch(plain.cut), plain.from_map

    def forward(self, x: Tensor, boxes: Tensor, tokens: Planes) -> Tensor:
        batch, channels, height, width = tokens.values.shape
        maps = (self.ask(x) * (channels**-0.5 / 2)).view(batch, -1, channels) @ tokens.values.flatten(2)
        return self.from_map(2 * self.cut(boxes, tokens._replace(values=maps.view(-1, 1, height, width))).tanh())


class StreamlinedReader(nn.Module):
    def __init__(self, plain: BoxReader) -> None:
        super().__init__()
        self.cut_tokens, self.cut_pixels = StreamlinedPatch(plain.cut_tokens), StreamlinedPatch(plain.cut_pixels)
        first: Any = plain.from_pixels[0]
        matrix = first.weight.unflatten(1, (3, -1))  # Taking away the mean colour is linear too.
        matrix = 2 * (matrix - (1 - MEAN_COLOUR_KEPT) * matrix.mean(-1, keepdim=True)).flatten(1)
        self.from_pixels = nn.Sequential(Folded(matrix, first.bias.clone()), *plain.from_pixels[1:])
        self.from_tokens = plain.from_tokens

    def forward(self, boxes: Tensor, tokens: Planes, pixels: Planes) -> Tensor:
        return self.from_tokens(self.cut_tokens(boxes, tokens)) + self.from_pixels(self.cut_pixels(boxes, pixels))


def overlaps(boxes: Tensor, scores: Tensor, queries: int) -> Tensor:
    """As the plain one, from boxes [4, B * Q] and scores [B * Q], and without the distances that the loss needs."""

    def pairs(values: Tensor, *leading: int) -> tuple[Tensor, Tensor]:
        """As the i and as the j of [..., B, 1, i, j]."""
        return values.view(*leading, -1, 1, queries, 1), values.view(*leading, -1, 1, 1, queries)

    # Two boxes share the lesser of their reaches each way.
    left_and_up, right_and_down = torch.minimum(*pairs(REACHES @ boxes, 4)).split(2)
    width, height = (left_and_up + right_and_down).relu().unbind()
    intersection, (area_i, area_j), (score_i, score_j) = (
        width * height,
        pairs(boxes[2] * boxes[3] + TINY),
        pairs(scores),
    )
    signed = intersection / (area_i + area_j - intersection) * (5 * score_j - 5 * score_i).clamp(-1, 1)
    stronger = signed.relu()
    return torch.cat([stronger, stronger - signed, stronger * score_j.sigmoid()], dim=1)


class StreamlinedOverlapAttention(nn.Module):
    def __init__(self, overlap: OverlapAttention) -> None:
        super().__init__()
        plain = overlap.plain
        self.heads, scale = plain.heads, (plain.out.in_features // plain.heads) ** -0.5
        weight = torch.cat([scale * plain.query.weight, plain.key.weight, plain.value.weight])
        self.qkv = Folded(weight, torch.cat([scale * plain.query.bias, plain.key.bias, plain.value.bias]))
        self.preference = nn.Buffer(PREFERENCE_GAIN * overlap.preference)
        weight = torch.cat([plain.out.weight, 4 * overlap.report.weight], dim=1)
        self.out = Folded(weight, plain.out.bias + overlap.report.bias)

    def forward(self, x: Tensor, relations: Tensor, mask: Tensor) -> Tensor:
        batch, _, queries, _ = relations.shape
        q, k, v = self.qkv(x).view(batch, queries, 3 * self.heads, -1).transpose(1, 2).split(self.heads, dim=1)
        bias = (self.preference @ relations.flatten(2)).view(batch, -1, queries, queries)
        weights = (q @ k.mT + bias + mask).softmax(-1)
        seen = weights.transpose(1, 2) @ relations.transpose(1, 2).mT  # [B, Q, heads, RELATIONS]
        both = torch.cat([(weights @ v).transpose(1, 2).flatten(2), seen.flatten(2)], dim=2)
        return self.out(both.flatten(0, 1))


class StreamlinedBoxLayer(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.read, self.attention = StreamlinedReader(plain.read), StreamlinedOverlapAttention(plain.attention)
        self.affinity = None if plain.affinity is None else StreamlinedAffinity(plain.affinity)
        self.ffn, self.norm1, self.norm2, self.pre_norm = plain.ffn, plain.norm1, plain.norm2, plain.pre_norm

    def forward(
        self, x: Tensor, relations: Tensor, mask: Tensor, boxes: Tensor, tokens: Planes, pixels: Planes
    ) -> Tensor:
        if self.affinity is not None:
            x = x + self.affinity(x, boxes, tokens)
        x = x + self.read(boxes, tokens, pixels)
        if self.pre_norm:
            x = x + self.attention(self.norm1(x), relations, mask)
            return x + self.ffn(self.norm2(x))
        x = self.norm1(x + self.attention(x, relations, mask))
        return self.norm2(x + self.ffn(x))


class StreamlinedDecoder(BoxAwareDecoder):
    """Only the tokens that become queries get a box, and only the last layer's answer is kept."""

    def __init__(self, plain: BoxAwareDecoder) -> None:
        nn.Module.__init__(self)
        self.queries, self.anchor_size, self.element = plain.queries, plain.anchor_size, plain.element
        self.pyramid, self.describe, self.norm = plain.pyramid, plain.describe, plain.norm
        self.class_head, self.box_head = plain.class_head, plain.box_head
        self.layers = nn.ModuleList(map(StreamlinedBoxLayer, plain.layers))

    def forward(self, grids: Sequence[TokenGrid], images: ImageBatch) -> RawOutput:
        grids, detail = self.pyramid(grids)
        planes = Planes.of(detail), Planes.of(TokenGrid(images.pixels, images.sizes, False, stride=1, origin=0.5))
        tokens = torch.cat([grid.tokens.flatten(1, 2) for grid in grids], dim=1)
        (batch, count, _), tokens = tokens.shape, tokens.flatten(0, 1)
        logits = self.class_head[0](tokens)
        best = F.pad(logits.amax(-1).view(batch, count), (0, self.queries), value=ABSENT)
        best, picks = best.topk(self.queries)
        absent, picks = best <= ABSENT, picks.clamp(max=count - 1)
        rows = (picks + count * torch.arange(batch)[:, None]).flatten()
        x, homes = tokens.index_select(0, rows), self.anchors(grids).index_select(1, picks.flatten())
        logits = logits.index_select(0, rows).masked_fill(absent.view(-1, 1), ABSENT)  # No head can undo this.
        shapes = self.element.move(self.element.start(homes), self.box_head[0](x).T)
        mask = torch.where(absent, -torch.inf, 0.0)[:, None, None]

        for layer, class_head, box_head in zip(self.layers, self.class_head[1:], self.box_head[1:], strict=True):
            scores, boxes = logits.amax(-1), self.element.extent(shapes)
            centre, size = boxes.split(2)
            place = [(centre - homes[:2]) / size, (size / self.anchor_size).log(), scores.clamp(min=-10)[None] / 2 + 1]
            relations = overlaps(boxes, scores, self.queries)
            x = layer(x + self.describe(torch.cat(place).T), relations, mask, boxes, *planes)
            hidden = self.norm(x)
            logits = logits + class_head(hidden)
            shapes = self.element.move(shapes, REFINEMENT_STEP * box_head(hidden).T)
        by_image = (1, -1, self.queries)
        return RawOutput(Predictions(logits.unflatten(0, by_image), shapes.unflatten(1, by_image)), None, images.sizes)
