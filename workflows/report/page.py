"""The parts of a self-contained HTML page. Every function escapes the text that it is given."""

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

Curve = tuple[Sequence[float], Sequence[float]]
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2024; max-width: 1180px; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d8dce0 }
.row { display: flex; flex-wrap: wrap; gap: 1rem; align-items: start }
.scroll { overflow: auto; max-height: 80vh }
figure { margin: 0 } figure img, figure svg { max-width: 100%; height: auto }
figcaption, .note { color: #59616b; font-size: 13px; overflow-wrap: anywhere }
table { border-collapse: collapse } td, th { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #eceef0 }
tr > :first-child { text-align: left } thead th { position: sticky; top: 0; background: white }
"""


def page(title: str, parts: Iterable[str]) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title><style>{STYLE}</style>'
    body = heading(title, 1) + "".join(parts)
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def row(parts: Iterable[str]) -> str:
    return f'<div class="row">{"".join(parts)}</div>'


def table(columns: Sequence[str], rows: Sequence[Sequence[object]], shades: np.ndarray | None = None) -> str:
    """`shades` [rows, columns - 1], from 0 to 1, tints the cells after each row's first."""

    def cell(i: int, j: int, value: object) -> str:
        tint = (
            f' style="background:rgba(31,119,180,{0.6 * shades[i, j - 1]:.2f})"'
            if shades is not None and j and value
            else ""
        )
        return f"<td{tint}>{escape(str(value))}</td>"

    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join(
        f"<tr>{''.join(cell(i, j, value) for j, value in enumerate(cells))}</tr>" for i, cells in enumerate(rows)
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def picture(image: Image.Image, caption: str) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    inside = f'<img src="{source}" alt="{escape(caption)}"><figcaption>{escape(caption)}</figcaption>'
    return f'<figure style="width:{image.width}px">{inside}</figure>'


def chart(title: str, x_label: str, curves: Mapping[str, Curve], faint: Iterable[Curve] = ()) -> str:
    """Lines as inline SVG. A name keeps its colour from chart to chart, even where its curve is empty."""
    # Text stays text, so the browser draws every alphabet, and `$` is never taken for mathematics.
    settings: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(settings), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(5.9, 3.4), layout="constrained")
        axes = figure.subplots()
        for x, y in faint:
            axes.plot(x, y, color="0.85", linewidth=0.7)
        lines = {name: axes.plot(x, y, marker="." if len(x) < 30 else "")[0] for name, (x, y) in curves.items()}
        shown = [name for name, (x, _) in curves.items() if len(x)]
        axes.legend([lines[name] for name in shown], shown, frameon=False)
        axes.set(title=title, xlabel=x_label)
        if x_label == "epoch":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.savefig(
            buffer := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = buffer.getvalue()
    return f"<figure>{svg[svg.index('<svg') :]}</figure>"
