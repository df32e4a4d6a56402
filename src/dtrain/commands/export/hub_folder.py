"""`--format hub`: a folder that timm or transformers loads, ready for `hf upload`."""

import shutil
import tempfile
from pathlib import Path
from types import ModuleType

from torch import nn

from dtrain.commands.export import card, for_timm, for_transformers
from dtrain.commands.export.checks import check_outputs, trial_images
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.hub import names
from dtrain.models.hub.of_transformers import TransformersModel
from dtrain.models.hub.repository import file_digest
from dtrain.models.outputs import set_eval_flip
from dtrain.models.weights import Weights
from dtrain.runs import ancestry
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest

_FILES = ("README.md", "config.json", "model.safetensors", "preprocessor_config.json")


def write(folder: Path, model: nn.Module, config: ResolvedConfig, weights: Weights, ema: bool) -> float:
    """Write `folder` if the library's own loader gives the model's outputs. Return the largest difference."""
    _check_destination(folder, config)
    library: ModuleType = for_transformers if isinstance(model, TransformersModel) else for_timm
    set_eval_flip(model, False)  # it is no part of the architecture, so the card's snippet does the mirroring
    with tempfile.TemporaryDirectory(prefix="dtrain-export-") as temporary:
        draft = Path(temporary)
        library.save(draft, model, config, list(weights.classes or ()), weights.outputs or 1)
        gap = check_outputs(model, library.load(draft), trial_images(config), "hub")

        caveats = _caveats(config, library.CROP_MODES)
        for caveat in caveats:
            log.warning(caveat)
        text = card.model_card(config, weights, ema, library.NAME, library.snippet(model), caveats)
        (draft / "README.md").write_text(text, encoding="utf-8", errors="replace")
        _copy_files(draft, folder)
    file = folder / "model.safetensors"  # `--pretrained FOLDER` knows it by one hash, and `--model FOLDER` by the other
    ancestry.keep_record(weights, [digest(file.read_bytes()), file_digest([file])], config)
    return gap


def _check_destination(folder: Path, config: ResolvedConfig) -> None:
    """Only an earlier export may be replaced, and not the one that this run started from."""
    if folder.is_file():
        raise UserError(f"--out {folder} is a file, and --format hub writes a folder. Choose another --out.")
    readme = folder / "README.md"
    is_an_export = readme.is_file() and card.MARK.encode() in readme.read_bytes()
    taken = [name for name in _FILES if (folder / name).exists()]
    if taken and not is_an_export:
        raise UserError(f"{folder} has a {taken[0]} that dtrain did not write. Choose another --out.")
    origins = [names.folder_of(config.model), config.pretrained]
    if folder.resolve() in [Path(origin).resolve() for origin in origins if isinstance(origin, str | Path)]:
        raise UserError(f"{folder} holds the model that this run started from. Choose another --out.")


def _caveats(config: ResolvedConfig, crop_modes: tuple[str, ...]) -> list[str]:
    """The ways in which the run prepared an image that the library's preprocessing cannot express."""
    channels, height, width = config.eval_input_shape
    caveats = []
    if config.eval_transform:
        caveats.append("The run had an evaluation transform of its own, which is not part of this export.")
    if config.pixel_range:
        low, high = config.pixel_range
        caveats.append(f"The run mapped pixel values from {low:g} to {high:g} onto 0 to 255. Do the same first.")
    if channels not in (1, 3):
        caveats.append(f"The model takes {channels} channels, so you must stack and normalise its input yourself.")
    if config.crop_mode not in crop_modes or (config.crop_mode == "center-floor" and height != width):
        caveats.append(
            f"The run fitted images to {height}x{width} with the crop mode {config.crop_mode}, which this library "
            "only approximates. Its outputs for an image file may therefore differ from the run's."
        )
    return caveats


def _copy_files(draft: Path, folder: Path) -> None:
    # The card comes first, so that an interrupted export is still recognised as one, and can be made again.
    written = sorted(draft.iterdir(), key=lambda path: path.name != "README.md")
    for path in written:
        with path.open("rb") as source, output(folder / path.name) as target:
            shutil.copyfileobj(source, target)
    for name in set(_FILES) - {path.name for path in written}:  # of an earlier export, for the other library
        (folder / name).unlink(missing_ok=True)
