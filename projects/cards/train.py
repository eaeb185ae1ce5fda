"""`wbdetr cards train`: the STN and the reader, together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...datasets.dataset import SavedSplit
from ...datasets.formats.discover import announce, on_main
from ...datasets.holdout import Earlier, with_val
from ...datasets.loading.loaders import EvalLoader, TrainLoader
from ...datasets.splits import not_scored
from ...runner import Job, Resumed, launched, run_job, task_settings
from ...util.errors import UserError
from .crops import Crops, open_cards
from .reader import build_reader
from .settings import ReaderConfig


def train(settings: Mapping[str, Any]) -> Path:
    config, resumed = task_settings(ReaderConfig, settings)
    if not config.data:
        raise UserError("Give --data, such as a folder from `wbdetr cards generate`.")
    with launched(config) as (device, dtype):
        training, validation, split = on_main(lambda: _training_data(config, resumed))
        model = build_reader(config)
        if resumed:
            model.load_state_dict(resumed.checkpoint.model)
        loaders = TrainLoader(training, config, device), EvalLoader(validation, config, device)
        job = Job(f"card reader, STN {config.stn}", model, *loaders, validation, split=split)
        return run_job(job, config, device, dtype, resumed)


def _training_data(config: ReaderConfig, resumed: Resumed | None) -> tuple[Crops, Crops, SavedSplit]:
    earlier = Earlier(resumed.checkpoint.split, config.data, resumed=True) if resumed else None
    dataset = announce(with_val(open_cards(config.data, config.images), earlier))
    train, val = dataset.split("train", every_image=False), dataset.split("val")
    if config.mix:
        other = not_scored(announce(open_cards(config.mix)), dataset)
        # The reader knows no classes, so their names need not agree.
        train = train.mixed_with(replace(other, classes=train.classes, labels=0 * other.labels), config.mix_share)
    return Crops(train), Crops(val, numbered_only=True), dataset.automatic_split
