"""Serve a page, to this machine only, on which to drop an image and see its boxes."""

from collections.abc import Sequence

from .flags import Parser, typed_settings


def run(argv: Sequence[str]) -> int:
    parser = Parser("demo", __doc__)
    parser.add_weights()
    parser.add_port()
    parser.add_named_settings("Settings", "tile", "image_size", "max_size", "device", "precision")
    args = parser.read(argv)
    settings = typed_settings(args)

    from ..inference.demo import build_page, serve
    from ..workflows.api import load

    serve(build_page(load(args.checkpoint, **settings)), args.port)
    return 0
