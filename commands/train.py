"""Train WB-DETR, or score a checkpoint with --eval.

wbdetr --cfg quick --data DIR --max_minutes 10
wbdetr --eval --resume RUN/best.pth
"""

import argparse
from collections.abc import Sequence
from dataclasses import fields

from ..util.config import SECTIONS
from ..util.settings import presets, read_settings
from .flags import Parser, typed_settings


def run(argv: Sequence[str], other_commands: str = "") -> int:
    parser = Parser("", f"{__doc__}\n{other_commands}", usage="wbdetr [COMMAND] [flags]")
    parser.add_argument("--cfg", help=f"a YAML file of settings, or a preset: {', '.join(presets())}")
    # The old launcher passes this without --use_env. It sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    for section in SECTIONS:
        parser.add_settings(str(section.__doc__).rstrip("."), fields(section))
    args = parser.read(argv)
    from_file, flags = read_settings(args.cfg) if args.cfg else {}, typed_settings(args)

    from ..workflows.evaluate import evaluate
    from ..workflows.train import train

    (evaluate if (from_file | flags).get("eval") else train)(from_file, flags)
    return 0
