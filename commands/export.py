"""Write a model as one checked ONNX file or torch.export program, or its weights alone as safetensors."""

from collections.abc import Sequence

from ..util.errors import UserError
from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_weights()
    parser.add_argument("--output", required=True, help="a name that ends in .onnx, .pt2 or .safetensors")
    parser.add_argument(
        "--size", type=int, nargs="+", metavar="N", help="fix the input to one image of N x N, or HEIGHT WIDTH, pixels"
    )
    parser.add_argument("--int8", action="store_true", help="run large layers in int8, if that costs under 1 AP point")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_named_settings("With --int8, if the run's data has moved", "coco_path", "images")
    args = parser.read(argv)
    settings = typed_settings(args)
    if not args.int8 and settings.keys() & {"coco_path", "images"}:
        raise UserError("--data and --images are for --int8. No other export reads data.")

    from ..inference.export.graph import TOLERANCE
    from ..inference.export.opening import open_weights
    from ..inference.export.writing import export
    from ..settings.resolve import combine
    from ..workflows.int8 import export_int8

    checkpoint = open_weights(args.checkpoint)
    write = export_int8 if args.int8 else export
    output = write(checkpoint, combine({}, settings, checkpoint), args.output, args.size, args.overwrite)
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
    if output.suffix != ".safetensors" and not args.int8:
        print(f"It agrees with the checkpoint within {TOLERANCE} on test images.")
    return 0
