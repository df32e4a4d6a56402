"""Drawing sample grids, confusion matrices and bar charts with Pillow. All lengths are in pixels."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

_LINE_HEIGHT = 14
_TILE_WIDTH = 128
_GRID_COLUMNS = 8
_MOST_STACKED = 4  # images shown of a sample that is a stack of them
_MOST_NAMED = 40  # classes that a chart can name legibly
_MOST_CELLS = 1000  # along a side of the confusion matrix
_NAMED_CELL = 36  # the side of a cell that shows its count
_NAME_MARGIN = 120
_BAR_START = 170
_PIXELS_PER_PERCENT = 3
_BLUE = (20, 80, 160)


@functools.cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)  # covers far more scripts than Pillow's own
    except OSError:
        return ImageFont.load_default(11)


def _printable(text: str) -> str:
    """A name that came from a file system may hold bytes that are not UTF-8, which Pillow refuses."""
    return text.encode(errors="replace").decode()


def one_line(text: str) -> str:
    return " ".join(_printable(text).split())


def denormalised(images: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    """Undo the normalisation of a model's input: float [N, C, H, W] on any device to uint8 [N, C, H, W] on the CPU."""
    scale = torch.tensor(std).view(-1, 1, 1)
    shift = torch.tensor(mean).view(-1, 1, 1)
    pixels = (images.cpu().float() * scale + shift) * 255
    return pixels.round().clamp(0, 255).byte()


def grid(images: torch.Tensor, captions: Sequence[str]) -> Image.Image:
    """A sheet of samples, eight to a row, each above its caption.

    Args:
        images: uint8 [N, C, H, W]. If C is a multiple of 3, each three channels are an RGB image, and otherwise each
            channel is a grey one. The first four images of a sample stand side by side.
        captions: One for each sample. A caption may have several lines.
    """
    tiles = [_tile(sample) for sample in images]
    caption_lines = 1 + max(caption.count("\n") for caption in captions)
    card_width = tiles[0].width + 4
    card_height = tiles[0].height + caption_lines * _LINE_HEIGHT + 6
    columns = min(len(tiles), _GRID_COLUMNS)
    rows = math.ceil(len(tiles) / columns)

    sheet = Image.new("RGB", (columns * card_width, rows * card_height), "white")
    for number, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        card = Image.new("RGB", (card_width, card_height), "white")  # its edge cuts off a long caption
        card.paste(tile)
        ImageDraw.Draw(card).text((0, tile.height + 1), _printable(caption), fill="black", font=font(), spacing=2)
        row, column = divmod(number, columns)
        sheet.paste(card, (column * card_width, row * card_height))
    return sheet


def _tile(sample: torch.Tensor) -> Image.Image:
    """One sample, uint8 [C, H, W], as an RGB image of the grid's size."""
    channels, height, width = sample.shape
    channels_per_image = 3 if channels % 3 == 0 else 1
    stacked = sample.split(channels_per_image)[:_MOST_STACKED]
    side_by_side = torch.cat(stacked, dim=2).expand(3, -1, -1)
    picture = Image.fromarray(side_by_side.permute(1, 2, 0).contiguous().numpy())

    tile_height = max(1, min(4 * _TILE_WIDTH, _TILE_WIDTH * height // width))
    # A small image keeps its square pixels, as the model sees them.
    resample = Image.Resampling.NEAREST if height < _TILE_WIDTH else Image.Resampling.BILINEAR
    return picture.resize((_TILE_WIDTH * len(stacked), tile_height), resample)


def confusion(true: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """A confusion matrix. Rows are the true classes, and each cell is shaded by its share of its row.

    Up to 40 classes, the picture shows names and counts. Past 1,000, neighbouring classes share a cell.

    Args:
        true: Each sample's class number, int [N].
        predicted: Each sample's predicted class number, int [N].
        classes: The names of the classes.
    """
    side = min(len(classes), _MOST_CELLS)
    counts = np.zeros((side, side), np.int64)
    np.add.at(counts, (true * side // len(classes), predicted * side // len(classes)), 1)
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    if side > _MOST_NAMED:
        return _shade(shares, cell=_MOST_CELLS // side)

    matrix = _shade(shares, cell=_NAMED_CELL)
    sheet = Image.new("RGB", (_NAME_MARGIN + matrix.width, _NAME_MARGIN + matrix.height), "white")
    sheet.paste(matrix, (_NAME_MARGIN, _NAME_MARGIN))
    _draw_class_names(sheet, classes)
    pen = ImageDraw.Draw(sheet)
    pen.text((4, _NAME_MARGIN - 32), "rows: true\ncolumns: predicted", fill="grey", font=font())
    for row, column in zip(*counts.nonzero(), strict=True):
        centre = (_NAME_MARGIN + (column + 0.5) * _NAMED_CELL, _NAME_MARGIN + (row + 0.5) * _NAMED_CELL)
        colour = "white" if shares[row, column] > 0.4 else "black"
        pen.text(centre, str(counts[row, column]), fill=colour, font=font(), anchor="mm")
    return sheet


def _shade(shares: np.ndarray, cell: int) -> Image.Image:
    """Square cells from white for 0 to blue for 1. The square root makes a rare confusion visible."""
    colours = 255 - np.sqrt(shares)[..., None] * (255 - np.array(_BLUE))
    return Image.fromarray(colours.astype(np.uint8).repeat(cell, axis=0).repeat(cell, axis=1))


def _draw_class_names(sheet: Image.Image, classes: Sequence[str]) -> None:
    for number, name in enumerate(classes):
        label = Image.new("RGB", (_NAME_MARGIN, _NAMED_CELL), "white")
        ImageDraw.Draw(label).text((4, _NAMED_CELL // 2), one_line(name), fill="black", font=font(), anchor="lm")
        offset = _NAME_MARGIN + number * _NAMED_CELL
        sheet.paste(label, (0, offset))
        sheet.paste(label.rotate(90, expand=True), (offset, 0))


def bars(percentages: Sequence[tuple[str, float]]) -> Image.Image:
    """A chart with one horizontal bar for each of the first 40 pairs of a name and a percentage."""
    shown = percentages[:_MOST_NAMED]
    row_height = _LINE_HEIGHT + 4
    sheet = Image.new("RGB", (520, len(shown) * row_height + 4), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (name, percent) in enumerate(shown):
        top = number * row_height + 4
        bar_end = _BAR_START + _PIXELS_PER_PERCENT * percent
        pen.text((4, top), one_line(name)[:24], fill="black", font=font())
        pen.rectangle((_BAR_START, top, bar_end, top + _LINE_HEIGHT - 1), fill=_BLUE)
        pen.text((bar_end + 5, top), f"{percent:.1f}%", fill="black", font=font())
    return sheet
