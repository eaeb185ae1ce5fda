"""LIE-T2T, the paper's local information enhancement:

T = Unfold(Reshape(T_i))
S = Sigmoid(W2 · ReLU(W1 · T))
T_{i+1} = W3 · (T * S)
"""

from torch import Tensor, nn

from ..util.structures import TokenGrid
from .init import xavier
from .tokeniser import Unfold


class Gate(nn.Module):
    """S: attention over the channels of each unfolded token by itself."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.w1 = xavier(nn.Linear(width, max(1, width // reduction)))
        self.w2 = xavier(nn.Linear(self.w1.out_features, width))

    def forward(self, t: Tensor) -> Tensor:
        return self.w2(self.w1(t).relu()).sigmoid()


class LIET2T(nn.Module):
    """Merges each kernel x kernel neighbourhood into one token. With no `gate_reduction` it is plain T2T."""

    def __init__(
        self, width: int, out_width: int, kernel: int, stride: int, padding: int, gate_reduction: int | None
    ) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = kernel, stride, padding
        self.unfold = Unfold(kernel, stride)
        self.gate = Gate(kernel * kernel * width, gate_reduction) if gate_reduction else None
        self.w3 = xavier(nn.Linear(kernel * kernel * width, out_width))

    def merge(self, tokens: Tensor) -> Tensor:
        """Padded tokens [B, H, W, width] to [B, h, w, out_width]."""
        t = self.unfold(tokens)
        return self.w3(t if self.gate is None else t * self.gate(t))

    def forward(self, grid: TokenGrid) -> TokenGrid:
        # A grid smaller than the kernel still gives one token.
        spare = 2 * self.padding - self.kernel
        rows, columns = (max(side + spare, 0) // self.stride + 1 for side in grid.tokens.shape[1:3])
        tokens = self.merge(self.unfold.pad(grid.zero_padded(), self.padding, rows, columns))
        extents = (grid.extents + spare).clamp(min=0) // self.stride + 1
        origin = grid.origin + ((self.kernel - 1) / 2 - self.padding) * grid.stride
        return TokenGrid(tokens, extents, grid.padded, grid.stride * self.stride, origin)
