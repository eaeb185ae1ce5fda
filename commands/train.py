"""Train WB-DETR, or score a checkpoint with --eval.

wbdetr --cfg quick --data DIR --max_minutes 10
wbdetr --eval --resume RUN/best.pth
"""

import argparse
from collections.abc import Sequence

from ..settings.config import all_sections
from ..settings.resolve import presets, read_settings
from ..settings.schema import settings_of
from .flags import Parser, typed_settings


def _plugin_in(argv: Sequence[str]) -> str:
    """Read before the other flags, because a plugin may declare some."""
    parser = Parser("", None, add_help=False)
    parser.add_argument("--plugin", default="")
    return parser.parse_known_args(argv)[0].plugin


def run(argv: Sequence[str], other_commands: str = "") -> int:
    parser = Parser("", f"{__doc__}\n{other_commands}", usage="wbdetr [COMMAND] [flags]")
    parser.add_argument("--cfg", help=f"a YAML file of settings, or a preset: {', '.join(presets())}")
    # The old launcher passes this without --use_env. It sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    plugin, declared = _plugin_in(argv), set[str]()
    for section in all_sections(plugin):  # Models may share a name, such as hidden_dim, and so share its flag.
        specs = [spec for name, spec in settings_of(section).items() if name not in declared]
        parser.add_settings(str(section.__doc__).rstrip("."), specs)
        declared |= {spec.name for spec in specs}
    args = parser.read(argv)
    from_file, flags = read_settings(args.cfg, plugin=plugin) if args.cfg else {}, typed_settings(args)

    from ..workflows.evaluate import evaluate
    from ..workflows.train import train

    (evaluate if (from_file | flags).get("eval") else train)(from_file, flags)
    return 0
