"""How much of prediction is spent outside the model, through the command and the API, and whether memory stays flat."""

import contextlib
import io
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import median_seconds, peak_gigabytes, print_table
from large_data import link_photos

import wbdetr
from wbdetr.commands.dispatch import main
from wbdetr.settings.resolve import read_settings
from wbdetr.util.checkpoint import Checkpoint, save_checkpoint
from wbdetr.util.device import tune_process
from wbdetr.util.structures import Category

PHOTOS, BOXES = 200, 10
MODELS = {"config": {}, "quick": {"image_size": 256, "max_size": 256, "num_queries": 60, "anchor_size": 32}}


def write_weights(preset: str, path: Path, photo: Path) -> None:
    """Random weights, with a threshold that leaves a usual number of boxes to draw."""
    config, classes = wbdetr.Config(**read_settings(preset) | MODELS[preset]), [Category(1, "thing")]
    checkpoint = Checkpoint(wbdetr.build_model(config, 1).state_dict(), config.stored(), classes)
    save_checkpoint(checkpoint, path)
    checkpoint.metrics["threshold"] = wbdetr.load(path).predict(photo, threshold=0).scores[BOXES - 1].item()
    save_checkpoint(checkpoint, path)


def command(weights: Path, photos: Path) -> float:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        assert main(["predict", "--weights", str(weights), "--output_dir", out, str(photos)]) == 0
    return peak_gigabytes()


def shares(weights: Path, photos: Path) -> list[str]:
    """The model's own time comes from a run with nothing else going on, so threads that slow it count against us."""
    loading = median_seconds(lambda: wbdetr.load(weights), 1)
    detector, files = wbdetr.load(weights), sorted(photos.iterdir())
    (pixels,) = detector.prepare(files[0]).tiles
    batch = [pixels] * min(16, detector.network.batch_size(pixels.shape[:2]))
    model = (
        median_seconds(lambda: detector.network.detect(batch, [(1, 1)] * len(batch)), 20, warmups=5)
        * PHOTOS
        / len(batch)
    )
    totals = [
        median_seconds(lambda: detector.predict(files), 1, warmups=0),
        median_seconds(lambda: command(weights, photos), 1, warmups=0) - loading,
    ]
    return [
        f"{1000 * model / PHOTOS:.1f}",
        *(f"{1000 * each / PHOTOS:.1f} ({1 - model / each:.0%})" for each in totals),
    ]


if __name__ == "__main__":
    tune_process()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        for count in (PHOTOS, 10 * PHOTOS):
            link_photos(folder / str(count), [f"{number}.jpg" for number in range(count)])
        for name in MODELS:
            write_weights(name, folder / f"{name}.pth", folder / f"{PHOTOS}/0.jpg")
            rows.append([name, *shares(folder / f"{name}.pth", folder / str(PHOTOS))])
        print_table(["Milliseconds a photo (share outside the model)", "Model alone", "API", "Command"], rows)
        for count in (PHOTOS, 10 * PHOTOS):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                memory = pool.submit(command, folder / "quick.pth", folder / str(count)).result()
            print(f"The command's peak memory on {count:,} photos, with quick: {memory:.2f} GB")
