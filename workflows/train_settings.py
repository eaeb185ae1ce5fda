"""A detector run's settings: what it takes from `--weights`, which preset suits it, and what its data decides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..datasets.splits import refuse_crowded
from ..datasets.statistics import choose_settings
from ..datasets.table import AnnotationTable
from ..settings.config import Config, all_settings
from ..settings.data import Data, InputSize
from ..settings.resolve import combine, read_settings
from ..settings.schema import architecture_names, names_in
from ..util.checkpoint import Checkpoint
from ..util.console import say
from ..util.errors import UserError

SMALL_DATA_PRESET, FEWEST_IMAGES_FOR_THE_PAPER = "accurate", 20_000
BOOST_FOR_NEW_CLASSES = 3
OF_ITS_DATA = {*names_in(Data), "max_minutes", "vit_views"}
LEARNED_WITH = {"anchor_size", "anchors", "point_radius", *names_in(InputSize)}


def small_data_settings(flags: Mapping[str, Any]) -> Config | None:
    """What a new run with no --cfg gets if its data proves small. None where the flags ask for a certain model."""
    if flags.keys() & architecture_names(all_settings(flags.get("plugin", "")).values()):
        return None
    try:
        return combine(read_settings(SMALL_DATA_PRESET), flags)
    except UserError:  # A flag that only the paper's model reads.
        return None


def from_source(from_file: Mapping[str, Any], flags: Mapping[str, Any], source: Checkpoint) -> tuple[Config, list[str]]:
    """`--weights` passes on its model, input size and recipe, but nothing else that belongs to its data.

    Also returns the sizes that the data once chose, and that stay as they are.
    """
    learned_with = LEARNED_WITH | ({"num_queries"} if source.config.get("decoder") == "detr" else set())
    settings = {name: value for name, value in source.config.items() if name not in OF_ITS_DATA}
    settings |= {name: None for name in source.chosen if name not in learned_with}
    sizes = {name: from_file[name] for name in names_in(InputSize) if from_file.get(name) is not None}
    sizes |= {name: flags[name] for name in names_in(InputSize) & flags.keys()}
    if "image_size" in sizes and ("max_size" in source.chosen or from_file.get("max_size", ...) is None):
        settings["max_size"] = None  # It follows image_size.
    config = combine(from_file, flags, replace(source, config=settings | sizes, chosen=[]), free=["num_queries"])
    return config, sorted(names_in(InputSize).intersection(source.chosen) - sizes.keys())


def for_new_classes(config: Config, from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> Config:
    """The size that suited the source's objects gives way where the YAML asks to choose one for these."""
    auto = [name for name in names_in(InputSize) - flags.keys() if from_file.get(name, ...) is None]
    return replace(config, **dict.fromkeys(auto))  # type: ignore[arg-type]


def fit_to_data(
    config: Config, train: AnnotationTable, val: AnnotationTable, resuming: bool, trained: Checkpoint | None = None
) -> tuple[Config, list[str]]:
    """Settles the `auto` settings and the number of queries. Also returns the names of those that the data set.

    `trained` holds the weights that a new run starts from.
    """
    refuse_crowded(train, val, tile=config.tile)
    chosen = choose_settings(config, train)
    if config.is_auto("class_boost") and trained and train.names_missing_from(trained.classes):
        chosen["class_boost"] = BOOST_FOR_NEW_CLASSES
    if chosen:
        say("Chosen from the data: " + ", ".join(f"{name} {value}" for name, value in chosen.items()) + ".")
    config = replace(config, **chosen)
    crowded = max(train, val, key=lambda table: table.counts().max())
    most, example = int(crowded.counts().max()), crowded.paths[crowded.counts().argmax()]
    if most > (config.num_queries or 0):
        problem = f"{example} holds {most} objects, more than the model's {config.num_queries} queries"
        if resuming:
            raise UserError(f"{problem}. A resumed model cannot grow: start a new run from it with --weights.")
        chosen["num_queries"] = most + most // 4
        config = replace(config, **chosen)
        say(f"{problem}, so it gets {config.num_queries}.")
    return config, list(chosen)
