"""`--preflight`: a minute of the real run, to measure its memory and speed before it is started."""

import itertools
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import torch

from ..util import distributed
from ..util.checkpoint import LAST
from ..util.console import duration, say
from ..util.device import autocast, on_device
from ..util.interface import EvalLoader, TrainLoader
from ..util.structures import Batch
from .clock import Clock
from .trainer import Trainer

TRAINING_SECONDS, EVALUATION_SECONDS = 60, 5
DAY = 24 * 3600

TrainStep = Callable[[Trainer, list[Batch]], None]


class Timing(NamedTuple):
    """Of one step."""

    seconds: float
    data_wait: float


def preflight(trainer: Trainer, train_loader: TrainLoader, val_loader: EvalLoader, train_step: TrainStep) -> None:
    """Runs on every process, and prints what it measured. `trainer` must save into a folder that is thrown away."""
    schedule, start = trainer.schedule, trainer.state
    trainer.model.train()
    with trainer.running():
        for _ in range(2):  # The optimiser's state exists only from the second.
            train_step(trainer, train_loader.largest_step())
        timings = _time_usual_steps(trainer, train_loader, train_step, schedule.steps_left(start))
        trainer.save()
    timings = timings[len(timings) // 2 :]  # The first ones also start workers, compile and capture graphs.
    step_seconds = fmean(each.seconds for each in timings)
    evaluation = _evaluation_seconds(trainer, val_loader)
    waits = distributed.gather(fmean(each.data_wait for each in timings))
    peaks = distributed.gather(_peak_memory(trainer.device))
    if not distributed.is_main():
        return
    total = schedule.seconds_left(start, step_seconds, evaluation + trainer.save_seconds)
    rows = {
        "Peak memory": max(peaks)[1],
        "Speed": f"{min(train_loader.step_images, train_loader.images) / step_seconds:,.1f} images a second",
        "Wait for data": f"{max(waits) / step_seconds:.0%} of a step's {1000 * step_seconds:,.0f} ms",
        "Evaluation": f"about {duration(evaluation)}",
        "Checkpoint": f"{(trainer.folder.path / LAST).stat().st_size / 1e6:,.0f} MB in {trainer.save_seconds:.1f} s",
        "Time to finish": f"{total / DAY:.2f} days ({duration(total)})",
    }
    say(f"Preflight, from the largest batch and {len(timings):,} usual steps. Memory and wait are the worst process's.")
    say("\n".join(f"  {title:<16}{value}" for title, value in rows.items()))
    say("Nothing was kept. To train, run the same command without --preflight.")


def _time_usual_steps(trainer: Trainer, loader: TrainLoader, train_step: TrainStep, most_steps: float) -> list[Timing]:
    """For a minute, or as long as the run itself would take if that is less."""
    limit = min(TRAINING_SECONDS, 60 * (trainer.config.max_minutes or TRAINING_SECONDS))
    timings: list[Timing] = []
    with closing(_endless(loader, trainer.state.epoch, trainer.progress())) as steps:
        while len(timings) < 2 or (len(timings) < most_steps and sum(each.seconds for each in timings) < limit):
            before = trainer.state.seconds
            with trainer.waiting_for_data():
                batches = next(steps)
            train_step(trainer, batches)
            timings.append(Timing(trainer.state.seconds - before, trainer.data_wait))
    return timings


def _endless(loader: TrainLoader, first_epoch: int, progress: float) -> Generator[list[Batch], None, None]:
    for epoch in itertools.count(first_epoch):
        yield from loader.steps(epoch, 0, lambda _: progress)


@torch.no_grad()
def _evaluation_seconds(trainer: Trainer, loader: EvalLoader) -> float:
    """What the model would take over all the validation images, from a few seconds of them."""
    model, ends = trainer.model.eval(), []
    clock = Clock(0.0)
    for batch in on_device(loader, trainer.device):
        with autocast(trainer.device, trainer.dtype):
            raw = model(batch.inputs)
        model.decode_for_scoring(raw, batch.original_sizes)
        ends.append(time.perf_counter())
        if ends[-1] - ends[0] >= EVALUATION_SECONDS:
            break
    spent = clock.read()
    return spent if len(ends) < 2 else spent + (len(loader) - len(ends)) * (ends[-1] - ends[0]) / (len(ends) - 1)


def _peak_memory(device: torch.device) -> tuple[int, str]:
    """In bytes, and in words."""
    if device.type == "cuda":
        peak, total = torch.cuda.max_memory_reserved(device), torch.cuda.get_device_properties(device).total_memory
        return peak, f"{peak / 2**30:.1f} GiB of the GPU's {total / 2**30:.1f}"
    if device.type == "mps":
        peak = torch.mps.driver_allocated_memory()
    elif sys.platform == "win32":
        return 0, "not measured on a CPU under Windows"
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, f"{peak / 2**30:.1f} GiB, without the loader's workers"
