"""How weights start."""

from torch import nn


def xavier(layer: nn.Linear, gain: float = 1.0) -> nn.Linear:
    """The paper's initialisation, and DETR's."""
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
