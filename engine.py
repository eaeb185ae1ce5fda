"""The only training loop. It knows nothing of boxes: see `util/interface.py` for what it asks of a model."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from .training.signals import StopRequest
from .training.trainer import Trainer
from .util import distributed
from .util.console import Progress
from .util.device import autocast, on_device, seed_device
from .util.errors import Interrupted
from .util.interface import EvalLoader, Evaluator, Losses, Trainable, TrainLoader
from .util.structures import Batch


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    losses: dict[str, float]  # Means over the images.
    predictions: dict[Any, Any]  # By image id, on the main process only.


def train_step(trainer: Trainer, batches: list[Batch]) -> None:
    """One update of the weights, from this process's batches and every other's."""
    model, parallel, device = trainer.model, trainer.parallel, trainer.device
    schedule, state = trainer.schedule, trainer.state
    targets = [target for batch in batches if not batch.filler for target in batch.targets]
    totals = distributed.add_up(model.count(targets))  # Losses divide by the whole step's counts.
    model.begin_step(state.step, trainer.progress())

    shares = []
    for number, batch in enumerate(on_device(batches, device), 1):
        # Dropout depends on the place in the run alone, so a resumed run has no random state to restore.
        seed_device(device, trainer.config.seed, state.step, distributed.rank(), number)
        accumulating = isinstance(parallel, DistributedDataParallel) and number < len(batches)
        with parallel.no_sync() if accumulating else nullcontext():  # type: ignore[operator]
            with record_function("forward"), autocast(device, trainer.dtype):
                raw = parallel(batch.inputs)
            with record_function("loss"):
                losses = _with_total(model.loss(raw, batch.targets, totals))
            weight = 0.0 if batch.filler else 1.0
            with record_function("backward"):
                # DDP takes the mean of what we need summed. A loss that is not finite spoils the gradient on
                # purpose, which is how every process learns to skip the step.
                losses["loss"].backward(weight * distributed.world_size() + 0 * losses["loss"].detach())
        shares.append(weight * torch.stack(list(losses.values())).detach())

    with record_function("optimiser"):
        gradient_norm = trainer.optimiser.step(schedule.rate_factor(state), schedule.warmup(state))
    logged = dict(zip(losses, torch.stack(shares).sum(0), strict=True))
    trainer.end_step(logged, gradient_norm, [image for batch in batches for image in batch.ids])


def train_one_epoch(trainer: Trainer, loader: TrainLoader) -> dict[str, float]:
    """Runs what is left of the current epoch, or of the time. Returns the epoch's means."""
    trainer.model.train()
    with closing(loader.steps(trainer.state.epoch, trainer.state.epoch_step, trainer.progress)) as steps:
        while not trainer.schedule.epoch_over(trainer.state):
            with trainer.waiting_for_data():
                batches = next(steps, None)
            if batches is None:
                trainer.skip_to_epoch_end()
            else:
                train_step(trainer, batches)
    return trainer.epoch_means()


@torch.no_grad()
def evaluate(
    model: Trainable,
    loader: EvalLoader,
    evaluator: Evaluator | None,
    device: torch.device,
    dtype: torch.dtype,
    stop: StopRequest | None = None,
) -> Evaluation:
    """Runs the model itself, never its DDP wrapper: processes may have unequal shares, or none.

    Without an evaluator, as for images that have no labels, there are no metrics.
    """
    model.eval()
    predictions: dict[Any, Any] = {}
    sums: Counter[str] = Counter()
    with Progress("Evaluating") as progress:
        for number, batch in enumerate(on_device(loader, device), 1):
            if stop and stop.requested:
                break
            with autocast(device, dtype):
                raw = model(batch.inputs)
            losses = _with_total(model.loss(raw, batch.targets))
            shares = torch.stack(list(losses.values())) * len(batch.ids) / loader.images
            sums.update(dict(zip(losses, shares.tolist(), strict=True)))
            predictions.update(zip(batch.ids, model.decode_for_scoring(raw, batch.original_sizes), strict=True))
            progress.show(number / len(loader))
    if distributed.add_up([len(predictions)])[0] < loader.images:
        raise Interrupted
    for other_predictions, other_sums in distributed.gather((predictions, sums))[1:]:
        predictions.update(other_predictions)
        sums.update(other_sums)
    metrics = evaluator.score(predictions) if evaluator and distributed.is_main() else {}
    means = {name: float(value) for name, value in sums.items()}
    return Evaluation(*distributed.from_main((metrics, means)), predictions)


def fit(trainer: Trainer, train_loader: TrainLoader, val_loader: EvalLoader, evaluator: Evaluator) -> None:
    """Trains from `trainer.state` to the end of the schedule, evaluating, logging and saving on the way."""
    model, schedule = trainer.model, trainer.schedule
    with trainer.running():
        while not schedule.finished(trainer.state):
            train_stats = train_one_epoch(trainer, train_loader)
            entry = {f"train_{name}": value for name, value in train_stats.items()}

            if schedule.evaluation_due(trainer.state, val_loader.images / train_loader.images):
                with trainer.evaluating():
                    result = evaluate(model, val_loader, evaluator, trainer.device, trainer.dtype, trainer.stop)
                trainer.end_evaluation(result.metrics, evaluator.headline)
                test_stats = result.losses | evaluator.log_entries(result.metrics)
                entry |= {f"test_{name}": value for name, value in test_stats.items()}

            trainer.end_epoch(entry)


def _with_total(losses: Losses) -> dict[str, Tensor]:
    """All that is logged: the sum, under "loss", then its terms and the notes."""
    return {"loss": torch.stack(list(losses.values())).sum(), **losses, **losses.notes}
