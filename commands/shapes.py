"""Generate a small dataset of circles, squares and triangles in the COCO layout, to try things on."""

from collections.abc import Sequence
from pathlib import Path

from .flags import Parser


def run(argv: Sequence[str]) -> int:
    parser = Parser("shapes", __doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--train", type=int, default=600, help="training images (default: 600)")
    parser.add_argument("--val", type=int, default=100, help="validation images (default: 100)")
    parser.add_argument("--quads", action="store_true", help="draw quadrilaterals, with their corners as keypoints")
    args = parser.read(argv)
    if min(args.train, args.val) < 1:
        parser.error("--train and --val must be at least 1")

    from ..datasets.shapes import generate_shapes

    generate_shapes(args.output_dir.expanduser(), args.train, args.val, quads=args.quads)
    print(f"Wrote {args.train:,} training and {args.val:,} validation images to {args.output_dir}")
    return 0
