"""The jobs that the speed benchmarks time, for us and for transformers' DETR-R50. Weights are random on both sides."""

import random
from collections.abc import Callable
from pathlib import Path

import harness  # noqa: F401
import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.flop_counter import FlopCounterMode

from wbdetr import Config, accelerate, build_model
from wbdetr.inference.predictor import Predictor
from wbdetr.training.optimiser import Optimiser
from wbdetr.util.checkpoint import Checkpoint
from wbdetr.util.device import autocast, pick_dtype, tune_process
from wbdetr.util.structures import Category, ImageBatch, Instances, Size

Work = Callable[[], object]
CLASSES, OBJECTS = 91, 7


def write_photo(path: Path, size: Size, seed: int = 0) -> Path:
    """Blurred noise, which as a JPEG is about as large as a COCO photo of its size."""
    pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(0.8)).save(path, quality=95)
    return path


def gmacs(model: torch.nn.Module, size: Size) -> float:
    """Billions of multiply-adds in the matrix products of one image."""
    with FlopCounterMode(display=False) as counter:
        model.eval()(ImageBatch.of([torch.zeros(*size, 3, dtype=torch.uint8)]))
    return counter.get_total_flops() / 2e9


def _fractions() -> torch.Tensor:
    """[OBJECTS, 4], centre and size."""
    return torch.tensor([[random.uniform(0.3, 0.7)] * 2 + [random.uniform(0.05, 0.5)] * 2 for _ in range(OBJECTS)])


def our_prediction(config: Config, photo: Path) -> Work:
    """From the JPEG file to boxes."""
    tune_process()
    classes = [Category(number, str(number)) for number in range(CLASSES)]
    predictor = Predictor(Checkpoint(build_model(config, CLASSES).state_dict(), config.stored(), classes), config)
    return lambda: predictor.predict(photo)


def our_step(config: Config, batch: int, size: Size) -> Work:
    """Forward, matching, loss after every layer, backward, clipping and AdamW, with all the recipe's dropout."""
    tune_process()
    device = torch.device(config.device)
    dtype, model = pick_dtype(config.precision, device), build_model(config, CLASSES).to(device)
    accelerate(model, config)
    optimiser = Optimiser(model, config, dtype)
    # One image is a little narrower, so that the masks are timed too.
    images = ImageBatch.of(
        [torch.randint(256, (size[0], size[1] - 8 * (i == 1), 3), dtype=torch.uint8) for i in range(batch)]
    )
    images = images.pin_memory() if device.type == "cuda" else images  # As the loader hands them over.
    centre, side = (_fractions() * torch.tensor(size[::-1] * 2)).split(2, dim=1)
    targets = [Instances(torch.cat([centre - side / 2, centre + side / 2], dim=1), torch.arange(OBJECTS))] * batch

    def step() -> None:
        with autocast(device, dtype):
            raw = model(images.to(device))
        torch.stack(list(model.loss(raw, targets).values())).sum().backward()
        optimiser.step(1.0)

    return step


def _peer(device: str) -> torch.nn.Module:
    """facebook/detr-resnet-50's architecture, built without the network, with its layers frozen as DETR does."""
    from transformers import DetrConfig, DetrForObjectDetection

    model = DetrForObjectDetection(DetrConfig(num_labels=CLASSES))
    for name, parameter in model.named_parameters():
        if "backbone" in name:
            parameter.requires_grad_(any(f"layer{stage}" in name for stage in (2, 3, 4)))
    return model.to(device)


def peer_prediction(config: Config, photo: Path) -> Work:
    from transformers import DetrImageProcessor

    device = torch.device(config.device)
    dtype, model = pick_dtype(config.precision, device), _peer(config.device).eval()
    processor = DetrImageProcessor(size={"shortest_edge": config.image_size, "longest_edge": config.max_size})

    @torch.inference_mode()
    def predict() -> object:
        image = Image.open(photo).convert("RGB")
        with autocast(device, dtype):
            outputs = model(**processor(images=image, return_tensors="pt").to(device))
        return processor.post_process_object_detection(outputs, target_sizes=[image.size[::-1]])

    return predict


def peer_step(config: Config, batch: int, size: Size) -> Work:
    """As it ships: the loss after the last layer only, and no dropout inside attention or the FFNs."""
    device = torch.device(config.device)
    dtype, model = pick_dtype(config.precision, device), _peer(config.device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    pixels = torch.randn(batch, 3, *size, pin_memory=device.type == "cuda")
    labels = [{"class_labels": torch.arange(OBJECTS, device=device), "boxes": _fractions().to(device)}] * batch

    def step() -> None:
        with autocast(device, dtype):
            loss = model(pixel_values=pixels.to(device, non_blocking=True), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step
