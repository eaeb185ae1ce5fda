"""`wbdetr segment train`: from photos and masks to an adapter."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...datasets.dataset import Dataset
from ...datasets.formats.discover import announce, on_main
from ...datasets.holdout import Earlier, with_val
from ...datasets.loading.loaders import EvalLoader, TrainLoader
from ...runner import Job, Resumed, launched, run_job, task_settings
from ...util import distributed
from ...util.checkpoint import load_checkpoint, locate, save_checkpoint
from ...util.console import Progress, say
from ...util.device import autocast
from ...util.errors import UserError
from ...util.structures import ImageBatch
from .data import open_masks, photos_in
from .model import Sam, load_sam
from .samples import Prompted, input_size
from .settings import AdapterConfig

ADAPTER = "adapter.safetensors"
DESCRIPTION = ("base", "rank", "targets")


def train(settings: Mapping[str, Any]) -> Path:
    """Returns the adapter's path."""
    typed_base = {"base": _portable(settings["base"])} if "base" in settings else {}
    config, resumed = task_settings(AdapterConfig, {**settings, **typed_base})
    config = replace(config, base=_portable(config.base))  # It may have come from a YAML file.
    with launched(config) as (device, dtype):
        dataset = on_main(lambda: _split(config, resumed))
        train_photos = photos_in(dataset.split("train"))
        val_photos = photos_in(dataset.split("val")) if dataset.has("val") else train_photos
        model = Sam(load_sam(config.base), dtype, config.rank, config.targets, config.grad_checkpoint).to(device)
        if resumed:
            model.load_adapter(resumed.checkpoint.model)
        training = Prompted(train_photos, model.side, config.box_jitter, config.augment)
        validation = Prompted(val_photos, model.side)
        if config.targets == "decoder":
            training.embeddings = _embed_once(model, training, device, dtype)
            same = val_photos is train_photos
            validation.embeddings = training.embeddings if same else _embed_once(model, validation, device, dtype)
        title = f"SAM with LoRA of rank {config.rank} ({sum(map(torch.numel, model.weights().values())):,} to train)"
        loaders = TrainLoader(training, config, device), EvalLoader(validation, config, device)
        job = Job(title, model, *loaders, validation, split=dataset.automatic_split)
        folder = run_job(job, config, device, dtype, resumed)
        if distributed.is_main() and not config.preflight:
            best = load_checkpoint(locate(folder), AdapterConfig.KIND)
            description = {name: best.config[name] for name in DESCRIPTION}  # A file for sharing names no data.
            save_checkpoint(replace(best, config=description), folder / ADAPTER)
            say(f"The adapter is {folder / ADAPTER}")
    return folder / ADAPTER


def _portable(base: str) -> str:
    """A folder as an absolute path, and a hub name as it is."""
    return os.path.abspath(folder) if os.path.isdir(folder := os.path.expanduser(base)) else base


def _split(config: AdapterConfig, resumed: Resumed | None) -> Dataset:
    """With a val split, unless `val_share` is 0. A test split is never touched."""
    dataset = open_masks(config.data, config.images)
    if config.val_share:
        earlier = Earlier(resumed.checkpoint.split, config.data, resumed=True) if resumed else None
        dataset = with_val(dataset, earlier, config.val_share)
        if not dataset.has("val"):
            raise UserError(f"{config.data} has too few photos with masks to hold one out. Add --val_share 0.")
    elif not dataset.has("val"):
        dataset = replace(dataset, notes=["Nothing is held out, so the scores are those of the training photos."])
    return announce(dataset)


@torch.no_grad()
def _embed_once(model: Sam, samples: Prompted, device: torch.device, dtype: torch.dtype) -> np.ndarray:
    """Every photo's embedding. They lie in a temporary file, at 2 MB each, so memory need not hold them."""
    settings = model.sam.config.prompt_encoder_config
    shape = len(samples), settings.hidden_size, settings.image_embedding_size, settings.image_embedding_size
    with tempfile.TemporaryFile() as file, Progress("Embedding") as progress, autocast(device, dtype):
        embeddings = np.memmap(file, np.float16, "w+", shape=shape)
        for number, photo in enumerate(samples.photos):
            images = ImageBatch.of([samples.pixels(photo, input_size(photo.size, model.side))])
            embeddings[number] = model.embed(images.to(device))[0].cpu().numpy()
            progress.show(number / len(samples))
    return embeddings
