"""Global Wheat Detection. Train a detector with `wbdetr --cfg wheatlo` or `--cfg quick`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..projects.wheat.settings import ClassifierConfig
from ..util.errors import UserError
from .flags import Parser, run_one_of, typed_settings


def pretrain(parser: Parser, argv: Sequence[str]) -> None:
    """Train Wheatlo's extractor to tell wheat from other photos. Give the run to --pretrained afterwards."""
    settings = parser.read_run(argv, ClassifierConfig)

    from ..projects.wheat import classifier

    classifier.pretrain(settings)


def _read_with_detector(parser: Parser, argv: Sequence[str], *settings: str) -> argparse.Namespace:
    parser.add_weights()
    parser.add_threshold()
    parser.add_named_settings("Settings", *settings, "tile", "image_size", "max_size", "device", "precision")
    return parser.read(argv)


def score(parser: Parser, argv: Sequence[str]) -> None:
    """Give a detector's score in the competition's metric."""
    parser.add_data()
    parser.add_argument("--split", dest="part", choices=("train", "val", "test"), default="val", help="(default: val)")
    args = _read_with_detector(parser, argv, "classes")

    from ..datasets.formats.discover import announce, read_dataset
    from ..datasets.holdout import Earlier
    from ..datasets.splits import for_scoring, narrowed
    from ..projects.wheat import competition
    from ..workflows.api import load

    settings = {name: value for name, value in typed_settings(args).items() if name != "images"}
    predictor = load(args.checkpoint, **settings)
    earlier = Earlier(predictor.checkpoint.split, predictor.checkpoint.config.get("coco_path", ""))
    dataset, split = for_scoring(read_dataset(args.data, args.images), args.data, args.part, earlier)
    table = narrowed(announce(dataset), predictor.config.classes).split(split)
    value = competition.score(predictor, table, args.threshold)
    threshold = predictor.threshold if args.threshold is None else args.threshold
    print(f"Competition score: {value:.4f} on {len(table):,} {split} images, with scores from {threshold:.2f}.")


def submit(parser: Parser, argv: Sequence[str]) -> None:
    """Write Kaggle's submission file for the test images."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image, or a folder of them")
    parser.add_argument("--output", type=Path, default=Path("submission.csv"), help="(default: submission.csv)")
    args = _read_with_detector(parser, argv)
    output = args.output.expanduser()
    if output.exists():
        raise UserError(f"{output} exists already. Remove it, or choose another --output.")

    from ..inference.inputs import list_files
    from ..projects.wheat import competition
    from ..workflows.api import load

    paths = list_files(args.paths)
    competition.write_submission(load(args.checkpoint, **typed_settings(args)), paths, args.threshold, output)
    print(f"Wrote {output}, with {len(paths):,} images.")


def run(argv: Sequence[str]) -> int:
    return run_one_of("wheat", __doc__, {"pretrain": pretrain, "score": score, "submit": submit}, argv)
