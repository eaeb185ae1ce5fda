"""Argument parsing that all commands share. Light to import, so that `--help` answers at once."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from ..settings.config import Config, all_settings
from ..settings.resolve import ALIASES, REFUSED, checked
from ..settings.schema import choices_of, names_in, settings_of
from ..util.errors import UserError, suggestion

SETTINGS = all_settings()


class Parser(argparse.ArgumentParser):
    """Reports mistakes as `UserError`, and suggests the nearest flag."""

    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        name = f"wbdetr {command}".strip()
        super().__init__(name, description=description, allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        flags = [flag for action in self._actions for flag in action.option_strings]
        for before, word in pairwise(["", *(argv[: argv.index("--")] if "--" in argv else argv)]):
            flag, equals, _ = word.partition("=")
            if equals and flag.isidentifier() and not before.startswith("--") and not Path(word).exists():
                raise UserError(f"{word}: flags are written --name value.{suggestion(f'--{flag}', flags)}")
            if flag.startswith("--") and flag not in flags:
                if flag[2:] in REFUSED:
                    raise UserError(f"{flag} is not supported: {REFUSED[flag[2:]]}.")
                raise UserError(f"{flag} is not a flag of {self.prog}.{suggestion(flag, flags)}")
        args = self.parse_args(argv)
        # The flags are sound, so the command will run, and may now wait for torch.
        from ..util.device import tune_process

        tune_process()
        return args

    def add_settings(self, title: str, settings: Iterable[Field[Any]]) -> None:
        """A flag for each setting. One that is not typed stays out of the result, and so overrides nothing."""
        group = self.add_argument_group(title)
        for spec in settings:
            names = [f"--{alias}" for alias, name in ALIASES.items() if name == spec.name] + [f"--{spec.name}"]
            default = "" if spec.default in (None, "") or spec.default is False else f" (default: {spec.default})"
            shape: dict[str, Any] = {
                "metavar": "|".join(choices_of(spec)) or ("TEXT" if spec.type in (str, str | None) else "N")
            }
            if spec.type is bool:
                shape = {"nargs": "?", "const": True, "metavar": "false"}
            group.add_argument(
                *names, dest=spec.name, default=argparse.SUPPRESS, help=spec.metadata["help"] + default, **shape
            )

    def add_named_settings(self, title: str, *names: str) -> None:
        self.add_settings(title, [SETTINGS[name] for name in names])

    def add_data(self) -> None:
        self.add_argument("--data", "--coco_path", required=True, help=SETTINGS["coco_path"].metadata["help"])
        self.add_argument("--images", default="", help=SETTINGS["images"].metadata["help"])

    def add_threshold(self) -> None:
        def fraction(text: str) -> float:
            if not 0 <= float(text) <= 1:
                raise UserError(f"--threshold must be between 0 and 1, not {text}.")
            return float(text)

        self.add_argument(
            "--threshold", type=fraction, help="least score to keep (default: the best F1's on validation)"
        )

    def add_port(self) -> None:
        def port(text: str) -> int:
            if not (text.isdecimal() and 0 < int(text) < 65536):
                raise UserError(f"--port must be between 1 and 65535, not {text}.")
            return int(text)

        self.add_argument("--port", type=port, help="(default: the first free one from 7860)")

    def add_weights(self, required: bool = True) -> None:
        help = "a checkpoint, a run's folder, an export (.safetensors, .onnx, .pt2), or facebook/detr-resnet-50"
        self.add_argument("--weights", dest="checkpoint", metavar="WEIGHTS", required=required, help=help)
        self.add_argument(
            "--plugin", default=argparse.SUPPRESS, help="the file that defines its model or element, if it is yours"
        )

    def read_run(self, argv: Sequence[str], schema: type) -> dict[str, Any]:
        """For a project's training command: the typed settings, and `cfg` if that is given."""
        self.add_argument("--cfg", help="a YAML file of settings, such as a run's config.yaml")
        self.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
        self.add_settings("Settings", reversed(settings_of(schema).values()))
        args = self.read(argv)
        return typed_settings(args, schema) | ({"cfg": args.cfg} if args.cfg else {})


Action = Callable[[Parser, Sequence[str]], None]


def typed_settings(args: argparse.Namespace, schema: type = Config) -> dict[str, Any]:
    """The settings among the parsed flags, checked."""
    names = all_settings(getattr(args, "plugin", "")) if schema is Config else names_in(schema)
    return checked({name: value for name, value in vars(args).items() if name in names}, "--", schema)


def output_folder(given: str | Path | None, kind: str) -> Path:
    """The folder that was asked for, if it is empty, or a new one under runs/."""
    from ..datasets.formats.writing import require_empty
    from ..util.files import new_folder

    folder = Path(given).expanduser() if given else new_folder(kind)
    require_empty(folder)
    return folder


def run_one_of(command: str, description: str | None, actions: Mapping[str, Action], argv: Sequence[str]) -> int:
    """For a command with several actions. Each one's docstring describes it."""
    if argv and argv[0] in actions:
        actions[argv[0]](Parser(f"{command} {argv[0]}", actions[argv[0]].__doc__), argv[1:])
        return 0
    listing = "".join(f"\n  {name:<10}{str(action.__doc__).splitlines()[0]}" for name, action in actions.items())
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: wbdetr {command} ACTION [flags]\n\n{description}\n\nEach action has its own --help:{listing}")
        return 0
    raise UserError(f"{argv[0]} is not an action of wbdetr {command}.{suggestion(argv[0], actions)} It has:{listing}")
