"""Image to tokens: cut into patches, flatten, project."""

import torch
from torch import Tensor, nn

from ..util.structures import ImageBatch, TokenGrid, inside
from .kernels import compute_dtype
from .layers import Linear
from .unfold import map_windows, pad_for_windows

# ImageNet's channel statistics, as DETR uses them.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    """Pixels travel as bytes and become numbers here, on the device."""

    scale: Tensor
    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(STD)), persistent=False)
        self.register_buffer("shift", -torch.tensor(MEAN) / torch.tensor(STD), persistent=False)

    def forward(self, images: ImageBatch) -> Tensor:
        """[B, H, W, 3], with zeros on the padding: just what lies beyond the edge of an image that is alone."""
        batch, height, width, _ = images.pixels.shape
        # Whole rows at a time, because an innermost loop over three channels does not vectorise.
        rows = torch.addcmul(self.shift.repeat(width), images.pixels.flatten(2).float(), self.scale.repeat(width))
        pixels = rows.to(compute_dtype(rows)).view(batch, height, width, 3)
        return pixels * inside(images.sizes, height, width)[..., None] if images.padded else pixels


class PatchTokeniser(nn.Module):
    """An h x w image gives ceil(h / step) x ceil(w / step) tokens, each from the patch centred on its cell."""

    def __init__(self, patch: int, step: int, width: int) -> None:
        super().__init__()
        self.patch, self.step = patch, step
        self.normalise = Normalise()
        self.project = Linear(patch * patch * 3, width)

    def forward(self, images: ImageBatch) -> TokenGrid:
        rows, columns = ((side + self.step - 1) // self.step for side in images.pixels.shape[1:3])
        before = max(0, self.patch - self.step) // 2
        pixels = pad_for_windows(self.normalise(images), self.patch, self.step, before, rows, columns)
        tokens = map_windows(self.project, pixels, self.patch, self.step)
        sizes = (images.sizes + self.step - 1) // self.step
        return TokenGrid(tokens, sizes, images.padded, self.step, origin=self.patch / 2 - before)
