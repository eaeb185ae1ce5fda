"""Image to tokens: cut into patches, flatten, project."""

from torch import nn

from ..util.structures import ImageBatch, TokenGrid
from .kernels import compute_dtype
from .layers import Linear
from .unfold import map_windows, pad_for_windows


class PatchTokeniser(nn.Module):
    """An h x w image gives ceil(h / step) x ceil(w / step) tokens, each from the patch centred on its cell."""

    def __init__(self, patch: int, step: int, width: int) -> None:
        super().__init__()
        self.patch, self.step = patch, step
        self.project = Linear(patch * patch * 3, width)

    def forward(self, images: ImageBatch) -> TokenGrid:
        """`images` are normalised."""
        rows, columns = ((side + self.step - 1) // self.step for side in images.pixels.shape[1:3])
        before = max(0, self.patch - self.step) // 2
        pixels = images.pixels.to(compute_dtype(images.pixels))
        pixels = pad_for_windows(pixels, self.patch, self.step, before, rows, columns)
        tokens = map_windows(self.project, pixels, self.patch, self.step)
        sizes = (images.sizes + self.step - 1) // self.step
        return TokenGrid(tokens, sizes, images.padded, self.step, origin=self.patch / 2 - before)
