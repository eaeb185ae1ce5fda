"""A plugin is a Python file of the user's. It runs only when `--plugin` names it."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..util.errors import UserError


def plugin_table(file: str | Path | None, name: str) -> Mapping[str, Any]:
    """The plugin's MODELS, ELEMENTS or SETTINGS. Empty if there is no plugin, or it has none."""
    if not file:
        return {}
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no plugin at {file}.")
    names = vars(_run_once(path, path.stat().st_mtime_ns))
    if not {"MODELS", "ELEMENTS"} & names.keys():
        raise UserError(f"The plugin {file} defines neither MODELS nor ELEMENTS.")
    return names.get(name, {})


@cache
def _run_once(path: Path, _version: int) -> ModuleType:
    name = f"wbdetr_plugin_{path.stem}"
    spec = importlib.util.spec_from_loader(name, loader := SourceFileLoader(name, str(path)))
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # Dataclasses look their module up there.
    exec(compile(path.read_bytes(), loader.path, "exec"), vars(module))
    return module
