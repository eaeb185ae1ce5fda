"""Wheatlo's recipe begins with a gentler stage on fewer images."""

from collections.abc import Callable, Generator

from ...util.interface import TrainLoader
from ...util.structures import Batch


class TwoStages:
    """The epochs that begin in the first `share` of a run come from one loader, and the rest from another."""

    def __init__(self, first: TrainLoader, second: TrainLoader, share: float) -> None:
        self.first, self.second, self.share = first, second, share
        self.images, self.step_images, self.steps_per_epoch = second.images, second.step_images, second.steps_per_epoch

    def steps(self, epoch: int, first: int, progress_at: Callable[[int], float]) -> Generator[list[Batch], None, None]:
        return (self.first if progress_at(0) < self.share else self.second).steps(epoch, first, progress_at)

    def largest_step(self) -> list[Batch]:
        return self.second.largest_step()

    def close(self) -> None:
        self.first.close()
        self.second.close()
