"""Write one self-contained HTML page that compares runs and shows where each model errs."""

from collections.abc import Sequence
from pathlib import Path

from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, a checkpoint, or a log.txt")
    parser.add_argument("--output", type=Path, help="the page (default: report.html in a new folder under runs/)")
    parser.add_argument("--curves_only", action="store_true", help="read the logs, and do not run the models")
    parser.add_named_settings("Settings", "coco_path", "images", "split", "device", "plugin")
    args = parser.read(argv)
    settings = typed_settings(args)
    if args.output and args.output.suffix.lower() not in (".html", ".htm"):
        parser.error(f"--output {args.output} must end in .html")

    from ..util.files import new_folder, write_text
    from ..workflows.report.build import build_report

    page = build_report(args.runs, settings, args.curves_only)
    output = args.output.expanduser() if args.output else new_folder("report") / "report.html"
    write_text(output, page)
    print(f"Wrote {output}")
    return 0
