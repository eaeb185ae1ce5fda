"""LIE-T2T, the paper's local information enhancement:

T = Unfold(Reshape(T_i))
S = Sigmoid(W2 · ReLU(W1 · T))
T_{i+1} = W3 · (T * S)
"""

from torch import Tensor, nn

from ..util.structures import TokenGrid
from .kernels import compute_dtype
from .layers import Linear
from .unfold import map_windows, pad_for_windows


class Gate(nn.Module):
    """S: attention over the channels of each unfolded token by itself."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.w1 = Linear(width, max(1, width // reduction))
        self.w2 = Linear(self.w1.out_features, width)

    def forward(self, t: Tensor) -> Tensor:
        return self.w2(self.w1(t, relu=True)).sigmoid()


class LIET2T(nn.Module):
    """Merges each kernel x kernel neighbourhood into one token. With no `gate_reduction` it is plain T2T."""

    def __init__(
        self, width: int, out_width: int, kernel: int, stride: int, padding: int, gate_reduction: int | None
    ) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = kernel, stride, padding
        self.gate = Gate(kernel * kernel * width, gate_reduction) if gate_reduction else None
        self.w3 = Linear(kernel * kernel * width, out_width)

    def merge(self, t: Tensor) -> Tensor:
        """Unfolded tokens [..., kernel * kernel * width] to [..., out_width]."""
        return self.w3(t if self.gate is None else t * self.gate(t))

    def forward(self, grid: TokenGrid) -> TokenGrid:
        tokens = grid.zero_padded().to(compute_dtype(grid.tokens))
        # A grid smaller than the kernel still gives one token.
        spare = 2 * self.padding - self.kernel
        rows, columns = (max(side + spare, 0) // self.stride + 1 for side in tokens.shape[1:3])
        sizes = (grid.sizes + spare).clamp(min=0) // self.stride + 1
        tokens = pad_for_windows(tokens, self.kernel, self.stride, self.padding, rows, columns)
        tokens = map_windows(self.merge, tokens, self.kernel, self.stride)
        origin = grid.origin + ((self.kernel - 1) / 2 - self.padding) * grid.stride
        return TokenGrid(tokens, sizes, grid.padded, grid.stride * self.stride, origin)
