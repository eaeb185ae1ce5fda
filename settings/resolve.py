"""Combines defaults, a checkpoint's settings, a YAML file and flags into one `Config`."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..util.errors import UserError, some, suggestion
from ..util.files import read_yaml
from .config import Config, all_settings
from .data import InputSize
from .schema import architecture_names, names_in, parse_value, settings_of

if TYPE_CHECKING:  # It imports torch, which `--help` must not wait for.
    from ..util.checkpoint import Checkpoint

PACKAGE = Path(__file__).resolve().parents[1]
ALIASES = {"data": "coco_path"}
NO_MASKS = "WB-DETR has no mask head; `wbdetr segment` turns its boxes into masks"
REFUSED = {
    "masks": NO_MASKS,
    "frozen_weights": NO_MASKS,
    "mask_loss_coef": NO_MASKS,
    "dice_loss_coef": NO_MASKS,
    "coco_panoptic_path": NO_MASKS,
    "dilation": "there is no dilated backbone; --out_stride 16 gives WB-DETR finer tokens",
    "remove_difficult": "DETR itself never reads it",
    "num_classes": "the classes come from the data",
}
# What is read outside training. The model's own settings may be named too, if they agree with the checkpoint.
FOR_PREDICTING = ("device", "precision", "compile", "runtime", "plugin", "classes", *settings_of(InputSize))
FOR_SCORING = (
    *FOR_PREDICTING,
    *("eval", "resume", "weights", "output_dir", "coco_path", "images", "dataset_file", "split"),
    *("batch_size", "num_workers", "world_size", "dist_url", "max_dets", "match_distance"),
    "no_aux_loss",  # DETR's own command for scoring has it.
)
ONLY_FOR_SCORING = ("split", "runtime")


def presets() -> dict[str, Path]:
    return {path.stem: path for path in [PACKAGE / "config.yaml", *sorted(PACKAGE.glob("configs/*.yaml"))]}


def checked(
    values: Mapping[Any, Any], prefix: str = "", schema: type = Config, plugin: str = "", arguments: Sequence[str] = ()
) -> dict[str, Any]:
    """Gives the values under their own names and types. `prefix` is how the user wrote a name: `--` for a flag.

    `arguments` are the other names that the caller takes, which a misspelt one may have meant.
    """
    specs = all_settings(values.get("plugin", plugin)) if schema is Config else settings_of(schema)
    result = {}
    aliases = ALIASES if schema is Config else {}
    for key, value in values.items():
        name = aliases.get(key, str(key))
        if name in REFUSED and schema is Config:
            raise UserError(f"{prefix}{name} is not supported: {REFUSED[name]}.")
        if name not in specs:
            known = [prefix + known for known in (*specs, *aliases, *arguments)]
            raise UserError(f"{prefix}{name} is not a setting.{suggestion(prefix + name, known)}")
        if name in result:
            raise UserError(f"{prefix}data and {prefix}coco_path are the same setting: give one.")
        result[name] = parse_value(specs[name], value)
    return result


def unread(values: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """Those of our settings among the values that neither shape the model nor are in `read`. A plugin's may be."""
    ours = all_settings()
    return [name for name in values if name in ours and not ours[name].metadata["architecture"] and name not in read]


def refuse_unread(values: Mapping[str, Any], read: Collection[str], reader: str, prefix: str = "") -> None:
    """`reader` names the call or command that reads only the settings in `read`."""
    if names := [prefix + name for name in unread(values, read)]:
        raise UserError(f"{reader} does not read {some(names)}. It reads {', '.join(read)}.")


def read_settings(cfg: str | Path, schema: type = Config, plugin: str = "") -> dict[str, Any]:
    """Reads a YAML file, or the preset of that name."""
    path = Path(cfg).expanduser()
    if schema is Config and not path.is_file():
        known = presets()
        name = str(cfg).removesuffix(".yaml")
        if name not in known:
            raise UserError(
                f"--cfg {cfg} is neither a file nor a preset ({', '.join(known)}).{suggestion(name, known)}"
            )
        path = known[name]
    values = read_yaml(path)
    try:
        if "plugin" in values:
            raise UserError("a settings file cannot name code to run. Give --plugin as a flag.")
        return checked(values, schema=schema, plugin=plugin)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def combine(
    from_file: Mapping[str, Any],
    flags: Mapping[str, Any],
    checkpoint: "Checkpoint | None" = None,
    free: Sequence[str] = (),
) -> Config:
    """Weakest first: defaults, the checkpoint's settings, the YAML, flags. Flags may change `free` of its model."""
    saved = dict(checkpoint.config) if checkpoint else {}
    if checkpoint and "max_size" in checkpoint.chosen and flags.get("image_size"):
        saved["max_size"] = flags["image_size"]  # It only ever followed image_size.
    if checkpoint and "num_queries" in checkpoint.chosen and (flags.get("num_queries") or 0) < saved["num_queries"]:
        flags = {**flags, "num_queries": None}  # The data raised it, and the same command must still resume.
    known = all_settings(flags.get("plugin", ""))
    if unknown := sorted(saved.keys() - known.keys()):
        raise UserError(
            f"The checkpoint has the settings {some(unknown)}. If they are a plugin's, give its file as --plugin; "
            "if they are of a newer release, upgrade wbdetr."
        )
    fixed = architecture_names(known.values())
    refuse_contradictions(fixed - set(free), flags, saved)
    kept = {name: saved[name] for name in (fixed | names_in(InputSize)) & saved.keys()}
    # To a checkpoint, `auto` means what was chosen for it then.
    typed = {name: value for name, value in flags.items() if value is not None or name not in kept}
    # A checkpoint that is older than one of these settings was built with its default.
    implied = {name: known[name].default for name in fixed - saved.keys()} if checkpoint else {}
    values = {**saved, **{name: from_file[name] for name in from_file if name not in implied}, **kept, **typed}
    if "images" not in flags and _place(values.get("coco_path", "")) != _place(saved.get("coco_path", "")):
        values["images"] = from_file.get("images", "")  # The checkpoint's image folder belongs to its own data.
    config = Config.selected(values)
    for name in flags:
        config.require_read(name, "--")
    refuse_contradictions(fixed - set(free), flags, {name: value or 0 for name, value in implied.items()})
    return config


def _place(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def refuse_contradictions(names: Iterable[str], given: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """`names` are the settings that shaped the checkpoint's model."""
    for name in sorted(given.keys() & saved.keys() & set(names)):
        if given[name] not in (saved[name], None):
            raise UserError(f"--{name} {given[name]} contradicts the checkpoint, which was built with {saved[name]}.")
