"""Combines defaults, a checkpoint's settings, a YAML file and flags into one `Config`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .config import Architecture, Config, InputSize
from .errors import UserError, suggestion
from .files import read_yaml
from .schema import names_in, parse_value, settings_of

if TYPE_CHECKING:  # It imports torch, which `--help` must not wait for.
    from .checkpoint import Checkpoint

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
RESNET_ONLY = {"enc_layers": "its depth is --N and --K", "lr_backbone": "it has no backbone, and --lr covers it all"}
WBDETR_ONLY = ("N", "K", "patch_size", "patch_step", "token_dim", "out_stride")
# Of the architecture's settings, those that each detector with anchors reads.
ANCHOR_MODELS = {
    "retinanet": {"model", "element", "num_queries", "hidden_dim", "anchor_size", "resnet_depth"},
    "wheatlo": {"model", "element", "num_queries", "out_stride", "anchors", "darknet_width"},
}
DETR_ONLY = ("set_cost_class", "set_cost_bbox", "set_cost_giou", "giou_loss_coef", "no_aux_loss", "grad_checkpoint")
ANCHOR_MODELS_ONLY = ("resnet_depth", "anchors", "darknet_width")


def presets() -> dict[str, Path]:
    return {path.stem: path for path in [PACKAGE / "config.yaml", *sorted(PACKAGE.glob("configs/*.yaml"))]}


def checked(values: Mapping[Any, Any], prefix: str = "", schema: type = Config) -> dict[str, Any]:
    """Gives the values under their own names and types. `prefix` is how the user wrote a name: `--` for a flag."""
    specs, result = settings_of(schema), {}
    aliases = ALIASES if schema is Config else {}
    for key, value in values.items():
        name = aliases.get(key, str(key))
        if name in REFUSED and schema is Config:
            raise UserError(f"{prefix}{name} is not supported: {REFUSED[name]}.")
        if name not in specs:
            known = [prefix + known for known in (*specs, *aliases)]
            raise UserError(f"{prefix}{name} is not a setting.{suggestion(prefix + name, known)}")
        if name in result:
            raise UserError(f"{prefix}data and {prefix}coco_path are the same setting: give one.")
        result[name] = parse_value(specs[name], value)
    return result


def read_settings(cfg: str | Path, schema: type = Config) -> dict[str, Any]:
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
        return checked(values, schema=schema)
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
    for name in sorted(names_in(Architecture) & flags.keys() & saved.keys()):
        if flags[name] not in (saved[name], None) and name not in free:
            raise UserError(f"--{name} {flags[name]} contradicts the checkpoint, which was built with {saved[name]}.")
    kept = {name: saved[name] for name in (names_in(Architecture) | names_in(InputSize)) & saved.keys()}
    # To a checkpoint, `auto` means what was chosen for it then.
    typed = {name: value for name, value in flags.items() if value is not None or name not in kept}
    values = {**saved, **from_file, **kept, **typed}
    if "coco_path" in flags and "images" not in flags and flags["coco_path"] != saved.get("coco_path"):
        values["images"] = from_file.get("images", "")  # The checkpoint's image folder belongs to its own data.
    config = Config(**values)
    for name in flags:
        _refuse_if_unread(name, config)
    return config


def _refuse_if_unread(name: str, config: Config) -> None:
    """A typed flag that would change nothing is a mistake."""
    if config.model in ANCHOR_MODELS and name in {*names_in(Architecture), *DETR_ONLY} - ANCHOR_MODELS[config.model]:
        raise UserError(f"--{name} does not apply to {config.model}.")
    if config.model != "detr":
        return
    if name in ANCHOR_MODELS_ONLY:
        raise UserError(f"--{name} is for --cfg retinanet or --cfg wheatlo.")
    if config.backbone != "resnet50" and name in RESNET_ONLY:
        raise UserError(f"--{name} does not apply to WB-DETR: {RESNET_ONLY[name]}.")
    if config.backbone == "resnet50" and name in WBDETR_ONLY:
        raise UserError(f"--{name} does not apply to --backbone resnet50, which has no patch tokens.")
