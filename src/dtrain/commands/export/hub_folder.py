"""`--format hub`: a folder that timm or transformers loads, ready for `hf upload`."""

import shutil
import tempfile
from pathlib import Path
from types import ModuleType

from torch import nn

from dtrain.commands.export import card, for_transformers
from dtrain.commands.export.checks import OTHER_FORMATS, check_outputs, trial_images
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.head_and_stem import set_eval_flip
from dtrain.models.hub.repository import file_digest
from dtrain.models.weights import Weights
from dtrain.runs import ancestry
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest

FILES = ("README.md", "config.json", "model.safetensors", "preprocessor_config.json")


def write(folder: Path, model: nn.Module, config: ResolvedConfig, weights: Weights, ema: bool) -> float:
    """Write `folder` if the library's own loader gives the model's outputs. Return the largest difference."""
    from dtrain.commands.export import for_timm  # timm takes a while to import, and the other formats need none of it

    _check_destination(folder)
    library: ModuleType = for_transformers if for_transformers.takes(model) else for_timm
    _check_preprocessing(config, library)
    set_eval_flip(model, False)  # it is no part of the architecture, so the card's snippet does the mirroring
    with tempfile.TemporaryDirectory(prefix="dtrain-export-") as temporary:
        draft = Path(temporary)
        library.save(draft, model, config, list(weights.classes or ()), weights.outputs or 1)
        gap = check_outputs(model, library.load(draft), trial_images(config), "hub")

        text = card.model_card(config, weights, ema, library.NAME, library.snippet())
        (draft / "README.md").write_text(text, encoding="utf-8", errors="replace")
        _copy_files(draft, folder)
    file = folder / "model.safetensors"  # `--pretrained FOLDER` knows it by one hash, and `--model FOLDER` by the other
    ancestry.keep_record(weights, [digest(file.read_bytes()), file_digest([file])], config)
    return gap


def _check_destination(folder: Path) -> None:
    """Only an earlier export may be replaced."""
    if folder.is_file():
        raise UserError(f"--out {folder} is a file, and --format hub writes a folder. Choose another --out.")
    readme = folder / "README.md"
    is_an_export = readme.is_file() and card.MARK.encode() in readme.read_bytes()
    taken = [name for name in FILES if (folder / name).exists()]
    if taken and not is_an_export:
        raise UserError(f"{folder} has a {taken[0]} that dtrain did not write. Choose another --out.")


def _check_preprocessing(config: ResolvedConfig, library: ModuleType) -> None:
    """Refuse a run that prepared its images in a way which the library cannot be told."""
    channels, height, width = config.eval_input_shape
    is_centred = config.crop_mode.startswith("center")
    obstacles = {
        "--eval-transform": config.eval_transform,
        "--pixel-range": config.pixel_range,
        f"--channels {channels}": channels not in library.CHANNELS,
        "--crop-mode border": config.crop_mode == "border" and library is for_transformers,
        f"centre crop of {height}x{width}": is_centred and height != width and library is for_transformers,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise UserError(
                f"The preprocessing of {library.NAME}, as in a pipeline, cannot follow this run's {obstacle}. "
                f"{OTHER_FORMATS}"
            )
    if is_centred and config.crop_mode != library.CENTRE_CROP:
        log.warning(f"{library.NAME} rounds the offset of a centre crop in another way, by up to one pixel.")


def _copy_files(draft: Path, folder: Path) -> None:
    # The card comes first, so that an interrupted export is still recognised as one, and can be made again.
    written = sorted(draft.iterdir(), key=lambda path: path.name != "README.md")
    for path in written:
        with path.open("rb") as source, output(folder / path.name) as target:
            shutil.copyfileobj(source, target)
    for name in set(FILES) - {path.name for path in written}:  # of an earlier export, for the other library
        (folder / name).unlink(missing_ok=True)
