"""Find cards in photos, straighten them and read their numbers. Train the detector with `wbdetr --cfg quick`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..projects.cards.settings import ReaderConfig
from .flags import Parser, output_folder, run_one_of, typed_settings


def generate(parser: Parser, argv: Sequence[str]) -> None:
    """Make photos of fake cards, labelled with box, corners and number."""
    parser.add_argument("--output_dir", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--train", type=int, default=6000, help="training photos (default: 6000)")
    parser.add_argument("--val", type=int, default=300, help="validation photos (default: 300)")
    parser.add_argument("--backgrounds", default="", help="a folder of photos (default: plain colours and gradients)")
    parser.add_argument("--fonts", default="", help="a folder of more fonts for the number")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    args = parser.read(argv)
    if min(args.train, args.val) < 0 or not (args.train or args.val):
        parser.error("--train and --val cannot be negative, or both 0")

    from ..projects.cards.generate import generate

    counts = {"train": args.train, "val": args.val}
    generate(args.output_dir.expanduser(), counts, args.backgrounds, args.fonts, args.seed)
    print(f"Wrote {args.train:,} training and {args.val:,} validation photos to {args.output_dir}")


def train(parser: Parser, argv: Sequence[str]) -> None:
    """Train the spatial transformer and the reader."""
    settings = parser.read_run(argv, ReaderConfig)

    from ..projects.cards import train

    train.train(settings)


def _read_with_models(parser: Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, Any, dict[str, Any]]:
    """The flags, the detector, and the options for a reader."""
    parser.add_weights()
    parser.add_argument("--reader", required=True, help="a run of `wbdetr cards train`, or its checkpoint")
    parser.add_threshold()
    parser.add_named_settings("Settings", "device", "precision")
    args = parser.read(argv)
    settings = typed_settings(args)
    settings.pop("images", None)  # It says where the data is, and nothing of the detector.

    from ..workflows.api import load

    options: dict[str, Any] = {name: value for name, value in settings.items() if name in ("device", "precision")}
    return args, load(args.checkpoint, **settings), options


def read(parser: Parser, argv: Sequence[str]) -> None:
    """Print each card's number, confidence and corners. Nothing is written without --output_dir."""
    parser.add_argument("paths", nargs="+", metavar="PHOTO", help="a photo, or a folder of them")
    parser.add_argument("--output_dir", dest="folder", help="also write cards.json and the straightened pictures here")
    args, detector, options = _read_with_models(parser, argv)

    from ..inference.inputs import list_files
    from ..projects.cards.pipeline import CardReader
    from ..projects.cards.read import read_photos

    reader, paths = CardReader(args.reader, **options), list_files(args.paths)
    folder = output_folder(args.folder, "cards") if args.folder else None
    read_photos(paths, detector, reader, args.threshold, folder)


def evaluate(parser: Parser, argv: Sequence[str]) -> None:
    """Score whole numbers by viewing angle, with and without the STN, and save the worst cases."""
    parser.add_data()
    parser.add_argument("--split", dest="part", choices=("train", "val", "test"), default="val", help="(default: val)")
    parser.add_argument("--baseline", help="also score this reader, trained with --stn none")
    parser.add_argument("--output_dir", dest="folder", help="(default: a new folder under runs/)")
    args, detector, options = _read_with_models(parser, argv)

    from ..datasets.formats.discover import announce
    from ..datasets.splits import for_scoring
    from ..projects.cards.crops import Crops, open_cards
    from ..projects.cards.evaluate import read_all, report
    from ..projects.cards.pipeline import CardReader

    readers = {name: CardReader(args.reader, **options) for name in ("reader", "STN off")}
    readers["STN off"].model.stn = None
    if args.baseline:
        readers["baseline"] = CardReader(args.baseline, **options)
    dataset, split = for_scoring(open_cards(args.data, args.images), args.data, args.part, readers["reader"].trained_on)
    cards = Crops(announce(dataset).split(split), numbered_only=True)
    folder = output_folder(args.folder, "cards-eval")
    print(report(*read_all(cards, detector, readers, args.threshold), list(readers), folder))
    print(f"Saved metrics.json and the worst cases to {folder}")


def run(argv: Sequence[str]) -> int:
    return run_one_of("cards", __doc__, {"generate": generate, "train": train, "read": read, "eval": evaluate}, argv)
