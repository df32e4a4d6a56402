"""Sample grids and confusion matrices as pictures."""

import functools
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

_TILE, _LINE, _COLUMNS = 128, 14, 8
_MOST_CELLS, _MOST_NAMED = 1000, 40


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    with suppress(OSError):  # covers far more scripts than Pillow's own
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    return ImageFont.load_default(11)


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def denormalised(images: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    scale, shift = (torch.tensor(values).view(-1, 1, 1) for values in (std, mean))
    return ((images.cpu().float() * scale + shift) * 255).round().clamp(0, 255).byte()


def grid(images: torch.Tensor, captions: Sequence[str]) -> Image.Image:
    """images: uint8 [N, C, H, W]. Stacked images stand side by side."""
    count, channels, height, width = images.shape
    colours = 1 if channels % 3 else 3
    strips = images.reshape(count, -1, colours, height, width)[:, :4].permute(0, 3, 1, 4, 2).flatten(2, 3)
    tile = (_TILE * min(4, channels // colours), max(1, min(4 * _TILE, _TILE * height // width)))
    lines = 1 + max(caption.count("\n") for caption in captions)
    across, cell = min(count, _COLUMNS), (tile[0] + 4, tile[1] + lines * _LINE + 6)
    sheet = Image.new("RGB", (across * cell[0], -(-count // across) * cell[1]), "white")
    for n, (strip, caption) in enumerate(zip(strips, captions, strict=True)):
        card = Image.new("RGB", cell, "white")
        resample = Image.Resampling.NEAREST if height < _TILE else Image.Resampling.BILINEAR
        card.paste(Image.fromarray(strip.expand(-1, -1, 3).contiguous().numpy()).resize(tile, resample))
        ImageDraw.Draw(card).text((0, tile[1] + 1), _printable(caption), "black", _font(), spacing=2)
        sheet.paste(card, (n % across * cell[0], n // across * cell[1]))
    return sheet


def confusion(true: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Rows are true classes, each shaded as a share of its row. Past 1,000 classes, neighbours share a cell."""
    side = min(len(classes), _MOST_CELLS)
    counts = np.zeros((side, side), np.int64)
    np.add.at(counts, (true * side // len(classes), predicted * side // len(classes)), 1)
    shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
    cell, margin = (36, 120) if side <= _MOST_NAMED else (_MOST_CELLS // side, 0)
    shaded = (255 - np.sqrt(shares)[..., None] * (235, 175, 95)).astype(np.uint8)
    sheet = Image.new("RGB", (margin + side * cell,) * 2, "white")
    sheet.paste(Image.fromarray(shaded.repeat(cell, 0).repeat(cell, 1)), (margin, margin))
    if margin:
        for n, name in enumerate(classes):
            label = Image.new("RGB", (margin, cell), "white")
            ImageDraw.Draw(label).text((4, cell // 2), " ".join(_printable(name).split()), "black", _font(), "lm")
            sheet.paste(label, (0, margin + n * cell))
            sheet.paste(label.rotate(90, expand=True), (margin + n * cell, 0))
        pen = ImageDraw.Draw(sheet)
        pen.text((4, margin - 32), "rows: true\ncolumns: predicted", "grey", _font())
        for row, column in zip(*counts.nonzero(), strict=True):
            centre = (margin + (column + 0.5) * cell, margin + (row + 0.5) * cell)
            pen.text(centre, str(counts[row, column]), "white" if shares[row, column] > 0.4 else "black", _font(), "mm")
    return sheet


def bars(percentages: Sequence[tuple[str, float]]) -> Image.Image:
    """The first 40 of (name, percent)."""
    shown, row = percentages[:_MOST_NAMED], _LINE + 4
    sheet = Image.new("RGB", (520, len(shown) * row + 4), "white")
    pen = ImageDraw.Draw(sheet)
    for n, (name, percent) in enumerate(shown):
        pen.text((4, n * row + 4), " ".join(_printable(name).split())[:24], "black", _font())
        pen.rectangle((170, n * row + 4, 170 + 3 * percent, (n + 1) * row - 1), (20, 80, 160))
        pen.text((175 + 3 * percent, n * row + 4), f"{percent:.1f}%", "black", _font())
    return sheet
