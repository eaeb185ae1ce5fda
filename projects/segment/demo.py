"""The demo page: drop an image, click two corners, see the mask."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from ...inference.drawing import class_colour, draw_objects
from ...inference.sources import source_picture
from ...util.errors import UserError, import_extra
from . import masks
from .evaluate import draw_masks
from .segmenter import Embedded, Segmenter

FIRST_CORNER, SECOND_CORNER = "Click one corner of the object.", "Now click the opposite corner."


@dataclass
class Visit:
    """One visitor's image, and the corner that waits for its opposite."""

    picture: Image.Image
    embedded: Embedded
    corner: list[int] | None = None


def build_page(segmenter: Segmenter) -> Any:
    gradio = import_extra("gradio", "demo")

    def open_image(path: str | None) -> tuple[Visit | None, Image.Image | None, str]:
        """The slow half of SAM runs once for each image."""
        try:
            visit = Visit(source_picture(path), segmenter.embed(path)) if path else None
        except UserError as error:
            return None, None, str(error)
        return (visit, visit.picture, FIRST_CORNER) if visit else (None, None, "")

    def click(visit: Visit | None, event: Any) -> tuple[Image.Image | None, str]:
        if visit is None:
            return None, ""
        picture, colour = visit.picture.copy(), class_colour(1)
        if visit.corner is None:
            visit.corner = event.index
            return draw_objects(picture, [event.index * 2], [""], [colour], [[event.index]]), SECOND_CORNER
        (x1, x2), (y1, y2) = map(sorted, zip(visit.corner, event.index, strict=True))
        visit.corner, rles = None, segmenter.segment(visit.embedded, [[x1, y1, x2, y2]])
        note = f"The mask in {x1} {y1} {x2} {y2} covers {masks.decode(rles[0]).sum():,} pixels. {FIRST_CORNER}"
        return draw_objects(draw_masks(picture, rles), [[x1, y1, x2, y2]], [""], [colour]), note

    click.__annotations__["event"] = gradio.SelectData  # Gradio passes the click to the argument of this type.
    with gradio.Blocks(title="Boxes to masks", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        visit = gradio.State()
        with gradio.Row():
            with gradio.Column(scale=1):
                image = gradio.Image(label="Image", type="filepath", image_mode=None, sources=["upload", "clipboard"])
                note = gradio.Textbox(label="Next", lines=2, interactive=False)
            with gradio.Column(scale=2):
                canvas = gradio.Image(label="Mask", interactive=False, format="jpeg", elem_id="canvas")
        image.change(open_image, image, [visit, canvas, note])
        canvas.select(click, visit, [canvas, note], show_progress="hidden")
    return page
