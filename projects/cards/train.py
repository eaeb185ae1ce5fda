"""`wbdetr cards train`: the STN and the reader, together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...datasets.loading.loaders import EvalLoader, TrainLoader
from ...runner import Job, launched, run_job, task_settings
from ...util.errors import UserError
from .crops import Crops, open_cards
from .reader import build_reader
from .settings import ReaderConfig


def train(settings: Mapping[str, Any]) -> Path:
    config, resumed = task_settings(ReaderConfig, settings)
    if not config.data:
        raise UserError("Give --data, such as a folder from `wbdetr cards generate`.")
    with launched(config) as (device, dtype):
        table, val_table = open_cards(config.data, config.images, "train", "val")
        if config.mix:
            (other,) = open_cards(config.mix, "", "train")
            # The reader knows no classes, so their names need not agree.
            table = table.mixed_with(replace(other, classes=table.classes, labels=0 * other.labels), config.mix_share)
        training, validation, model = Crops(table), Crops(val_table, numbered_only=True), build_reader(config)
        if resumed:
            model.load_state_dict(resumed.checkpoint.model)
        loaders = TrainLoader(training, config, device), EvalLoader(validation, config, device)
        return run_job(
            Job(f"card reader, STN {config.stn}", model, *loaders, validation), config, device, dtype, resumed
        )
