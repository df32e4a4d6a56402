"""Drawing curves whose axes both run from 0 to 1, with Pillow. All lengths are in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from dtrain.runtime.pictures import font, one_line

_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#7f7f7f",
    "#bcbd22",
    "#17becf",
)
MOST_LINES = len(_COLOURS)
_SIDE = 400
_MARGIN = 56
_LEGEND_WIDTH = 200


class Line(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray


def draw(lines: Sequence[Line], title: str, x_name: str, y_name: str) -> Image.Image:
    """A chart of up to `MOST_LINES` lines, with a legend."""
    sheet = Image.new("RGB", (_MARGIN + _SIDE + _LEGEND_WIDTH, 2 * _MARGIN + _SIDE), "white")
    pen = ImageDraw.Draw(sheet)
    left, top, right, bottom = _MARGIN, _MARGIN, _MARGIN + _SIDE, _MARGIN + _SIDE
    pen.text((left, 8), title, fill="black", font=font())
    pen.text((left - 28, top - 24), y_name, fill="black", font=font())
    pen.text((left + _SIDE / 2, bottom + 32), x_name, fill="black", font=font(), anchor="mm")
    for tick in np.linspace(0, 1, 6).tolist():
        x, y = left + tick * _SIDE, bottom - tick * _SIDE
        pen.line((x, top, x, bottom), fill="#dddddd")
        pen.line((left, y, right, y), fill="#dddddd")
        pen.text((x, bottom + 12), f"{tick:.1f}", fill="black", font=font(), anchor="mm")
        pen.text((left - 8, y), f"{tick:.1f}", fill="black", font=font(), anchor="rm")

    for number, (line, colour) in enumerate(zip(lines, _COLOURS, strict=False)):
        points = np.stack([left + line.x * _SIDE, bottom - line.y * _SIDE], 1)
        pen.line(points.ravel().tolist(), fill=colour, width=2)
        y = top + 8 + 18 * number
        pen.line((right + 12, y, right + 28, y), fill=colour, width=3)
        pen.text((right + 34, y), one_line(line.name)[:26], fill="black", font=font(), anchor="lm")
    return sheet
