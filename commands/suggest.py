"""Pick the unlabelled photos that are most worth labelling next, and write them pre-labelled."""

from collections.abc import Sequence

from .flags import Parser, output_folder, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("suggest", __doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an unlabelled photo, or a folder of them")
    parser.add_weights()
    parser.add_argument("--count", type=int, default=20, metavar="N", help="how many to pick (default: 20)")
    parser.add_argument("--data", help="what is labelled already (default: the run's data, if it is still there)")
    parser.add_argument("--format", choices=("coco", "yolo"), default="coco", help="of the dataset (default: coco)")
    parser.add_threshold()
    parser.add_named_settings("Settings", "output_dir", "device", "precision")
    args = parser.read(argv)
    if args.count < 1:
        parser.error("--count must be 1 or more")
    settings = typed_settings(args)
    output_dir = settings.pop("output_dir", None)

    from ..inference.inputs import list_files
    from ..workflows.api import load
    from ..workflows.failures import Failures
    from ..workflows.labels.suggest import suggest, write_prelabels

    paths, predictor, failures = list_files(args.paths), load(args.checkpoint, **settings), Failures()
    if args.format == "yolo" and predictor.config.element != "box":
        parser.error(f"--format yolo holds boxes only. For {predictor.config.element}s, use --format coco")
    folder = output_folder(output_dir, "suggest")
    chosen = suggest(predictor, paths, args.count, args.data, failures)
    write_prelabels(predictor, chosen, args.threshold, folder, args.format)
    print(f"Picked {len(chosen):,} of {len(paths):,} photos. They are in {folder}, model-labelled, for you to correct.")
    failures.check()
    return 0
