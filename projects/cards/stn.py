"""The spatial transformer network (Jaderberg et al., 2015): a localisation net, a grid generator and a sampler.

Coordinates run from -1 to 1 across a crop. A transform [B, 3, 3] takes those of the straightened view to the crop's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.device import full_precision

CARD_SPAN = 0.8  # The card reaches this far in the straightened view. The rest shows where its edges are.
GLIMPSE, GLIMPSE_POOL = (48, 80), 3
MIN_DEPTH = 0.05  # Early in training, the perspective division could otherwise be by zero.
OUTPUT_SCALE = 0.25  # So that one learning rate suits this net and the reader.


def project(transforms: Tensor, points: Tensor) -> Tensor:
    """Points [n, 2] to [B, n, 2]."""
    with full_precision(transforms):
        moved = transforms @ F.pad(points, (0, 1), value=1.0).T
    return (moved[:, :2] / moved[:, 2:].clamp(min=MIN_DEPTH)).mT


def sample(crops: Tensor, transforms: Tensor, size: tuple[int, int], span: float) -> Tensor:
    """Crops [B, C, H, W] to views [B, C, *size], which reach `span` from the centre."""
    y, x = (span * ((2 * torch.arange(count, device=crops.device) + 1) / count - 1) for count in size)
    grid = project(transforms, torch.cartesian_prod(y, x).flip(1)).unflatten(1, size)
    return F.grid_sample(crops, grid, mode="bilinear", padding_mode="border", align_corners=False)


def card_corners(transforms: Tensor) -> Tensor:
    """[B, 4, 2] in the crop, clockwise from the card's top left."""
    return project(transforms, CARD_SPAN * transforms.new_tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]]))


def identity(crops: Tensor) -> Tensor:
    return torch.eye(3, device=crops.device).expand(len(crops), 3, 3)


class SpatialTransformer(nn.Module):
    """A small net, run several times: each pass refines what the last one straightened (Lin and Lucey, 2017)."""

    def __init__(self, projective: bool, passes: int) -> None:
        super().__init__()
        self.passes = passes
        rows, columns = (((side - 4) // 2 - 4) // 2 for side in GLIMPSE)
        self.localise = nn.Sequential(
            *(nn.Conv2d(3, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * rows * columns, 192), nn.ReLU()),
        )
        self.regress = nn.Linear(192, 8 if projective else 6)
        nn.init.zeros_(self.regress.weight)
        nn.init.zeros_(self.regress.bias)

    def forward(self, crops: Tensor) -> Tensor:
        """The transform after each pass, [passes, B, 3, 3]. It starts as the identity."""
        small, transforms = F.avg_pool2d(crops, GLIMPSE_POOL), [identity(crops)]
        for _ in range(self.passes):
            glimpse = sample(small, transforms[-1].detach(), GLIMPSE, 1.0)
            features = self.localise(glimpse.contiguous(memory_format=torch.channels_last))
            with full_precision(crops):
                change = OUTPUT_SCALE * self.regress(features.float())
                change = F.pad(change, (0, 9 - change.shape[1])).view(-1, 3, 3)
                transforms.append(transforms[-1].detach() @ (identity(crops) + change))
        return torch.stack(transforms[1:])
