"""`wbdetr segment train`: from photos and masks to an adapter."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...datasets.formats.checking import held_out
from ...datasets.loading.loaders import EvalLoader, TrainLoader
from ...runner import Job, launched, run_job, task_settings
from ...util import distributed
from ...util.checkpoint import load_checkpoint, locate, save_checkpoint
from ...util.console import Progress, say
from ...util.device import autocast
from ...util.errors import UserError
from ...util.structures import ImageBatch
from .data import Photo, Prompted, input_size, open_photos
from .model import Sam, load_sam
from .settings import AdapterConfig

ADAPTER = "adapter.safetensors"
DESCRIPTION = ("base", "rank", "targets")


def train(settings: Mapping[str, Any]) -> Path:
    """Returns the adapter's path."""
    if os.path.isdir(base := os.path.expanduser(settings.get("base", ""))):
        settings = {**settings, "base": os.path.abspath(base)}
    config, resumed = task_settings(AdapterConfig, settings)
    with launched(config) as (device, dtype):
        train_photos, val_photos = _split(open_photos(config.data, config.images), config)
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
        job = Job(
            title, model, TrainLoader(training, config, device), EvalLoader(validation, config, device), validation
        )
        folder = run_job(job, config, device, dtype, resumed)
        if distributed.is_main():
            best = load_checkpoint(locate(folder), AdapterConfig.KIND)
            description = {name: best.config[name] for name in DESCRIPTION}  # A file for sharing names no data.
            save_checkpoint(replace(best, config=description), folder / ADAPTER)
            say(f"The adapter is {folder / ADAPTER}")
    return folder / ADAPTER


def _split(splits: dict[str, list[Photo]], config: AdapterConfig) -> tuple[list[Photo], list[Photo]]:
    """A test split is never touched."""
    photos = splits.get("train", []) + splits.get("", [])
    if len(photos) < (2 if config.val_share and "val" not in splits else 1):
        raise UserError(f"{config.data} has {len(photos)} training photos with masks, which is too few.")
    if "val" in splits:
        return photos, splits["val"]
    if not config.val_share:
        say("Nothing is held out, so the scores are those of the training photos.")
        return photos, photos
    is_val = held_out([photo.path for photo in photos], min(config.val_share, 1 - 1 / len(photos)))
    say(f"The data has no val split, so {is_val.sum():,} of {len(photos):,} photos are held out, by name.")
    return [photos[i] for i in np.flatnonzero(~is_val)], [photos[i] for i in np.flatnonzero(is_val)]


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
