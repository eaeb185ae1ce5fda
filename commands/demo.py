"""Serve a page, to this machine only, on which to drop a photo, see its boxes and save them."""

from collections.abc import Sequence

from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("demo", __doc__)
    parser.add_weights()
    parser.add_port()
    parser.add_named_settings("Settings", "tile", "image_size", "max_size", "device", "precision", "runtime")
    args = parser.read(argv)
    settings = typed_settings(args)

    from ..inference.demo.detect import DetectionDemo
    from ..inference.demo.server import serve
    from ..workflows.api import load

    serve(DetectionDemo(load(args.checkpoint, **settings), args.checkpoint), args.port)
    return 0
