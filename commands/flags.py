"""Argument parsing that all commands share. Light to import, so that `--help` answers at once."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import Field
from typing import Any, NoReturn

from ..util.config import SETTINGS, choices_of
from ..util.errors import UserError, suggestion
from ..util.settings import ALIASES, REFUSED, checked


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
        for word in argv[: argv.index("--")] if "--" in argv else argv:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in flags:
                if flag[2:] in REFUSED:
                    raise UserError(f"{flag} is not supported: {REFUSED[flag[2:]]}.")
                raise UserError(f"{flag} is not a flag of {self.prog}.{suggestion(flag, flags)}")
        return self.parse_args(argv)

    def add_settings(self, title: str, settings: Iterable[Field[Any]]) -> None:
        """A flag for each setting. One that is not typed stays out of the result, and so overrides nothing."""
        group = self.add_argument_group(title)
        for spec in settings:
            names = [f"--{alias}" for alias, name in ALIASES.items() if name == spec.name] + [f"--{spec.name}"]
            default = "" if spec.default in (None, "") or spec.default is False else f" (default: {spec.default})"
            shape: dict[str, Any] = {"metavar": "|".join(choices_of(spec)) or ("TEXT" if spec.type is str else "N")}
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

    def add_weights(self) -> None:
        help = "a checkpoint, a run's folder, a .safetensors export, or facebook/detr-resnet-50"
        self.add_argument("--weights", dest="checkpoint", metavar="WEIGHTS", required=True, help=help)


def typed_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings among the parsed flags, checked."""
    return checked({name: value for name, value in vars(args).items() if name in SETTINGS}, prefix="--")
