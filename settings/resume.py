"""Which settings a resumed run keeps from its earlier launches, and which this launch may change."""

import math
from collections.abc import Mapping
from typing import Any

from ..util.checkpoint import Checkpoint
from .run import RunConfig

LIMITS = ("epochs", "max_minutes")


def earlier_flags(checkpoint: Checkpoint) -> set[str]:
    """The settings that earlier launches typed. Formats 1 and 2 do not say, so there it may be any of them."""
    return set((checkpoint.training or {}).get("typed", checkpoint.config))


def continuing(
    from_file: Mapping[str, Any], flags: Mapping[str, Any], checkpoint: Checkpoint
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The YAML's settings and the flags, as they apply over the checkpoint's.

    The YAML yields to earlier flags, and its `auto` to what was chosen then. A launch that asks for one limit on the
    run's length lifts the other, if the run has reached that and the launch does not state it again.
    """
    typed = earlier_flags(checkpoint)
    from_file = {
        name: value
        for name, value in from_file.items()
        if name not in typed and not (value is None and name in checkpoint.chosen)
    }
    stated = {name for name in LIMITS if (from_file | dict(flags)).get(name)}
    asks = any(name in flags or from_file[name] != checkpoint.config[name] for name in stated)
    lifted = _limits_reached(checkpoint) - stated if asks else ()
    return from_file, {**flags, **dict.fromkeys(lifted)}


def _limits_reached(checkpoint: Checkpoint) -> set[str]:
    assert checkpoint.training
    used = {
        "epochs": checkpoint.training["state"]["epoch"],
        "max_minutes": checkpoint.training["state"]["seconds"] / 60,
    }
    return {name for name in LIMITS if used[name] >= (checkpoint.config[name] or math.inf)}


def is_longer(config: RunConfig, checkpoint: Checkpoint) -> bool:
    """Whether this launch raises or lifts a limit on the run's length."""
    return any((getattr(config, name) or math.inf) > (checkpoint.config[name] or math.inf) for name in LIMITS)


def describe_changes(config: RunConfig, checkpoint: Checkpoint, from_file: Mapping[str, Any]) -> list[str]:
    """Sentences on what this launch changes, and on what of `from_file` it does not follow."""
    before = {name: spec.default for name, spec in config.specs().items()} | checkpoint.config
    now = config.portable()
    changed = [
        f"{name} from {_shown(before[name])} to {_shown(value)}" for name, value in now.items() if value != before[name]
    ]
    kept = [
        f"{name} {_shown(now[name])} (not {_shown(value)})"
        for name, value in from_file.items()
        if name in now and value not in (None, getattr(config, name), now[name])
    ]
    lines = {"This launch changes": changed, "Over --cfg, the run keeps its own": kept}
    return [f"{opening} {', '.join(parts)}." for opening, parts in lines.items() if parts]


def _shown(value: Any) -> str:
    return "none" if value in (None, "") else str(value)
