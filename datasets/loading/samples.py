"""The part of loading that a task writes: from a plan to one sample. The loaders do the rest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from ...util.errors import UserError
from ...util.structures import Batch, ImageBatch, Inputs, Size


class Sample(NamedTuple):
    inputs: Any  # By default [h, w, 3] bytes.
    target: Any
    id: Any
    size: Size  # Of the original image.


class Draw(NamedTuple):
    """The simplest plan, for samples that all have one size: which, and the seed of its augmentation if it has any."""

    item: int
    seed: int | None = None
    size: Size = (1, 1)

    @classmethod
    def augmented(cls, item: int, random: Random, progress: float) -> "Draw":
        return cls(item, random.getrandbits(63))


class Samples(Dataset[Batch], ABC):
    """Indexed by a batch's plans. A sample that cannot be read is left out, and named in the batch."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, plan: Any) -> Sample: ...

    @abstractmethod
    def blank(self) -> Sample:
        """Anything that the model can run on. It counts for nothing."""

    def too_large_to_copy(self) -> bool:
        """Whether they hold a large cache. A forked worker shares it, but a spawned one would need its own copy."""
        return False

    def collate(self, inputs: Sequence[Any]) -> Inputs:
        return ImageBatch.of(inputs)

    def __getitem__(self, plans: list[Any]) -> Batch:
        samples, problems = [], []
        for plan in plans:
            try:
                samples.append(self.sample(plan))
            except UserError as error:
                problems.append(str(error))
        inputs, targets, _, _ = zip(*(samples or [self.blank()]), strict=True)
        ids, sizes = [each.id for each in samples], [each.size for each in samples]
        return Batch(self.collate(inputs), list(targets), ids, sizes, filler=not samples, problems=problems)


class ScoredSamples(Samples):
    """Samples that know their right answers, and so are also the engine's evaluator."""

    headline: str

    @abstractmethod
    def score(self, predictions: dict[Any, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, metrics: dict[str, Any]) -> str: ...

    def log_entries(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return metrics
