"""The function that an exported file computes, and the check that a file computes it."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from ...datasets.images import resize
from ...models.accelerate import accelerate
from ...models.accelerate.streamline import streamline
from ...models.set_detector import SetDetector
from ...util.errors import UserError
from ...util.structures import Category, ImageBatch, Size
from .description import LOGITS, OUTPUTS
from .runtimes import Session

TOLERANCE = 1e-3
TRACED_SHAPE = (2, 200, 264)
CHECKED_SHAPES = ((1, 96, 139), (3, 161, 97), (1, 256, 320))

Shape = tuple[int, int, int]  # batch, height, width


class Exportable(nn.Module):
    """RGB bytes [B, H, W, 3] to boxes [B, n, 4] (xyxy, fractions of the image), scores and class ids [B, n].

    An element with points adds them, as fractions [B, n, P, 2]. A model with runner-up classes adds its logits.
    """

    ids: Tensor

    def __init__(self, model: SetDetector, classes: list[Category]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("ids", torch.tensor([category.id for category in classes]))
        self.has_runners_up = model.set_loss.matcher.scores.runners_up(torch.zeros(1, 1, 2)) is not None
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = images.float()  # TensorRT takes bytes only if they are cast at once.
        sizes = torch.stack([torch.full((images.shape[0],), side) for side in images.shape[1:3]], dim=1)
        raw = self.model(ImageBatch(images, sizes, padded=False))
        selection = self.model.select(raw)
        outputs = dict(zip(OUTPUTS, self.model.detections(raw, selection), strict=False))
        outputs["labels"] = self.ids[outputs["labels"]]
        if self.has_runners_up:
            logits = raw.layers.logits[-1]
            outputs[LOGITS] = logits.gather(1, selection.queries[..., None].expand(-1, -1, logits.shape[-1]))
        return outputs


def prepared(model: SetDetector, classes: list[Category]) -> tuple[Exportable, Exportable]:
    """The plain model, to check against, and a copy to export: streamlined, unless that changes what it finds.

    It would if someone had changed a plain module, and not its counterpart in `models/accelerate`.
    """
    plain = Exportable(model, classes)
    try:
        fast = Exportable(streamline(deepcopy(model)), classes)
        check(lambda images: fast(torch.from_numpy(images)), plain, CHECKED_SHAPES[:1])
    except Exception:
        return plain, deepcopy(plain)
    return plain, fast


def as_program(module: Exportable, size: Size | None) -> torch.export.ExportedProgram:
    """For one image of this size or, without one, for any batch of any size."""
    accelerate(module.model)  # Among the fast paths is an unfold that exports.
    if size:
        return torch.export.export(module, (blotches(1, *size),))
    # Or a side of 1 would be ruled out.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        free = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
        return torch.export.export(module, (blotches(*TRACED_SHAPE),), dynamic_shapes=(free,))


def checked_shapes(size: Size | None) -> Sequence[Shape]:
    return [(1, *size)] if size else CHECKED_SHAPES


def check(session: Session, plain: Exportable, shapes: Sequence[Shape]) -> None:
    for shape in shapes:
        images = blotches(*shape)
        expected, got = plain(images), session(images.numpy())
        names = [name for name in OUTPUTS if name in expected]
        error = disagreement([expected[name].numpy() for name in names], [np.asarray(got[name]) for name in names])
        if not error <= TOLERANCE:
            raise UserError(
                f"The export differs from the model by {error:.2g} at shape {shape}, so it was not written."
            )


def blotches(batch: int, height: int, width: int) -> Tensor:
    """Test images which, unlike noise, give tokens that differ and scores that are not all tied."""
    coarse = torch.randint(256, (batch, 9, 9, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return torch.stack([resize(image, (height, width)) for image in coarse])


def disagreement(expected: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> float:
    """How far the worst expected detection is from its nearest. Near ties may swap, or fall either side of the cut."""
    ours, theirs = (  # [B, n, 6 or more]
        np.dstack([each.reshape(*each.shape[:2], -1) for each in outputs]).astype(float) for outputs in (expected, got)
    )
    distances = np.abs(ours[:, :, None] - theirs[:, None]).max(-1).min(-1)
    safely_kept = ours[..., 4] > 1.001 * ours[:, -1:, 4]
    score_gap = np.abs(ours[..., 4] - theirs[..., 4]).max()
    # The median covers a model whose scores are all tied.
    return float(np.max([distances[safely_kept].max(initial=0), np.median(distances), score_gap]))
