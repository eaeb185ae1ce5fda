"""A run's folder: config.yaml, the logs and the checkpoints. Only the main process writes to it."""

import json
import re
import shutil
import tempfile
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
from ..util.errors import UserError
from ..util.files import new_folder, read_json, read_text, replacing, write_json, write_text
from .state import TrainState
from .trackers import Trackers, import_trackers

LOG, STEP_LOG, SETTINGS_FILE = "log.txt", "steps.jsonl", "config.yaml"
ORIGIN = ".branched_from"  # Holds the path of the checkpoint, in another folder, that the run went on from.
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


def snapshot_name(epoch: int) -> str:
    return f"checkpoint{epoch:04}.pth"


def latest_of_branch(checkpoint: Path, output_dir: Path) -> Path:
    """A command that branches off a checkpoint may be requeued. From then on it continues its own branch."""
    has_begun = (output_dir / ORIGIN).is_file() and (output_dir / LAST).is_file()
    return (
        output_dir / LAST if has_begun and read_json(output_dir / ORIGIN) == str(checkpoint.resolve()) else checkpoint
    )


@dataclass
class RunFolder:
    path: Path
    description: Checkpoint  # All that a checkpoint says about the model, apart from its weights.
    trackers: Trackers | None = None

    def save(self, name: str, weights: dict[str, Any], **fields: Any) -> None:
        """`fields` are those of `Checkpoint` that the description lacks."""
        if distributed.is_main():
            save_checkpoint(replace(self.description, model=weights, **fields), self.path / name)

    def remove(self, name: str) -> None:
        if distributed.is_main():
            (self.path / name).unlink(missing_ok=True)

    def note_metrics(self, metrics: dict[str, Any]) -> None:
        self.description = replace(self.description, metrics=metrics)

    def log_epoch(self, entry: dict[str, Any], step: int) -> None:
        self._append(LOG, entry)
        if self.trackers:
            # Of a list of metrics, the first is the headline.
            values = {name: value[0] if isinstance(value, list) else value for name, value in entry.items()}
            self.trackers.log({re.sub("^(train|test)_", r"\1/", name): value for name, value in values.items()}, step)

    def log_steps(self, means: dict[str, float], state: TrainState) -> None:
        self._append(STEP_LOG, {"step": state.step, "epoch": state.epoch, "seconds": round(state.seconds, 2), **means})
        if self.trackers:
            self.trackers.log({f"step/{name}": value for name, value in means.items()}, state.step)

    def _append(self, name: str, entry: dict[str, Any]) -> None:
        if not distributed.is_main():
            return
        try:
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {self.path / name}: {error.strerror}.") from None


@contextmanager
def open_run(
    config: RunConfig, description: Checkpoint, resumed_from: Path | None, state: TrainState
) -> Iterator[RunFolder]:
    """Claims the folder for a run that starts or continues at `state`, and holds it against other runs."""
    with ExitStack() as stack:
        run = RunFolder(Path(), description)
        if distributed.is_main():
            import_trackers(config)  # A missing extra must leave no folder behind.
            named = _named_folder(config, resumed_from)
            if config.preflight:
                run.path = Path(stack.enter_context(_scratch_near(named or Path("runs"))))
            else:
                run.path = named or new_folder("train")
                stack.enter_context(_locked(run.path))
                _begin_files(run, resumed_from, state)
                run.trackers = Trackers(config, run.path, state.step, stack)
        run.path = distributed.from_main(run.path)
        yield run


def _scratch_near(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """On the disk that the real run would write to."""
    nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
    return tempfile.TemporaryDirectory(prefix=".preflight-", dir=nearest)


def _locked(folder: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(folder / ".lock", blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is using {folder} now. Choose another --output_dir.") from None


def _begin_files(run: RunFolder, resumed_from: Path | None, state: TrainState) -> None:
    """Writes the settings, and takes over the logs and best weights of the run that is resumed."""
    shown = {name: "auto" if value is None else value for name, value in run.description.config.items()}
    write_text(run.path / SETTINGS_FILE, HEADER + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))
    if resumed_from is None:
        (run.path / ORIGIN).unlink(missing_ok=True)
    elif resumed_from.parent.resolve() != run.path.resolve():
        write_json(run.path / ORIGIN, str(resumed_from.resolve()))
    # The logs may be ahead of the checkpoint. That part will be run, and logged, again.
    for name, key, last in ((LOG, "epoch", state.epoch - 1), (STEP_LOG, "step", state.step)):
        earlier = resumed_from and resumed_from.with_name(name)
        entries = read_log(earlier) if earlier and earlier.is_file() else []
        write_text(run.path / name, "".join(json.dumps(entry) + "\n" for entry in entries if entry[key] <= last))
    if resumed_from and resumed_from.name == LAST and not (run.path / BEST).exists():
        best = resumed_from.with_name(BEST)
        with suppress(FileNotFoundError), best.open("rb") as original, replacing(run.path / BEST) as copy:
            shutil.copyfileobj(original, copy)


def _named_folder(config: RunConfig, resumed_from: Path | None) -> Path | None:
    """The folder that the launch names, if that is free for it. None asks for a new one."""
    # Only the latest checkpoint continues in place: an older snapshot would overwrite what came after it.
    own = resumed_from.parent if resumed_from and resumed_from.name == LAST else None
    if not config.output_dir:
        return own
    folder = Path(config.output_dir).expanduser()
    if own and folder.resolve() == own.resolve():
        return folder
    if any(folder.glob("checkpoint*.pth")) or (folder / BEST).exists():
        raise UserError(
            f"{folder} already holds a run. Continue it with --resume auto, or choose another --output_dir."
        )
    taken = [name for name in (SETTINGS_FILE, LOG, STEP_LOG) if (folder / name).exists()]
    if taken and not (SETTINGS_FILE in taken and read_text(folder / SETTINGS_FILE).startswith(HEADER)):
        raise UserError(f"{folder} holds a {taken[0]} that this run would overwrite. Choose another --output_dir.")
    return folder
