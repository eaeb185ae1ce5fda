"""DETR's set loss: match predictions to objects, then penalise their classes and shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..util.interface import Losses
from ..util.structures import Instances
from .matcher import HungarianMatcher, Objects
from .predictions import Predictions, RawOutput

LEAST_NEAR_MISS_QUALITY = 0.3


@dataclass(frozen=True)
class SetLoss:
    """Every term is a sum divided by a count over the whole step, so how a batch is split never changes the update."""

    matcher: HungarianMatcher
    weights: dict[str, float]  # for loss_ce, loss_bbox and loss_giou
    every_layer: bool
    near_misses: int = 0  # for each object

    def __call__(self, raw: RawOutput, targets: Sequence[Instances], images: float, objects: float) -> Losses:
        layers = raw.layers
        if not self.every_layer:
            layers = Predictions(layers.logits[-1:], layers.shapes[:, -1:], layers.valid)
        # DETR's log numbers the earlier layers and leaves the last one bare.
        groups = [(layers, [*(f"_{layer}" for layer in range(len(layers.logits) - 1)), ""])]
        if raw.proposals is not None:
            groups.append((raw.proposals, ["_dense"]))
        packed = Objects.pack(targets, raw.input_sizes, self.matcher.element)
        matches = self.matcher([group for group, _ in groups], packed)

        losses = Losses()
        for (group, suffixes), match in zip(groups, matches, strict=True):
            for name, values in self._terms(group, match, packed, images, objects).items():
                weighted = (self.weights[name] * values).unbind()
                losses.update({name + suffix: value for suffix, value in zip(suffixes, weighted, strict=True)})
                for suffix, value in zip(suffixes, values.detach().unbind(), strict=True):
                    losses.notes[f"{name}{suffix}_unscaled"] = value
        losses.notes |= self._diagnostics(*groups[0], matches[0], packed, images, objects)
        return losses

    def _terms(
        self, group: Predictions, match: Tensor, packed: Objects, images: float, count: float
    ) -> dict[str, Tensor]:
        """Each unweighted term, [L]."""
        layer, query, target = match
        matched = (layer, packed.images[target], query)
        found = group.shapes[:, *matched]
        fit = self.matcher.element.compare(found, packed.shapes[:, target], packed.frames[:, target])
        share = (layer == torch.arange(len(group.logits), device=layer.device)[:, None]) / max(count, 1)
        terms = {
            "loss_ce": self.matcher.scores.loss(
                group.logits, matched, packed.labels[target], fit.quality.detach(), images, count
            ),
            "loss_bbox": (share * fit.distance).sum(1),
            "loss_giou": (share * fit.mismatch).sum(1),
        }
        if self.near_misses:
            quality, queries = self._near_misses(group, match, packed)
            layers = torch.arange(len(queries), device=queries.device)[:, None, None]
            fit = self.matcher.compare(group.shapes[:, layers, packed.images[:, None], queries], packed)
            share = quality / self.near_misses / max(count, 1)
            terms["loss_bbox"] = terms["loss_bbox"] + (share * fit.distance).sum((1, 2))
            terms["loss_giou"] = terms["loss_giou"] + (share * fit.mismatch).sum((1, 2))
        return terms

    @torch.no_grad()
    def _near_misses(self, group: Predictions, match: Tensor, packed: Objects) -> tuple[Tensor, Tensor]:
        """The quality and query, [L, n, near_misses], of the unmatched candidates that lie best on each object.

        They stay background to the class loss, but they learn the box, which multiplies its lessons (as in MS-DETR).
        A candidate counts only for the object that it fits best. A quality of 0 marks a place that none fills.
        """
        layer, query, target = match
        free = torch.ones_like(group.shapes[0], dtype=torch.bool)  # [L, B, Q]
        free[layer, packed.images[target], query] = False
        if group.valid is not None:
            free &= group.valid
        quality = self.matcher.compare(group.shapes.index_select(2, packed.images), packed).quality  # [L, n, Q]
        owners = packed.images[:, None].expand_as(quality)
        best = torch.zeros_like(group.shapes[0]).scatter_reduce_(1, owners, quality, "amax")
        counts = free[:, packed.images] & (quality == best[:, packed.images]) & (quality > LEAST_NEAR_MISS_QUALITY)
        return torch.where(counts, quality, 0).topk(min(self.near_misses, quality.shape[2]))

    @torch.no_grad()
    def _diagnostics(
        self, group: Predictions, suffixes: list[str], match: Tensor, packed: Objects, images: float, objects: float
    ) -> dict[str, Tensor]:
        """DETR's class error, in percent of the objects, and its error in the number of objects."""
        layer, query, target = match
        guesses = group.logits[layer, packed.images[target], query].argmax(-1)
        wrong = ((guesses != packed.labels[target]) & (layer == len(suffixes) - 1)).sum()
        found = self.matcher.scores.is_object(group.logits).sum(-1)  # [L, B]
        present = (packed.images == torch.arange(found.shape[1], device=found.device)[:, None]).sum(1)
        miscounts = (found - present).abs().sum(1) / images
        notes = {
            f"cardinality_error{suffix}_unscaled": value for suffix, value in zip(suffixes, miscounts, strict=True)
        }
        class_error = 100 * wrong / max(objects, 1)
        return notes | {"class_error": class_error, "class_error_unscaled": class_error}
