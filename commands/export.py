"""Write a model as one checked ONNX file or torch.export program, or its weights alone as safetensors."""

from collections.abc import Sequence

from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_weights()
    parser.add_argument("--output", required=True, help="a name that ends in .onnx, .pt2 or .safetensors")
    parser.add_argument(
        "--size", type=int, nargs="+", metavar="N", help="fix the input to one image of N x N, or HEIGHT WIDTH, pixels"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.read(argv)

    from ..inference.export.graph import TOLERANCE
    from ..inference.export.opening import open_weights
    from ..inference.export.writing import export
    from ..settings.resolve import combine

    checkpoint = open_weights(args.checkpoint)
    output = export(checkpoint, combine({}, typed_settings(args), checkpoint), args.output, args.size, args.overwrite)
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
    if output.suffix != ".safetensors":
        print(f"It agrees with the checkpoint within {TOLERANCE} on test images.")
    return 0
