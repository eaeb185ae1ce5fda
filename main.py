"""`python main.py` is the `wbdetr` command. It needs no install, and always runs the checkout that it lies in."""

import importlib.util
import sys
from pathlib import Path

if not __package__:  # At module level, so that spawned workers get the package too.
    root = Path(__file__).resolve().parent
    # Or our datasets/ would shadow other packages of that name.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    spec = importlib.util.spec_from_file_location("wbdetr", root / "__init__.py")
    assert spec and spec.loader
    sys.modules["wbdetr"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["wbdetr"])

from wbdetr.commands.dispatch import main

if __name__ == "__main__":
    sys.exit(main())
