"""What a query sees of the image, in place of cross-attention. Boxes are [B, Q, 4], centre and size in pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.device import full_precision
from ...util.structures import TokenGrid
from ..init import xavier

PIXEL_SAMPLES = 10  # along each side of a box
TOKEN_SPAN, PIXEL_SPAN = 1.2, 1.5  # box sizes, so that the edges and some of their surroundings are in view
MEAN_COLOUR_KEPT = 0.2  # Edges are faint beside a patch's mean colour, and would be learned late.


class BoxPatch(nn.Module):
    """Cuts a patch of side x side samples to fit each box. An object looks the same in it at any size or place."""

    to_places: Tensor  # [2 * samples, 4]: each sample's x and y are a box's centre plus a share of its size

    def __init__(self, side: int, span: float) -> None:
        super().__init__()
        steps = torch.linspace(-span / 2, span / 2, side)
        shares, axes = torch.cartesian_prod(steps, steps).reshape(-1, 1), torch.eye(2).repeat(side**2, 1)
        self.register_buffer("to_places", torch.cat([axes, axes * shares], dim=1), persistent=False)

    def places(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        """[B, Q, samples, 2]: each sample's x and y, from -1 at the grid's first edge to 1 at its last."""
        height, width = grid.tokens.shape[1:3]
        x, y, box_width, box_height = (boxes / grid.stride).unbind(-1)  # In cells. A patch is one cell larger.
        start = grid.origin / grid.stride - 0.5
        shares = [(x - start) / width, (y - start) / height, (box_width + 1) / width, (box_height + 1) / height]
        with full_precision(boxes):
            return (2 * torch.stack(shares, dim=-1) @ self.to_places.T - 1).unflatten(-1, (-1, 2))

    def forward(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        """[B, Q, channels, samples], from a grid in fp32 that is zero on its padding."""
        planes = grid.tokens.permute(0, 3, 1, 2)
        return F.grid_sample(planes, self.places(boxes, grid), align_corners=False).transpose(1, 2)


class BoxReader(nn.Module):
    """The tokens under a query's box, and the pixels."""

    def __init__(self, width: int, token_width: int, token_samples: int) -> None:
        super().__init__()
        # Three samples lie on the edges and the centre. More reach past the edges, to see if the object goes on.
        self.cut_tokens = BoxPatch(token_samples, 1.0 if token_samples <= 3 else TOKEN_SPAN)
        self.cut_pixels = BoxPatch(PIXEL_SAMPLES, PIXEL_SPAN)
        self.from_tokens = xavier(nn.Linear(token_width * token_samples**2, width))
        self.from_pixels = nn.Sequential(
            xavier(nn.Linear(3 * PIXEL_SAMPLES**2, width)), nn.GELU(), xavier(nn.Linear(width, width))
        )

    def read_tokens(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        return self.from_tokens(self.cut_tokens(boxes, grid).flatten(2))

    def forward(self, boxes: Tensor, tokens: TokenGrid, pixels: TokenGrid) -> Tensor:
        """[B, Q, D]."""
        patches = self.cut_pixels(boxes, pixels)
        patches = patches - (1 - MEAN_COLOUR_KEPT) * patches.mean(-1, keepdim=True)
        return self.read_tokens(boxes, tokens) + self.from_pixels(2 * patches.flatten(2))


class AffinityReader(nn.Module):
    """A query asks every token how much it belongs to its object, and reads that map around its box.

    The map is a rough mask that no label teaches. It shows where an object ends whatever the object is, and so
    carries over to new classes.
    """

    def __init__(self, width: int, token_width: int, samples: int) -> None:
        super().__init__()
        self.ask = nn.Sequential(nn.LayerNorm(width), xavier(nn.Linear(width, token_width)))
        self.cut = BoxPatch(samples, PIXEL_SPAN)
        self.from_map = nn.Sequential(xavier(nn.Linear(samples**2, width)), nn.GELU(), xavier(nn.Linear(width, width)))

    def forward(self, x: Tensor, boxes: Tensor, grid: TokenGrid) -> Tensor:
        """Queries [B, Q, D] to the same shape."""
        _, height, width, channels = grid.tokens.shape
        maps = (self.ask(x) * channels**-0.5 @ grid.tokens.flatten(1, 2).mT).float().view(-1, 1, height, width)
        places = self.cut.places(boxes, grid).flatten(0, 1)[:, None]
        samples = F.grid_sample(maps, places, align_corners=False).view(*x.shape[:2], -1)
        return self.from_map(2 * (samples / 2).tanh())
