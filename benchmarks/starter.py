"""Trains the starter weights of `--cfg accurate` on COCO photos, and writes them as one small file.

    python benchmarks/starter.py --data COCO_DIR --epochs 30 --output_dir runs/starter

The same command resumes a run that was stopped. Other flags are training's own: for full COCO on GPUs, start it with
torchrun, and add for instance `--image_size 448 --vit_views 0 --effective_batch 64`.
"""

import argparse
import os
import sys
from pathlib import Path

import harness  # noqa: F401

from wbdetr.commands.dispatch import main
from wbdetr.models.pretrained.starter import STARTER, save_starter
from wbdetr.models.weights import open_checkpoint
from wbdetr.util.checkpoint import LAST

RECIPE = """
    --cfg accurate --pretrained none --image_size 256 --num_queries 64 --vit_views 2 --vit_cache_gb 5
    --batch_size 16 --effective_batch 16 --lr 3e-3 --warmup_steps 100 --mosaic 0.6 --calm_from 0.85
    --blend 0 --vit_dropout 0 --resume auto
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    args, flags = parser.parse_known_args()
    if code := main([*RECIPE.split(), "--output_dir", str(args.output_dir), *flags]):
        sys.exit(code)
    if int(os.environ.get("RANK", 0)) == 0:
        save_starter(open_checkpoint(args.output_dir / LAST), args.output_dir / STARTER.name)
        print(f"Wrote {args.output_dir / STARTER.name}. Give it to --pretrained, or copy it to {STARTER.parent}")
