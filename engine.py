"""The only training loop. It knows nothing of boxes: see `util/interface.py` for what it asks of a model."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from .training.metric_logger import MetricLogger
from .training.signals import StopRequest
from .training.training import Training
from .util import distributed
from .util.checkpoint import BEST, LAST
from .util.console import Progress, duration, say
from .util.device import autocast, on_device, seed_device
from .util.errors import Interrupted
from .util.interface import EvalLoader, Evaluator, Trainable, TrainLoader
from .util.structures import Batch


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    losses: dict[str, float]  # Means over the images.
    predictions: dict[Any, Any]  # By image id, on the main process only.


def accumulate_gradients(training: Training, batches: list[Batch], totals: list[float]) -> dict[str, torch.Tensor]:
    """Runs this process's batches of one step, forward and backward. Returns its share of each logged value."""
    model, parallel = training.model, training.parallel
    logged, names = [], []
    for number, batch in enumerate(on_device(batches, training.device), 1):
        # Dropout depends on the place in the run alone, so a resumed run has no random state to restore.
        seed_device(training.device, training.config.seed, training.state.step, distributed.rank(), number)
        hold_back = isinstance(parallel, DistributedDataParallel) and number < len(batches)
        with parallel.no_sync() if hold_back else nullcontext():  # type: ignore[operator]
            with record_function("forward"), autocast(training.device, training.dtype):
                raw = parallel(batch.inputs)
            with record_function("loss"):
                losses = model.loss(raw, batch.targets, totals)
                total = torch.stack(list(losses.values())).sum()
            weight = 0.0 if batch.filler else 1.0
            with record_function("backward"):
                # DDP takes the mean of what we need summed. A loss that is not finite spoils the gradient on
                # purpose, which is how every process learns to skip the step.
                total.backward(weight * distributed.world_size() + 0 * total.detach())
        values = {"loss": total, **losses, **losses.notes}
        names = list(values)
        logged.append(weight * torch.stack(list(values.values())).detach())
    return dict(zip(names, torch.stack(logged).sum(0), strict=True))


def train_one_epoch(training: Training, loader: TrainLoader, progress: Progress) -> dict[str, float]:
    """Runs what is left of the current epoch, or of the time. Returns the epoch's means."""
    model, state, schedule = training.model, training.state, training.schedule
    model.train()
    metric_logger = MetricLogger(state)
    steps = loader.steps(state.epoch, state.epoch_step, lambda step: schedule.progress(state, step))
    with closing(steps):
        while not schedule.epoch_over(state):
            with record_function("data"):
                batches = next(steps, None)
            if batches is None:
                state.epoch_step = schedule.steps_per_epoch
                break
            targets = [target for batch in batches if not batch.filler for target in batch.targets]
            totals = training.agree(model.count(targets))
            model.begin_step(state.step, schedule.progress(state))
            logged = accumulate_gradients(training, batches, totals)
            rate = schedule.rate_factor(state)
            with record_function("optimiser"):
                norm = training.optimiser.step(rate)
            metric_logger.add(
                logged, norm, rate * training.config.lr, [image for batch in batches for image in batch.ids]
            )
            state.step += 1
            state.epoch_step += 1
            training.after_step(progress, metric_logger)
            if training.stopping or training.save_due:
                metric_logger.settle()
                training.save(LAST)
            if training.stopping:
                raise Interrupted
    metric_logger.settle()
    return metric_logger.means()


@torch.no_grad()
def evaluate(
    model: Trainable,
    loader: EvalLoader,
    evaluator: Evaluator,
    device: torch.device,
    dtype: torch.dtype,
    stop: StopRequest | None = None,
) -> Evaluation:
    """Scores the model itself, never its DDP wrapper: processes may have unequal shares, or none."""
    model.eval()
    predictions: dict[Any, Any] = {}
    sums: Counter[str] = Counter()
    with Progress("Evaluating") as progress:
        for number, batch in enumerate(on_device(loader, device), 1):
            if stop and stop.requested:
                break
            with autocast(device, dtype):
                raw = model(batch.inputs)
            losses = model.loss(raw, batch.targets)
            values = {"loss": torch.stack(list(losses.values())).sum(), **losses, **losses.notes}
            shares = torch.stack(list(values.values())) * len(batch.ids) / loader.images
            sums.update(dict(zip(values, shares.tolist(), strict=True)))
            predictions.update(zip(batch.ids, model.decode_for_scoring(raw, batch.original_sizes), strict=True))
            progress.show(number / len(loader))
    if distributed.add_up([len(predictions)])[0] < loader.images:
        raise Interrupted
    for other_predictions, other_sums in distributed.gather((predictions, sums))[1:]:
        predictions.update(other_predictions)
        sums.update(other_sums)
    metrics = evaluator.score(predictions) if distributed.is_main() else {}
    means = {name: float(value) for name, value in sums.items()}
    return Evaluation(*distributed.from_main((metrics, means)), predictions)


def fit(training: Training, train_loader: TrainLoader, val_loader: EvalLoader, evaluator: Evaluator) -> None:
    """Trains from `training.state` to the end of the schedule, evaluating, logging and saving on the way."""
    state, schedule = training.state, training.schedule
    with training, Progress("Training", schedule.progress(state)) as progress:
        while not schedule.finished(state):
            entry = {f"train_{name}": mean for name, mean in train_one_epoch(training, train_loader, progress).items()}
            if schedule.evaluation_due(state, val_loader.images / train_loader.images):
                entry |= _validate(training, val_loader, evaluator)
            size = sum(parameter.numel() for parameter in training.optimiser.parameters)
            training.run.log(entry | {"epoch": state.epoch, "n_parameters": size, "seconds": round(state.seconds, 2)})
            training.close_epoch()
    if schedule.out_of_patience(state):
        say(f"Stopped early: no better {evaluator.headline} in {state.evaluations_since_best} evaluations.")


def _validate(training: Training, loader: EvalLoader, evaluator: Evaluator) -> dict[str, Any]:
    """Evaluates, keeps the best weights, and returns what to log."""
    state = training.state
    training.save(LAST)  # First, so that an evaluation that fails or is stopped costs no training.
    distributed.share_buffers(training.model)
    with training.timing_evaluation():
        result = evaluate(training.model, loader, evaluator, training.device, training.dtype, training.stop)
    training.run.note_metrics(result.metrics)
    score = result.metrics[evaluator.headline]
    improved = state.best is None or score > state.best
    state.evaluations_since_best = 0 if improved else state.evaluations_since_best + 1
    if improved or score == state.best:  # Of equals, the one that trained longer.
        state.best = score
        training.run.save(BEST, training.model.weights())
    loss = state.sums.get("loss", 0) / max(1, state.good_steps)
    scores = f"{evaluator.headline} {100 * score:.1f}  best {100 * (state.best or 0):.1f}"
    say(f"Epoch {state.epoch}  {duration(state.seconds)}  loss {loss:.3f}  {scores}")
    return {f"test_{name}": value for name, value in (result.losses | evaluator.log_entries(result.metrics)).items()}
