"""`Config`: the settings that every detector has, and the sections of the chosen model and element."""

from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from ..util.errors import UserError, suggestion
from .baselines import RetinaNetSettings, WheatloSettings
from .data import SMALLEST_TILE, Augmentation, Data, InputSize
from .detr import DETR_SETTINGS
from .elements import BoxSettings, PointSettings
from .plugins import plugin_table
from .run import Launch, Recipe, RunConfig
from .schema import Section, architecture, conditions_of, names_in, setting, settings_of

Sections = tuple[type[Section], ...]

MODEL_SETTINGS: dict[str, Sections] = {
    "detr": DETR_SETTINGS,
    "retinanet": (RetinaNetSettings,),
    "wheatlo": (WheatloSettings,),
}
ELEMENT_SETTINGS: dict[str, Sections] = {"box": (BoxSettings,), "point": (PointSettings,), "quad": ()}


@dataclass(frozen=True)
class ModelChoice(Section):
    """Model."""

    model: str = architecture("detr", "detr (WB-DETR, or DETR itself by backbone), retinanet, wheatlo, or a plugin's")
    element: str = architecture("box", "what is found: box, point, quad, or a plugin's")
    num_queries: int | None = architecture(100, "most objects found in an image; raised if the data holds more", low=1)


@dataclass(frozen=True)
class DetectorLaunch(Launch):
    """This launch only. Never stored in a checkpoint."""

    weights: str = setting("", "start a new run from this checkpoint, or from facebook/detr-resnet-50")
    eval: bool = setting(False, "score the checkpoint and stop")
    split: Literal["train", "val", "test"] = setting("val", "the split that --eval scores")
    compile: bool = setting(False, "compile the encoder with torch.compile")
    runtime: Literal["auto", "torch", "onnxruntime", "openvino"] = setting(
        "auto", "what runs the model; auto is onnxruntime, if installed, for an .onnx file and a small model on a CPU"
    )
    cuda_graphs: bool = setting(False, "record a training pass once for each padded size, and replay it")
    plugin: str = setting("", "a Python file of yours that defines MODELS or ELEMENTS; a flag only, because it is run")


COMMON_SETTINGS: Sections = (Data, DetectorLaunch, Recipe, Augmentation, InputSize, ModelChoice)


def all_sections(plugin: str = "") -> Sections:
    """Of every model and element, ours and the plugin's."""
    tables = (MODEL_SETTINGS, ELEMENT_SETTINGS, plugin_table(plugin, "SETTINGS"))
    return tuple(dict.fromkeys(chain(COMMON_SETTINGS, *(each for table in tables for each in table.values()))))


def all_settings(plugin: str = "") -> dict[str, Field[Any]]:
    return settings_of(*all_sections(plugin))


@dataclass(frozen=True, init=False)
class Config(DetectorLaunch, RunConfig, Augmentation, Data, InputSize, ModelChoice):
    """All of a detector's settings, checked. They are given and read flat: `Config(N=3).N`."""

    KIND: ClassVar[str] = "detector"
    UNSTORED: ClassVar[type] = DetectorLaunch
    PATHS: ClassVar[tuple[str, ...]] = ("coco_path", "images", "mix")

    sections: tuple[Section, ...] = field(default=())  # The model's and the element's.

    def __init__(self, sections: Iterable[Section] = (), typed: tuple[str, ...] = (), **values: Any) -> None:
        """A setting that this run would not read is an error, unless it has its default."""
        self._fill({name: value for section in sections for name, value in vars(section).items()} | values)
        object.__setattr__(self, "typed", typed)
        for name in self.ignored(values):
            self.require_read(name)

    @classmethod
    def selected(cls, values: Mapping[str, Any]) -> Self:
        """From those of the values that apply. A YAML file or a checkpoint may also hold other models' settings."""
        everything = object.__new__(cls)
        everything._fill(values)
        return cls(**{name: value for name, value in values.items() if everything.reads(name)})

    def _fill(self, values: Mapping[str, Any]) -> None:
        values = {**values, "pretrained": ""} if str(values.get("pretrained")).lower() == "none" else values
        for name, spec in settings_of(Config).items():
            object.__setattr__(self, name, values.get(name, spec.default))
        self.__post_init__()
        kinds = (*self._declared(self.model, MODEL_SETTINGS), *self._declared(self.element, ELEMENT_SETTINGS))
        sections = (kind(**{name: values[name] for name in names_in(kind) & values.keys()}) for kind in kinds)
        object.__setattr__(self, "sections", tuple(sections))
        if 0 < self.tile < SMALLEST_TILE:
            raise UserError(f"tile is a size in pixels, and must be at least {SMALLEST_TILE}, not {self.tile}.")

    def _declared(self, name: str, ours: Mapping[str, Sections]) -> Sections:
        """A plugin's model or element that declares no settings may read any of ours."""
        return {**plugin_table(self.plugin, "SETTINGS"), **ours}.get(name, tuple(chain(*ours.values())))

    def of[S: Section](self, kind: type[S]) -> S:
        """The section that a part of the model reads."""
        return next(section for section in self.sections if isinstance(section, kind))

    if not TYPE_CHECKING:  # Our own code goes through `of`, so that its types are checked.

        def __getattr__(self, name: str) -> Any:
            for section in vars(self).get("sections", ()):
                if name in vars(section):
                    return getattr(section, name)
            raise AttributeError(f"{name} is not a setting of this model.")

    def get(self, name: str, default: Any = None) -> Any:
        """The setting's value if this run reads it."""
        return getattr(self, name) if self.reads(name) else default

    def is_auto(self, name: str) -> bool:
        return self.reads(name) and getattr(self, name) is None

    def _owners(self, name: str) -> list[type[Section]]:
        return [kind for kind in (*COMMON_SETTINGS, *map(type, self.sections)) if name in settings_of(kind)]

    def reads(self, name: str) -> bool:
        return any(all(each.holds(self) for each in conditions_of(kind, name)) for kind in self._owners(name))

    def ignored(self, values: Mapping[str, Any]) -> list[str]:
        """Those of the values that ask for something, and that this run does not read."""
        defaults = {name: spec.default for name, spec in all_settings(self.plugin).items()}
        return [name for name, value in values.items() if not self.reads(name) and value != defaults.get(name, ...)]

    def require_read(self, name: str, prefix: str = "") -> None:
        if name not in (known := all_settings(self.plugin)) and not self.reads(name):
            raise UserError(f"{prefix}{name} is not a setting.{suggestion(name, known)}")
        super().require_read(name, prefix)

    def _needed_by(self, name: str) -> str:
        needs = [each.text for kind in self._owners(name) for each in conditions_of(kind, name) if not each.holds(self)]
        needs = needs[:1] or [
            f"--{choice} {owner}"
            for choice, table in (("model", MODEL_SETTINGS), ("element", ELEMENT_SETTINGS))
            for owner, kinds in {**table, **_own(self.plugin, choice)}.items()
            if name in settings_of(*kinds)
        ]
        return " or ".join(needs)

    def specs(self) -> dict[str, Field[Any]]:
        return settings_of(*COMMON_SETTINGS, *map(type, self.sections))

    def peak_rate(self, role: str) -> float:
        rate = self.lr * self.get("pretrained_lr_factor", 1)
        if role == "classes":
            return rate * (self.get("class_boost") or 0)
        if role == "vit":
            return self.get("vit_lr") or 0
        return self.get("lr_backbone", rate) if role == "backbone" else rate

    def trains_grid_sample(self) -> bool:
        return not self.eval and (self.get("decoder") == "box_aware" or bool(self.plugin))


def _own(plugin: str, choice: str) -> dict[str, Sections]:
    """The sections that the plugin declares for its models, or for its elements."""
    names = plugin_table(plugin, f"{choice.upper()}S")
    return {name: kinds for name, kinds in plugin_table(plugin, "SETTINGS").items() if name in names}
