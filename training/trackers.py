"""Sends what a run logs to TensorBoard, Weights & Biases or MLflow. Each is an extra, with its usage reports off."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..settings.run import RunConfig
from ..util.console import warn
from ..util.errors import UserError, import_extra
from ..util.files import read_text, write_text

Log = Callable[[dict[str, float], int], object]  # Takes values by name, and the step.
MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb", "mlflow": "mlflow"}
NO_USAGE_REPORTS = {"wandb": {"WANDB_ERROR_REPORTING": "false"}, "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"}}


def import_trackers(config: RunConfig) -> dict[str, Any]:
    """The libraries that the settings ask for."""
    asked = [name for name in MODULES if getattr(config, name)]
    for name in asked:
        os.environ.update(NO_USAGE_REPORTS.get(name, {}))
    return {name: import_extra(MODULES[name], name) for name in asked}


class Trackers:
    """Once a run has begun, a tracker that fails costs a warning and never the run."""

    def __init__(self, config: RunConfig, folder: Path, step: int, exits: ExitStack) -> None:
        """`step` is where this launch begins. The trackers stay open until `exits` closes."""
        self._logs: dict[str, Log] = {}
        for name, library in import_trackers(config).items():
            try:
                self._logs[name] = exits.enter_context(OPENERS[name](library, config, folder, step))
            except Exception as error:  # Each library has its own, for a login, a server or a store.
                if step == 0:
                    raise UserError(f"--{name} cannot start: {error}") from None
                warn(f"--{name} cannot start, so this launch goes on without it: {error}")

    def log(self, values: dict[str, float], step: int) -> None:
        for name, log in list(self._logs.items()):
            try:
                log(values, step)
            except Exception as error:
                warn(f"--{name} failed, so this launch goes on without it: {error}")
                del self._logs[name]


@contextmanager
def _tensorboard(tensorboard: Any, config: RunConfig, folder: Path, step: int) -> Iterator[Log]:
    with tensorboard.SummaryWriter(str(folder), purge_step=step + 1) as writer:  # Later steps will be run again.
        yield lambda values, step: [writer.add_scalar(name, value, step) for name, value in values.items()]


@contextmanager
def _wandb(wandb: Any, config: RunConfig, folder: Path, step: int) -> Iterator[Log]:
    id_file = folder / ".wandb_id"  # So that a resumed run continues its curves.
    if not id_file.is_file():
        write_text(id_file, uuid.uuid4().hex)
    project, name = os.environ.get("WANDB_PROJECT", "wbdetr"), os.environ.get("WANDB_NAME", folder.resolve().name)
    run = wandb.init(
        project=project, name=name, id=read_text(id_file), resume="allow", dir=folder, config=config.portable()
    )
    with run:
        run.define_metric("*", step_metric="global_step")  # Its own step cannot go back, as ours does after a crash.
        yield lambda values, step: run.log(values | {"global_step": step})


@contextmanager
def _mlflow(mlflow: Any, config: RunConfig, folder: Path, step: int) -> Iterator[Log]:
    id_file = folder / ".mlflow_id"
    earlier = read_text(id_file) if step and id_file.is_file() else None
    with mlflow.start_run(earlier, run_name=folder.resolve().name, nested=bool(mlflow.active_run())) as run:
        if not earlier:  # MLflow's parameters cannot change.
            write_text(id_file, run.info.run_id)
            mlflow.log_params(config.portable())
        try:
            yield lambda values, step: mlflow.log_metrics(values, step, synchronous=False)
        finally:
            mlflow.flush_async_logging()


OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
