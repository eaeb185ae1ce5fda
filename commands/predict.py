"""Find objects in images, video, a camera or a stream. Writes drawn copies, predictions.json and counts.csv."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..util.errors import Interrupted, UserError
from .flags import Parser, output_folder, typed_settings

if TYPE_CHECKING:
    from ..workflows.predict.job import PredictionJob


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    # A bare --tile must not swallow the path after it.
    bare = [word == "--tile" and not after.isdecimal() for word, after in zip(argv, [*argv[1:], ""], strict=False)]
    args = parser.read([word for word, is_bare in zip(argv, bare, strict=True) if not is_bare])
    settings = typed_settings(args)
    output_dir = settings.pop("output_dir", None)

    from ..workflows.api import load
    from ..workflows.predict.job import Options, PredictionJob, gather_inputs

    inputs, predictor = gather_inputs(args.paths), load(args.checkpoint, **settings)
    thresholds = dict(pair for pairs in args.threshold for pair in pairs)
    predictor.threshold = thresholds.pop("", predictor.default_threshold(args.track))
    options = Options(
        threshold=thresholds or None,
        tile=True if any(bare) else args.tile_side,
        track=args.track,
        draw=not args.no_draw,
        captions=not args.no_captions,
        attention=args.attention,
        dataset_format=args.format,
    )
    options.check(predictor, inputs)
    job = PredictionJob(predictor, output_folder(output_dir, "predict"), options)
    try:
        job.run(inputs)
    except (Interrupted, KeyboardInterrupt):
        print(f"{_summary(job)}\nStopped early. The results so far are in {job.folder}")
        raise
    print(f"{_summary(job)}\nSaved to {job.folder}")
    if job.failures:
        raise UserError(f"{len(job.failures):,} of the files failed, as listed above. The rest are done.")
    return 0


def _parser() -> Parser:
    parser = Parser("predict", __doc__)
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="an image, a video, a folder of them, a camera's number or a stream's URL",
    )
    parser.add_weights()
    parser.add_argument(
        "--threshold",
        type=_thresholds,
        action="append",
        default=[],
        help="least score to keep, for all or by class, as in 0.5,cat=0.3 (default: the best F1's on validation)",
    )
    parser.add_argument(
        "--classes", default=argparse.SUPPRESS, help="keep only these classes: their names or ids, with commas between"
    )
    parser.add_argument(
        "--tile",
        dest="tile_side",
        type=int,
        metavar="[N]",
        help="predict on overlapping tiles of N pixels, or of the model's input size; 0 for none (default: as trained)",
    )
    parser.add_argument("--track", action="store_true", help="give each object an id that lasts from frame to frame")
    parser.add_argument("--format", choices=("coco", "yolo"), help="write a model-labelled dataset, not pictures")
    parser.add_argument("--attention", action="store_true", help="also draw the decoder's attention and the LIE gate")
    parser.add_argument("--no_draw", action="store_true", help="write no drawn copies")
    parser.add_argument("--no_captions", action="store_true", help="draw colours and a legend, with no names or scores")
    parser.add_named_settings(
        "Settings", "output_dir", "image_size", "max_size", "device", "precision", "compile", "runtime"
    )
    return parser


def _thresholds(text: str) -> list[tuple[str, float]]:
    """Each score with its class, or with "" if it is for all the others."""
    try:
        pairs = [(name.strip(), float(score)) for name, _, score in (part.rpartition("=") for part in text.split(","))]
    except ValueError:
        pairs = []
    if not pairs or not all(0 <= score <= 1 for _, score in pairs) or len(dict(pairs)) < len(pairs):
        raise UserError(f"--threshold must be between 0 and 1, as in 0.5 or 0.5,cat=0.3, not {text}.")
    return pairs


def _summary(job: "PredictionJob") -> str:
    totals, own = job.totals, " (or its class's own)" if job.options.threshold else ""
    line = (
        f"Found {totals.detections.total():,} objects with a score of {job.predictor.threshold:.2f}{own} or more "
        f"in {totals.pictures:,} pictures."
    )
    if job.options.track:
        line += f" Of these, {totals.different().total():,} were different objects."
    return f"{line}\n{totals.describe(job.options.track)}" if totals.detections else line
