"""Write a dataset of any known format in the COCO layout, with upright images and your own names and ids."""

from collections.abc import Sequence
from pathlib import Path

from ..util.errors import UserError
from .flags import Parser


def run(argv: Sequence[str]) -> int:
    parser = Parser("convert", __doc__)
    parser.add_data()
    parser.add_argument("--output_dir", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--keypoints", type=int, default=0, help="keep COCO keypoints: how many each object has")
    parser.add_argument(
        "--keep",
        default="number",
        help="other fields of COCO's annotations to keep, with commas between (default: number)",
    )
    args = parser.read(argv)
    folder = args.output_dir.expanduser()
    if folder.resolve().is_relative_to(Path(args.data).expanduser().resolve()):
        raise UserError(f"--output_dir {folder} lies inside the dataset, which would then hold two. Choose another.")

    from ..datasets.formats.discover import announce, open_dataset
    from ..datasets.formats.writing import require_empty, write_coco

    require_empty(folder)
    extras = [name.strip() for name in args.keep.split(",") if name.strip()]
    dataset = announce(open_dataset(args.data, args.images, keypoints=max(0, args.keypoints), extras=extras))
    splits = {name: dataset.split(name) for name in [*dataset.errors, *dataset.splits] or ["train"]}
    write_coco(splits, folder, dataset.has_own_ids, dataset.model_labelled)
    if any(table.classes[label].id == 0 for table in splits.values() for label in set(table.labels.tolist())):
        print("Your class ids are kept, and one is 0, which CVAT reads as no label. Other tools take it.")
    print(f"Wrote {', '.join(splits)} to {folder}")
    return 0
