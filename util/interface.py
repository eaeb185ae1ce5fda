"""All that the engine asks of a model, its loaders and its evaluator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from .structures import Batch, Size

Role = Literal["hidden", "backbone", "vit", "classes", "other"]


class Losses(dict[str, Tensor]):
    """Weighted scalars whose sum is the loss, and `notes` that are only logged."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[str, Tensor] = {}


class Trainable(nn.Module, ABC):
    """`forward(inputs)` gives a raw output, of the same type in training and evaluation, that only the model reads."""

    @abstractmethod
    def loss(self, raw: Any, targets: Sequence[Any], totals: Sequence[float] | None = None) -> Losses:
        """This batch's share of a step's loss. `totals` is `count` summed over the step; by default the batch's own."""

    @abstractmethod
    def decode(self, raw: Any, original_sizes: Sequence[Size]) -> list[Any]:
        """One prediction for each input, on the host, scaled to the given sizes."""

    def decode_for_scoring(self, raw: Any, original_sizes: Sequence[Size]) -> list[Any]:
        """What the evaluator gets, where its protocol counts more than a user is shown."""
        return self.decode(raw, original_sizes)

    def count(self, targets: Sequence[Any]) -> list[float]:
        """What the loss divides by. The engine adds it up over processes and accumulated batches."""
        return [len(targets)]

    def begin_step(self, step: int, progress: float = 0.0) -> None:
        """Called alike on every process, before the step's first forward pass. `progress` runs from 0 to 1."""

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint stores."""
        return self.state_dict()

    def role_of(self, name: str) -> Role:
        """How to optimise the named parameter: Muon may take a hidden matrix; three other roles have own rates."""
        return "other"


class TrainLoader(Protocol):
    images: int
    step_images: int
    steps_per_epoch: int

    def steps(self, epoch: int, first: int, progress_at: Callable[[int], float]) -> Generator[list[Batch], None, None]:
        """This process's batches for each step of the epoch from `first` on. `progress_at(step)` runs from 0 to 1.

        An epoch may have fewer steps than `steps_per_epoch`, if it does so on every process.
        """

    def largest_step(self) -> list[Batch]:
        """A step for this process that takes as much memory as any in the run."""

    def close(self) -> None: ...


class EvalLoader(Protocol):
    images: int

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Batch]:
        """This process's share of the images. Over all processes, each comes once."""


class Evaluator(Protocol):
    headline: str  # The metric that picks the best checkpoint. Higher is better.

    def score(self, predictions: dict[Any, Any]) -> dict[str, Any]:
        """Metrics, as plain values, for every image's prediction under its id."""

    def log_entries(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """What of the metrics goes into log.txt, and under which names."""

    def describe(self, metrics: dict[str, Any]) -> str:
        """The metrics, for a person to read."""
