"""Rank a dataset's suspect labels: missing boxes, boxes on nothing, wrong classes, and loose or shifted boxes."""

from collections.abc import Sequence

from .flags import Parser, output_folder, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("audit", __doc__)
    parser.add_weights()
    parser.add_data()
    parser.add_argument(
        "--folds",
        type=int,
        metavar="N",
        help="train N models, so that none judges an image it has seen; 0 for none (default: 2 on the run's own data)",
    )
    parser.add_named_settings("Settings", "output_dir", "device", "precision")
    args = parser.read(argv)
    if args.folds is not None and args.folds != 0 and not 2 <= args.folds <= 20:
        parser.error("--folds must be 0, or from 2 to 20")
    launch = {name: value for name, value in typed_settings(args).items() if name in ("device", "precision", "plugin")}

    from ..workflows.api import load
    from ..workflows.failures import Failures
    from ..workflows.labels.audit import audit, write_audit

    predictor, failures = load(args.checkpoint, **launch), Failures()
    folder = output_folder(getattr(args, "output_dir", None), "audit")
    result = audit(predictor, args.data, args.images, args.folds, launch, failures.add)
    write_audit(result, folder)
    print(result.judges)
    print(f"{len(result.suspects):,} suspects are in {folder / 'suspects.csv'}. See {folder / 'suspects.html'}")
    failures.check()
    return 0
