"""From boxes to masks: SAM, adapted to your objects with LoRA. Needs the `segment` extra."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..projects.segment.settings import SAM_BASE, AdapterConfig
from ..util.errors import UserError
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
    parser.add_argument("--best_of_three", action="store_true", help="take the surest of SAM's three other masks")


def evaluate(parser: Parser, argv: Sequence[str]) -> None:
    """Score adapters beside untuned SAM, draw their masks side by side, and plot Dice against rank."""
    parser.add_argument("adapters", nargs="*", metavar="ADAPTER", help=ADAPTER)
    parser.add_data()
    parser.add_argument("--split", dest="part", choices=("train", "val", "test"), help="(default: test, or else val)")
    _add_best_of_three(parser)
    args, options = _read(parser, argv, "output_dir")

    from ..projects.segment.evaluate import compare, photos_to_score

    photos = photos_to_score(args.data, args.images, args.part)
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

    from ..datasets.formats.listing import image_files
    from ..projects.segment.predict import write_masks
    from ..projects.segment.segmenter import Segmenter
    from ..workflows.api import load

    paths = image_files(*args.paths)
    settings = {name: value for name, value in typed_settings(args).items() if name != "output_dir"}
    detector = load(args.checkpoint, **settings) if args.checkpoint else None
    segmenter = Segmenter(args.adapter, **options)

    def find(path: str) -> list[dict[str, Any]]:
        return detector.predict(path, args.threshold).to_list() if detector else [{"box": box} for box in args.box]

    folder = output_folder(getattr(args, "output_dir", None), "segment")
    count, failures = write_masks(segmenter, paths, find, folder, args.best_of_three)
    print(f"Saved {count:,} masks to {folder}")
    if failures:
        raise UserError(f"{failures:,} of the files failed, as listed above. The rest are done.")


def demo(parser: Parser, argv: Sequence[str]) -> None:
    """Serve a page, to this machine only, on which two clicks give a mask."""
    parser.add_argument("--adapter", help=f"{ADAPTER} (default: untuned SAM)")
    parser.add_port()
    args, options = _read(parser, argv)

    from ..inference.demo import serve
    from ..projects.segment.demo import build_page
    from ..projects.segment.segmenter import Segmenter

    serve(build_page(Segmenter(args.adapter, **options)), args.port)


def run(argv: Sequence[str]) -> int:
    return run_one_of("segment", __doc__, {"train": train, "eval": evaluate, "predict": predict, "demo": demo}, argv)
