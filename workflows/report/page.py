"""The parts of a self-contained HTML page. Every function escapes the text that it is given."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from ...inference.drawing import Colour


def page(title: str, parts: Iterable[str]) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    style = Path(__file__).with_suffix(".css").read_text("utf-8")
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title><style>{style}</style>'
    body = heading(title, 1) + "".join(parts)
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def notice(text: str) -> str:
    """A note that must not be overlooked."""
    return f'<p class="notice">{escape(text)}</p>'


def grid(parts: Iterable[str]) -> str:
    """As many columns as fit: three on a laptop and one on a phone."""
    return f'<div class="grid">{"".join(parts)}</div>'


def legend(entries: Iterable[tuple[str, Colour]]) -> str:
    items = (f'<li><i style="background:rgb{tuple(colour)}"></i>{escape(name)}</li>' for name, colour in entries)
    return f'<ul class="legend">{"".join(items)}</ul>'


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], wide: bool = False) -> str:
    """A row's first cell is its title. The rows of a `wide` table become cards on a phone."""

    def row(title: object, *values: object) -> str:
        cells = zip(columns[1:], values, strict=True)
        inside = "".join(f'<td data-column="{escape(column)}">{escape(str(value))}</td>' for column, value in cells)
        return f"<tr><th>{escape(str(title))}</th>{inside}</tr>"

    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join(row(*cells) for cells in rows)
    return f'<table class="{"wide" if wide else ""}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def matrix(row_titles: Sequence[str], column_titles: Sequence[str], counts: np.ndarray) -> str:
    """Counts [rows, columns], each tinted by its share of its row."""

    def row(title: str, values: list[int]) -> str:
        total, cells = sum(values), []
        for column, count in zip(column_titles, values, strict=True):
            tint = f"background:rgba(31,119,180,{0.1 + 0.5 * count / max(total, 1):.2f})"
            cells.append(f'<td style="{tint}" title="{escape(f"{title}: {column}")}">{count}</td>' if count else "<td>")
        return f"<tr><th><span>{escape(title)}</span></th>{''.join(cells)}</tr>"

    head = "".join(f"<th><span>{escape(title)}</span></th>" for title in column_titles)
    body = "".join(map(row, row_titles, counts.tolist()))
    return f'<div class="matrix" tabindex="0"><table><thead><tr><th>{head}</thead><tbody>{body}</tbody></table></div>'


def figure(title: str, pictures: Sequence[Image.Image], caption: str, labels: Sequence[str] = ()) -> str:
    """Pictures side by side, under a title. Each may have a label of its own."""

    def embedded(picture: Image.Image, label: str) -> str:
        picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
        source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        image = f'<img src="{source}" width="{picture.width}" height="{picture.height}" alt="{escape(label or title)}">'
        return f"<div>{image}{escape(label)}</div>"

    panels = "".join(map(embedded, pictures, labels or [""] * len(pictures)))
    inside = f'<strong>{escape(title)}</strong><div class="pictures">{panels}</div>'
    return f"<figure>{inside}<figcaption>{escape(caption)}</figcaption></figure>"
