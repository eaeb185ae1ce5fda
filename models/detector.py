"""What training, evaluation and prediction ask of any detector, beyond the engine's interface."""

from collections.abc import Callable

from ..settings.config import Config
from ..util.errors import UserError
from ..util.interface import Trainable, TrainLoader

# For settings left at `auto` when there is no data to choose them from.
DEFAULT_QUERIES, DEFAULT_OBJECT_SIDE = 100, 32.0

LoaderFactory = Callable[[Config, int | None], TrainLoader]  # From settings, for the first so many images or for all.


class Detector(Trainable):
    """Takes an `ImageBatch` and `Instances` in its pixels, and decodes to `Instances`, best first."""

    title = "a plugin's"
    queries: int  # The most objects that it finds in an image.
    # The parameters that have a row for each class, and how many such blocks of rows each holds.
    class_head: tuple[str, int] = ("class_head", 1)

    def load_pretrained(self, source: str) -> None:
        """Starts from the weights that the `pretrained` setting names."""
        raise UserError(f"{self.title} takes no --pretrained. To start from a model, use --weights.")

    def train_loader(self, config: Config, make_loader: LoaderFactory) -> TrainLoader:
        """A model whose recipe has several stages joins their loaders here."""
        return make_loader(config, None)

    def warning_from_scratch(self, config: Config, steps: float) -> str:
        """Why a run of at most this many steps from random weights would disappoint, if it would."""
        return ""
