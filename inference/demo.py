"""The demo page: drop an image, move the threshold, see the boxes."""

import json
from dataclasses import replace
from typing import Any

from PIL import Image

from ..util.errors import UserError, import_extra
from .predictor import Detections, Predictor


def build_page(predictor: Predictor) -> Any:
    gradio = import_extra("gradio", "demo")

    def show(found: Detections | None, threshold: float) -> tuple[Image.Image | None, str]:
        if found is None:
            return None, ""
        count = int((found.scores >= threshold).sum())
        columns = {name: getattr(found, name)[:count] for name in ("boxes", "scores", "labels", "names")}
        kept = replace(found, points=None if found.points is None else found.points[:count], **columns)
        lines = (
            f"{row['score']:.2f}  {row['name']}  {json.dumps(row.get('points', row['box']))}" for row in kept.to_list()
        )
        return kept.draw(), "\n".join([f"{count} found", *lines])

    def detect(path: str | None, threshold: float) -> tuple[Detections | None, Image.Image | None, str]:
        """The model runs once for each image. The slider only filters."""
        try:
            found = predictor.predict(path, threshold=0) if path else None
        except UserError as error:
            return None, None, str(error)
        return found, *show(found, threshold)

    with gradio.Blocks(title="WB-DETR", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        found = gradio.State()
        with gradio.Row():
            with gradio.Column():
                image = gradio.Image(label="Image", type="filepath", image_mode=None, sources=["upload", "clipboard"])
                threshold = gradio.Slider(
                    0, 1, int(100 * predictor.threshold) / 100, step=0.01, label="Score threshold"
                )
            with gradio.Column():
                picture = gradio.Image(label="Detections", interactive=False, format="jpeg")
                listing = gradio.Textbox(
                    label="Score, class and box", lines=6, max_lines=12, interactive=False, autoscroll=False
                )
        image.change(detect, [image, threshold], [found, picture, listing])
        threshold.change(
            show, [found, threshold], [picture, listing], trigger_mode="always_last", show_progress="hidden"
        )
    return page


def serve(page: Any, port: int | None) -> None:
    """Blocks until Ctrl-C. Only this machine can reach the page."""
    # System fonts, because the default theme would fetch its own from the web.
    theme = import_extra("gradio", "demo").themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    try:
        page.launch(
            server_name="127.0.0.1", server_port=port, share=False, run_history=False, theme=theme, footer_links=[]
        )
    except OSError:
        raise UserError(f"Port {port or 7860} is taken. Choose another with --port.") from None
