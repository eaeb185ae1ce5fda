"""Picks the command, and turns a user's mistake into a message and an exit code."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..util.errors import Interrupted, UserError, suggestion
from . import train

COMMANDS = {
    "predict": "find objects in images, folders and video",
    "export": "write a model as ONNX or safetensors",
    "inspect": "count and check a dataset, and draw samples of it",
    "convert": "write a dataset in the COCO layout",
    "report": "compare runs on one HTML page",
    "audit": "rank the labels that are most likely wrong",
    "suggest": "pick the photos that are most worth labelling next",
    "demo": "try a model in the browser",
    "shapes": "generate a small dataset of shapes",
    "wheat": "pretrain Wheatlo, and score and submit for Global Wheat",
    "cards": "find, straighten and read cards",
    "segment": "turn boxes into masks with SAM, and adapt it with LoRA",
}
MISTAKE, STOPPED, PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class name that the console cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not argv or argv[0].startswith("-"):
            listing = "".join(f"  {name:<9}{summary}\n" for name, summary in COMMANDS.items())
            return train.run(argv, f"Other commands, each with its own --help:\n{listing}")
        if "=" in argv[0]:
            raise UserError(f"{argv[0]}: flags are written --name value. See wbdetr --help.")
        if argv[0] not in COMMANDS:
            hint = suggestion(argv[0], COMMANDS) or " Training and --eval take no command word."
            raise UserError(f"{argv[0]} is not a command.{hint}")
        return import_module(f".{argv[0]}", __package__).run(argv[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return MISTAKE
    except BrokenPipeError:  # As after `| head`. Python would fail once more, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: {error.filename}: {error.strerror}.", file=sys.stderr)
        return MISTAKE
    except (Interrupted, KeyboardInterrupt):
        return STOPPED
