"""Serve a page, to this machine only, on which to drop an image and see its boxes."""

from collections.abc import Sequence

from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("demo", __doc__)
    parser.add_weights()
    parser.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    parser.add_named_settings("Settings", "tile", "image_size", "max_size", "device", "precision")
    args = parser.read(argv)
    settings = typed_settings(args)
    if args.port is not None and not 0 < args.port < 65536:
        parser.error(f"--port must be between 1 and 65535, not {args.port}")

    from ..inference.demo import serve
    from ..workflows.api import load

    serve(load(args.checkpoint, **settings), args.port)
    return 0
