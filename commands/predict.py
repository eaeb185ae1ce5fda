"""Find objects in images, folders and video. Writes drawn pictures and predictions.json."""

from collections.abc import Sequence

from ..util.errors import UserError
from .flags import Parser, output_folder, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("predict", __doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image, a video, or a folder of them")
    parser.add_weights()
    parser.add_threshold()
    parser.add_argument(
        "--tile",
        dest="tile_side",
        type=int,
        metavar="[N]",
        help="predict on overlapping tiles of N pixels, or of the model's input size; 0 for none (default: as trained)",
    )
    parser.add_argument("--format", choices=("coco", "yolo"), help="write a model-labelled dataset, not pictures")
    parser.add_argument("--attention", action="store_true", help="also draw the decoder's attention and the LIE gate")
    parser.add_argument("--no_draw", action="store_true", help="write predictions.json only")
    parser.add_named_settings("Settings", "output_dir", "image_size", "max_size", "device", "precision", "compile")
    # A bare --tile must not swallow the path after it.
    bare = [word == "--tile" and not after.isdecimal() for word, after in zip(argv, [*argv[1:], ""], strict=False)]
    args = parser.read([word for word, is_bare in zip(argv, bare, strict=True) if not is_bare])
    settings = typed_settings(args)

    from ..workflows.api import load
    from ..workflows.predict import PredictionJob, gather_files

    output_dir = settings.pop("output_dir", None)
    files, predictor = gather_files(args.paths), load(args.checkpoint, **settings)
    folder = output_folder(output_dir, "predict")
    tile = True if any(bare) else args.tile_side
    job = PredictionJob(predictor, folder, args.threshold, tile, not args.no_draw, args.attention, args.format)
    job.run(files)
    threshold = predictor.threshold if args.threshold is None else args.threshold
    print(f"Found {job.detections:,} objects with a score of {threshold:.2f} or more in {job.pictures:,} pictures.")
    print(f"Saved to {folder}")
    if job.failures:
        raise UserError(f"{job.failures:,} of the files could not be read, as listed above. The rest are done.")
    return 0
