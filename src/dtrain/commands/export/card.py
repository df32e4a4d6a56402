"""The model card of a hub export: `README.md`, which the hub shows as the model's page.

The card is made to be published. So it names no place on a disk and no address, which may hold a credential, and any
text of the user's is set as code, where Markdown and HTML have no effect.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import ResolvedConfig
from dtrain.config.values import flag
from dtrain.models.hub import names
from dtrain.models.weights import Weights
from dtrain.runs import checkpoint, run_files
from dtrain.runs.identity import fixed_settings
from dtrain.runtime import user_code

MARK = "<!-- Written by dtrain export, format 1. -->"
_MOST_CLASSES = 1000
_HUB_DATA = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)", re.ASCII)
_PROBABILITIES = {"classification": "logits.softmax(dim=1)[0]", "multi-label": "logits.sigmoid()[0]"}
_TASKS = {"multi-label": "multi-label image classification", "regression": "regression on images"}
# A run may change these when it continues, but they bear on what its scores mean.
_LISTED_IF_GIVEN = ("val_data", "test_data", "patience", "max_bad_samples")


class Snippet(NamedTuple):
    """The parts of the card's example that depend on the library."""

    imports: str
    loading: str  # given a Pillow `image`, it makes `model`, `classes`, and a `batch` of that one image
    logits: str  # an expression, with `{batch}` in the place of the model's input


def model_card(config: ResolvedConfig, weights: Weights, ema: bool, library: str, snippet: Snippet) -> str:
    """The card's text, for the checkpoint that `weights` came from."""
    path = Path(weights.name)
    state = checkpoint.read(path)
    classes = list(weights.classes or ())
    is_averaged = ema and bool(state["ema"])
    kind = "the moving average of the weights" if is_averaged else "the weights"
    origin = "fine-tuned" if config.pretrained else "trained from scratch"
    data = _public(config.data)

    scores = {}
    if is_averaged == bool(state["ema"]) and config.eval_flip == weights.settings.get("eval_flip", False):
        scores = _scores(state, run_files.read_summary(path.parent.parent))
    settings = {flag(name): _public(value) for name, value in fixed_settings(config).items()}
    settings |= {flag(name): getattr(config, name) for name in ("batch_size", "weight_decay", "seed")}
    settings |= {flag(name): _public(getattr(config, name)) for name in ("optimizer", "schedule")}
    settings |= {flag(name): _public(getattr(config, name)) for name in _LISTED_IF_GIVEN if getattr(config, name)}
    task = _TASKS.get(config.task, "image classification")
    sections = [
        _front_matter(config, library),
        MARK,
        f"# {_code(_public(config.model))}",
        f"A model for {task}, {origin} with dtrain. These are {kind} at step {state['step']}.",
        "## Use",
        _example(config, snippet),
        "## Results",
        _results(scores),
        "## Data",
        f"It was trained on {_code(data)}, for {state['steps_per_epoch']} steps an epoch.",
        *_class_list(classes),
        "## Settings",
        "Settings of speed and of bookkeeping, such as the precision, are not listed. Any other had dtrain's default.",
        _table(("Setting", "Value"), [(_code(name), _code(value)) for name, value in sorted(settings.items())]),
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(config: ResolvedConfig, library: str) -> str:
    """The YAML from which the hub links the model to its library, its base and its data. JSON values are YAML too."""
    fields: dict[str, Any] = {"library_name": library, "pipeline_tag": "image-classification", "tags": ["dtrain"]}
    if config.pretrained is True and names.is_repository(config.model) and not names.folder_of(config.model):
        fields["base_model"], _ = names.hub_id(config.model)
    elif config.pretrained is True and re.fullmatch(r"timm/\w+\.[\w-]+", config.model):  # its name on the hub too
        fields["base_model"] = config.model
    on_the_hub = _HUB_DATA.match(config.data)
    if on_the_hub:
        fields["datasets"] = [on_the_hub[1]]
    return "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items()), "---"])


def _example(config: ResolvedConfig, snippet: Snippet) -> str:
    mode = "L" if config.channels == 1 else "RGB"
    logits = snippet.logits.format(batch="batch")
    if config.eval_flip:
        logits = f"({logits} + {snippet.logits.format(batch='batch.flip(3)')}) / 2"
    ending = "print(logits[0])"
    if config.task in _PROBABILITIES:
        ending = f"probabilities = {_PROBABILITIES[config.task]}\nprint(classes[int(probabilities.argmax())])"
    return f"""\
```python
import torch
from PIL import Image, ImageOps
{snippet.imports}

image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGBA")
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("{mode}")
{snippet.loading}
with torch.no_grad():
    logits = {logits}
{ending}
```"""


def _scores(state: checkpoint.State, summary: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """By split, the scores that the run measured with this very checkpoint's weights."""
    step, best = state["step"], state["progress"]["best"]
    scores: dict[str, Mapping[str, float]] = {}
    if best and best["step"] == step:
        scores["validation"] = {name: value for name, value in best.items() if name != "step"}
    # The test is of the best weights, or without a validation set of the last.
    tested_step = (summary.get("best") or summary).get("step")
    if summary.get("test") and tested_step == step and summary.get("best") == best:
        scores["test"] = summary["test"]
    return scores


def _results(scores: Mapping[str, Mapping[str, float]]) -> str:
    if not scores:
        return "The run recorded no held-out scores for these weights."
    rows = [
        (split, _code(name), f"{value:.6g}")
        for split, of_split in scores.items()
        for name, value in of_split.items()
        if value is not None
    ]
    note = "Accuracies are in percent."
    if "validation" in scores:
        note += " These weights were chosen by their validation score, which is therefore a little optimistic."
    return _table(("Split", "Score", "Value"), rows) + "\n\n" + note


def _class_list(classes: Sequence[str]) -> list[str]:
    if not classes:
        return []
    listed = ", ".join(map(_code, classes[:_MOST_CLASSES]))
    rest = " The others are in `config.json`." if len(classes) > _MOST_CLASSES else ""
    return [f"Its {len(classes)} classes, in the order of the outputs: {listed}.{rest}"]


def _public(value: Any) -> Any:
    """A setting's value, with only the last word of any path, and nothing of an address or a command."""
    if isinstance(value, Mapping):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    if not isinstance(value, str):
        return value
    on_the_hub = _HUB_DATA.match(value)
    if on_the_hub:
        return on_the_hub[0]
    if "://" in value or "pipe:" in value:
        return "remote data"
    is_a_name = value.startswith(("hf/", "timm/")) and not user_code.split_reference(value)
    if is_a_name and not names.folder_of(value):
        return value
    return re.sub(r"^.*/", "", value.rstrip("/"), flags=re.DOTALL)


def _code(value: Any) -> str:
    """`value` as one span of Markdown code, whatever backticks and line breaks it has."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
