"""Trains the starter weights of a preset on COCO photos, and writes them as one small file.

    python benchmarks/starter.py accurate --data COCO_DIR --epochs 30 --output_dir runs/starter
    python benchmarks/starter.py quick --data COCO_DIR --max_minutes 50 --output_dir runs/small-starter

The same command resumes a run that was stopped. Other flags are training's own: for full COCO on GPUs, start it with
torchrun, and add for instance `--image_size 448 --vit_views 0 --effective_batch 64`.
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from harness import ROOT

from wbdetr import Config
from wbdetr.commands.dispatch import main
from wbdetr.models.pretrained.starter import STARTERS, save_starter
from wbdetr.models.weights import open_checkpoint
from wbdetr.util.checkpoint import LAST

SHARED = """
    --pretrained none --num_queries 64 --anchor_size 40 --batch_size 16 --lr 3e-3 --weight_decay 0.1 --warmup_steps 100
    --mosaic 0.6 --blend 0 --vit_dropout 0.1 --vit_cache_gb 9 --resume auto
"""
RECIPES = {
    "accurate": "--image_size 320 --effective_batch 32 --vit_views 3 --vit_aligned 0.5 --calm_from 0.88",
    "quick": "--image_size 256 --model pupil --vit dinov2 --vit_views 1 --vit_aligned 0 --calm_from 0.95",
}


def write_starter(preset: str, run: Path, plugin: str) -> Path:
    checkpoint = open_checkpoint(run / LAST)
    if plugin:  # What the pupil needed only for its lessons stays behind.
        weights = {name: each for name, each in checkpoint.model.items() if not name.startswith(("vit.", "guess."))}
        settings = {name: value for name, value in checkpoint.config.items() if not name.startswith("vit")}
        checkpoint = replace(checkpoint, model=weights, config=Config.selected(settings | {"model": "detr"}).stored())
    save_starter(checkpoint, path := run / STARTERS[preset].name)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=RECIPES)
    parser.add_argument("--output_dir", type=Path, required=True)
    args, flags = parser.parse_known_args()
    plugin = str(ROOT / "benchmarks/pupil.py") if args.preset == "quick" else ""
    recipe = [
        "--cfg",
        args.preset,
        *SHARED.split(),
        *RECIPES[args.preset].split(),
        *(["--plugin", plugin] if plugin else []),
    ]
    if code := main([*recipe, "--output_dir", str(args.output_dir), *flags]):
        sys.exit(code)
    if int(os.environ.get("RANK", 0)) == 0:
        path = write_starter(args.preset, args.output_dir, plugin)
        print(f"Wrote {path}. Give it to --pretrained, or copy it to {STARTERS[args.preset].parent}")
