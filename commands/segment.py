"""From boxes to masks: SAM, adapted to your objects with LoRA. Needs the `segment` extra."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..projects.segment.settings import SAM_BASE, AdapterConfig
from .flags import Parser, output_folder, run_one_of, typed_settings

ADAPTER = "a .safetensors adapter, or its run's folder"


def train(parser: Parser, argv: Sequence[str]) -> None:
    """Train an adapter on photos and their masks."""
    settings = parser.read_run(argv, AdapterConfig)

    from ..projects.segment import train

    train.train(settings)


def _read(parser: Parser, argv: Sequence[str], *settings: str) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The flags, and those of them that are `Segmenter`'s options."""
    parser.add_argument("--base", help=f"SAM's hub name or folder (default: the adapter's, or {SAM_BASE})")
    parser.add_named_settings("Settings", *settings, "device", "precision")
    args = parser.read(argv)
    given = typed_settings(args) | {"base": args.base}
    return args, {name: given[name] for name in ("base", "device", "precision") if given.get(name)}


def _add_best_of_three(parser: Parser) -> None:
    parser.add_argument("--best_of_three", action="store_true", help="take the best of SAM's three other masks")


def evaluate(parser: Parser, argv: Sequence[str]) -> None:
    """Score adapters beside untuned SAM, draw their masks side by side, and plot Dice against rank."""
    parser.add_argument("adapters", nargs="*", metavar="ADAPTER", help=ADAPTER)
    parser.add_data()
    parser.add_argument("--split", dest="part", choices=("train", "val", "test"), help="(default: test, or else val)")
    _add_best_of_three(parser)
    args, options = _read(parser, argv, "output_dir")

    from ..projects.segment.evaluate import compare, photos_to_score

    photos = photos_to_score(args.data, args.images, args.part, args.adapters)
    folder = output_folder(getattr(args, "output_dir", None), "segment-eval")
    compare(photos, args.adapters, folder, args.best_of_three, **options)
    print(f"Saved to {folder}")


def predict(parser: Parser, argv: Sequence[str]) -> None:
    """Turn your boxes, or a detector's, into masks."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image, or a folder of them")
    parser.add_argument("--adapter", help=f"{ADAPTER} (default: untuned SAM)")
    corners = ("X1", "Y1", "X2", "Y2")
    parser.add_argument("--box", nargs=4, type=float, action="append", metavar=corners, help="in pixels; may repeat")
    parser.add_weights(required=False)
    parser.add_threshold()
    _add_best_of_three(parser)
    args, options = _read(parser, argv, "output_dir")
    if bool(args.box) == bool(args.checkpoint):
        parser.error("give either --box, or a detector as --weights")
    if args.box and args.threshold is not None:
        parser.error("--threshold is for a detector's boxes, and --box has no scores")
    if any(max(box) <= 1 for box in args.box or ()):
        parser.error("--box is in pixels, not in fractions of the image")

    from ..inference.inputs import list_files
    from ..inference.sources import take
    from ..projects.segment.predict import write_masks
    from ..projects.segment.segmenter import Segmenter
    from ..workflows.api import load
    from ..workflows.failures import Failures

    paths = list_files(args.paths)
    settings = typed_settings(args)
    output_dir = settings.pop("output_dir", None)
    detector = load(args.checkpoint, **settings) if args.checkpoint else None
    segmenter = Segmenter(args.adapter, **options)

    def find(path: str) -> list[dict[str, Any]]:
        if detector:
            return detector.predict(take(path), args.threshold).to_list()
        return [{"box": box} for box in args.box]

    folder = output_folder(output_dir, "segment")
    failures = Failures()
    count = write_masks(segmenter, paths, find, folder, args.best_of_three, failures)
    print(f"Saved {count:,} masks to {folder}")
    failures.check()


def demo(parser: Parser, argv: Sequence[str]) -> None:
    """Serve a page, to this machine only, on which to draw boxes and save their masks."""
    parser.add_argument("--adapter", help=f"{ADAPTER} (default: untuned SAM)")
    parser.add_port()
    args, options = _read(parser, argv)

    from ..inference.demo.server import serve
    from ..projects.segment.demo import SegmentDemo
    from ..projects.segment.segmenter import Segmenter

    serve(SegmentDemo(Segmenter(args.adapter, **options), args.adapter), args.port)


def run(argv: Sequence[str]) -> int:
    return run_one_of("segment", __doc__, {"train": train, "eval": evaluate, "predict": predict, "demo": demo}, argv)
