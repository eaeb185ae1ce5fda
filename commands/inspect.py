"""Count and check a dataset, and save a sheet of its images with their boxes, plain and augmented."""

from collections.abc import Sequence
from pathlib import Path

from ..settings.resolve import combine, read_settings
from ..util.errors import UserError
from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("inspect", __doc__)
    parser.add_data()
    parser.add_argument("--cfg", default="quick", help="the settings whose augmentation to show (default: quick)")
    parser.add_named_settings("Settings", "output_dir", "element", "classes", "plugin", "tile", "seed")
    args = parser.read(argv)
    config = combine(
        read_settings(args.cfg, plugin=getattr(args, "plugin", "")), typed_settings(args) | {"coco_path": args.data}
    )

    from ..datasets.splits import load_data
    from ..models.build import build_element
    from ..util.console import warn
    from ..util.files import new_folder, replacing
    from ..workflows.inspect import describe, examine, sample_sheet

    dataset = load_data(config, build_element(config).keypoints)
    print(describe(dataset))
    if picture := sample_sheet(dataset, config):
        folder = Path(config.output_dir).expanduser() if config.output_dir else new_folder("inspect")
        with replacing(folder / "samples.jpg") as file:
            picture.save(file, "JPEG", quality=90)
        print(f"\nSamples, each plain row above its augmented one: {folder / 'samples.jpg'}")
    problems, warnings = examine(dataset, config.tile)
    for warning in warnings:
        warn(warning)
    if problems:
        raise UserError("\n".join(problems))
    print("The warnings are above." if dataset.warnings or warnings else "No problems found.")
    return 0
