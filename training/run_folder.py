"""A run's folder: config.yaml, log.txt and the checkpoints. Only the main process writes to it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import yaml

from ..settings.run import RunConfig
from ..util import distributed
from ..util.checkpoint import BEST, LAST, Checkpoint, save_checkpoint
from ..util.errors import UserError, import_extra
from ..util.files import new_folder, read_text, replacing, write_text

LOG, SETTINGS_FILE = "log.txt", "config.yaml"
HEADER = "# The settings of this run. Give this file to --cfg to repeat it.\n"


def read_log(path: Path) -> list[dict[str, Any]]:
    """The entries of a log.txt, ours or DETR's. A last line that a crash cut short is left out."""
    lines = [line for line in read_text(path).splitlines() if line.strip()]
    if lines and lines[-1].startswith("{") and not lines[-1].rstrip().endswith("}"):
        lines.pop()
    try:
        entries = [json.loads(line) for line in lines]
    except json.JSONDecodeError:
        entries = [None]
    if not all(isinstance(entry, dict) and "epoch" in entry for entry in entries):
        raise UserError(f"{path} is not a training log, which has one JSON object with an epoch on each line.")
    return entries


@dataclass
class RunFolder:
    path: Path
    description: Checkpoint  # All that a checkpoint says about the model, apart from its weights.
    board: Any = None

    def save(self, name: str, weights: dict[str, Any], training: dict[str, Any] | None = None) -> None:
        if distributed.is_main():
            save_checkpoint(replace(self.description, model=weights, training=training), self.path / name)

    def note_metrics(self, metrics: dict[str, Any]) -> None:
        self.description = replace(self.description, metrics=metrics)

    def log(self, entry: dict[str, Any]) -> None:
        if not distributed.is_main():
            return
        try:
            with (self.path / LOG).open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {self.path / LOG}: {error.strerror}.") from None
        for name, value in entry.items() if self.board else ():
            # Of a list of metrics, the first is the headline.
            self.board.add_scalar(
                name.replace("_", "/", 1), value[0] if isinstance(value, list) else value, entry["epoch"]
            )


@contextmanager
def open_run(config: RunConfig, description: Checkpoint, resumed_from: Path | None, epoch: int) -> Iterator[RunFolder]:
    """Claims the folder for a run that starts or continues at `epoch`, and holds it against other runs."""
    with ExitStack() as stack:
        run = RunFolder(Path(), description)
        if distributed.is_main():
            run.path = _choose_folder(config, resumed_from)
            try:
                stack.enter_context(filelock.FileLock(run.path / ".lock", blocking=False))
            except filelock.Timeout:
                raise UserError(f"Another run is using {run.path} now. Choose another --output_dir.") from None
            shown = {name: "auto" if value is None else value for name, value in description.config.items()}
            write_text(run.path / SETTINGS_FILE, HEADER + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))
            # The log may be ahead of the checkpoint. Those epochs will be run, and logged, again.
            earlier = resumed_from and resumed_from.with_name(LOG)
            entries = read_log(earlier) if earlier and earlier.is_file() else []
            write_text(run.path / LOG, "".join(json.dumps(entry) + "\n" for entry in entries if entry["epoch"] < epoch))
            if resumed_from and resumed_from.name == LAST and not (run.path / BEST).exists():
                with (
                    suppress(FileNotFoundError),
                    resumed_from.with_name(BEST).open("rb") as best,
                    replacing(run.path / BEST) as copy,
                ):
                    shutil.copyfileobj(best, copy)
            if config.tensorboard:
                writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
                run.board = stack.enter_context(writer(str(run.path), purge_step=epoch))
        run.path = distributed.from_main(run.path)
        yield run


def _choose_folder(config: RunConfig, resumed_from: Path | None) -> Path:
    # Only the latest checkpoint continues in place: an older snapshot would overwrite what came after it.
    own = resumed_from.parent if resumed_from and resumed_from.name == LAST else None
    if not config.output_dir:
        return own or new_folder("train")
    folder = Path(config.output_dir).expanduser()
    if own and folder.resolve() == own.resolve():
        return folder
    settings, log = folder / SETTINGS_FILE, folder / LOG
    ours = settings.is_file() and read_text(settings).startswith(HEADER)
    if any(folder.glob("checkpoint*.pth")) or (folder / BEST).exists():
        raise UserError(
            f"{folder} already holds a run. Continue it with --resume auto, or choose another --output_dir."
        )
    if not ours and (settings.exists() or log.exists()):
        raise UserError(f"{folder} holds a {SETTINGS_FILE} or {LOG} that this run would overwrite. Choose another.")
    return folder
