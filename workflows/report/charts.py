"""Line charts as inline SVG, drawn at a phone's width so that their text never shrinks."""

import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...inference.drawing import Colour, class_colour
from . import page

Curve = tuple[Sequence[float], Sequence[float]]  # x and y
# Matplotlib's "tab10" without its grey. Each shows on a light and on a dark page.
COLOURS: list[Colour] = [(31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40), (148, 103, 189)]
COLOURS += [(160, 100, 85), (227, 119, 194), (188, 189, 34), (23, 190, 207)]
GREY = (150, 150, 150)
# Text stays text, in black, which the page's style turns into its own text colour.
STYLE: Any = {"svg.fonttype": "none", "font.size": 9.5, "axes.edgecolor": "grey", "grid.color": "grey"}
STYLE |= {"xtick.major.size": 0, "ytick.major.size": 0, "axes.spines.top": False, "axes.spines.right": False}
MARGINS = {"left": 0.13, "right": 0.97, "bottom": 0.18, "top": 0.93}


def chart(title: str, x_label: str, curves: Mapping[str, Curve], others: Iterable[Curve] = ()) -> str:
    """A name keeps its colour from chart to chart, even where its curve is empty. `others` are grey, with no names."""
    colours = {name: COLOURS[n] if n < len(COLOURS) else class_colour(n) for n, name in enumerate(curves)}
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **STYLE}):  # Not the user's own style.
        figure = Figure(figsize=(3.7, 2.5))
        axes = figure.subplots(gridspec_kw=MARGINS)
        for x, y in (others := list(others)):
            axes.plot(x, y, color=_fractions(GREY), alpha=0.4, linewidth=0.7)
        for name, (x, y) in curves.items():
            axes.plot(x, y, color=_fractions(colours[name]), marker="." if len(x) < 30 else "")
        axes.set_xlabel(x_label)
        if x_label == "epoch":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer := io.StringIO(), format="svg", transparent=True, metadata=no_metadata)
    svg = buffer.getvalue()
    entries = [(name, colours[name]) for name, (x, _) in curves.items() if len(x)]
    entries += [(f"the other {len(others)}", GREY)] if others else []
    return f"<figure><strong>{escape(title)}</strong>{svg[svg.index('<svg') :]}{page.legend(entries)}</figure>"


def _fractions(colour: Colour) -> tuple[float, ...]:
    return tuple(value / 255 for value in colour)
