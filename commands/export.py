"""Write a model as one ONNX file, checked in onnxruntime, or its weights alone as safetensors."""

from collections.abc import Sequence
from pathlib import Path

from ..util.errors import UserError
from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_weights()
    parser.add_argument("--output", type=Path, required=True, help="a name that ends in .onnx or .safetensors")
    args = parser.read(argv)
    output = args.output.expanduser()
    if output.exists():
        raise UserError(f"{output} exists already. Remove it, or choose another --output.")

    from ..inference.export.onnx import CHECKED_SHAPES, TOLERANCE, export
    from ..models.weights import open_checkpoint
    from ..settings.resolve import combine

    checkpoint = open_checkpoint(args.checkpoint)
    export(checkpoint, combine({}, typed_settings(args), checkpoint), output)
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
    if output.suffix == ".onnx":
        print(f"onnxruntime agrees with PyTorch within {TOLERANCE} at {len(CHECKED_SHAPES)} other shapes.")
    return 0
