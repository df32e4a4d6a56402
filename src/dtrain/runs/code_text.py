"""The text of the user's code, which together with its behaviour (`engine/behaviour.py`) tells one run from another.

A run records a flat dict:

    {"model": DIGEST, "model imports blocks.py": DIGEST, "loss": DIGEST, "loss.gamma": "5"}

For `file.py:function` it has the file, and the modules beside it that were imported by the end of the trial step. For
an object from Python it has the source, and the plain values that the object holds itself. Callbacks do not count,
nor do metrics that `--best-by` does not name.
"""

import functools
import inspect
import numbers
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from dtrain.config import Config
from dtrain.config.values import flag, name_of
from dtrain.runs.parts import Objects
from dtrain.runtime import user_code
from dtrain.runtime.seeding import digest

Texts = dict[str, str]
_IMPORTS = " imports "


def of_files(config: Config) -> Texts:
    """The text of each file that a setting names, and of every metric's."""
    return {name: _text_of(file) for name, file in _files(config).items()}


def of_objects(objects: Objects) -> Texts:
    """The same for what was passed in from Python. Call it before any of that has run, and changed its own values."""
    texts = {}
    for name, part in objects.by_setting.items():
        if name == "data":  # its attributes are paths and caches, and its samples speak for it
            texts[name] = digest(*map(_source_of, _datasets_in(part)))
        else:
            texts |= _of_object(name, part)
    for name, metric in objects.metrics.items():
        texts |= _of_object(f"metric {name}", metric)
    return texts


def recorded(texts: Texts, config: Config, counted_metrics: Collection[str]) -> Texts:
    """What a run stores of `texts`, with the modules that its files have imported. Call it after the trial step."""
    counted = {f"metric {name}" for name in counted_metrics}
    kept = {key: text for key, text in texts.items() if not key.startswith("metric ") or key.split(".")[0] in counted}
    files = {name: file for name, file in _files(config).items() if name in kept}
    uncounted = [user_code.split_reference(text) for text in (*config.callback, *config.metric)]
    other_files = {reference.file for reference in uncounted if reference} - set(files.values())
    for name, file in files.items():
        for module in user_code.imported_beside(file, but_not_by=other_files):
            kept[f"{name}{_IMPORTS}{module.relative_to(file.parent)}"] = _text_of(module)
    return kept


def changed(before: Texts, now: Texts, config: Config) -> list[str]:
    """The keys of a run's record whose text is another now. Its modules are read, and not imported."""
    files, found = _files(config), []
    for key, text in before.items():
        name, _, module = key.partition(_IMPORTS)
        text_now = _text_of(files[name].parent / module) if module and name in files else now.get(key)
        if text_now != text:
            found.append(key)
    return found


def setting_of(key: str) -> str:
    return key.split()[0].split(".")[0]


def in_words(key: str) -> str:
    name, _, module = key.partition(_IMPORTS)
    part = "the metric that --best-by names" if setting_of(key) == "metric" else flag(setting_of(key))
    if module:
        return f"the module {module}, which {part} imports"
    return f"{name}, as passed in from Python" if "." in name else f"the code of {part}"


def digest_of_file(setting: str | None) -> str | None:
    """Of the file's text, if the setting is `file.py:function`."""
    reference = user_code.split_reference(setting)
    return _text_of(reference.file) if reference else None


def _files(config: Config) -> dict[str, Path]:
    named = dict(vars(config))
    for text in config.metric:
        if reference := user_code.split_reference(text):
            named[f"metric {reference.function}"] = text
    return {name: reference.file for name, text in named.items() if (reference := user_code.split_reference(text))}


def _text_of(file: Path) -> str:
    try:
        return digest(file.read_bytes().replace(b"\r\n", b"\n"))
    except OSError:  # loading the file reports that
        return "missing"


def _of_object(name: str, part: Any) -> Texts:
    values: dict[str, Any] = {}
    if isinstance(part, functools.partial):
        values = {f"argument {place}": value for place, value in enumerate(part.args, 1)} | part.keywords
        part = part.func
    if inspect.isfunction(part):
        values = _defaults_and_closure(part) | values
    elif not inspect.isclass(part):
        attributes = getattr(getattr(part, "__self__", part), "__dict__", {})
        values |= {key: value for key, value in attributes.items() if not key.startswith("_") and key != "training"}
    plain = {f"{name}.{key}": str(value) for key, value in values.items() if _is_plain(value)}
    return {name: _source_of(part), **plain}


def _defaults_and_closure(function: Any) -> dict[str, Any]:
    values = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(item, numbers.Number | str) for item in value)
    return value is None or isinstance(value, numbers.Number | str)


def _source_of(part: Any) -> str:
    """A digest of a function's source or of its class's. A library's, or one without a file, counts by its name."""
    definition = part if inspect.isroutine(part) or inspect.isclass(part) else type(part)
    with suppress(OSError, TypeError):
        if not user_code.is_installed(inspect.getfile(definition)):
            return digest(inspect.getsource(definition))
    return digest(name_of(definition))


def _datasets_in(data: Any) -> list[Any]:
    if isinstance(data, Mapping):
        datasets = list(data.values())
    else:
        datasets = list(data[:3]) if isinstance(data, tuple) else [data]
    return [dataset.dataset if isinstance(dataset, Subset) else dataset for dataset in datasets]
