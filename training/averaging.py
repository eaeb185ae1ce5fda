"""`--ema`: an exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..util.interface import Trainable

WARMUP_STEPS = 10


class WeightAverage:
    """Averages what training changes: parameters that are not frozen, and BatchNorm's statistics.

    It holds tensors, where torch's `AveragedModel` would copy the model with its frozen parts and compiled code.
    """

    def __init__(self, model: Trainable, decay: float) -> None:
        trained = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
        self.live = {  # These share their memory with the model's.
            name: tensor
            for name, tensor in model.weights().items()
            if name in trained or name.endswith(("running_mean", "running_var"))
        }
        self.averaged = {name: tensor.clone() for name, tensor in self.live.items()}
        self._decay = decay

    def update(self, step: int) -> None:
        # Early on it reaches back a tenth of the run, so a short run does not end with its first weights mixed in.
        decay = min(self._decay, (1 + step) / (WARMUP_STEPS + step))
        get_ema_multi_avg_fn(decay)(list(self.averaged.values()), list(self.live.values()), step)


@contextmanager
def holding(model: Trainable, weights: dict[str, Tensor]) -> Iterator[None]:
    """Inside, these take the place of the model's own weights of the same names."""
    own = {name: tensor.clone() for name, tensor in model.weights().items() if name in weights}
    model.load_state_dict(weights, strict=False)
    try:
        yield
    finally:
        model.load_state_dict(own, strict=False)
