"""The files of a model's repository, in a local folder or in the hub's cache."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from dtrain.config.text_files import read_text
from dtrain.errors import UserError
from dtrain.models.hub import names
from dtrain.runtime.logs import slow_call
from dtrain.runtime.seeding import digest

_MAX_JSON_BYTES = 20_000_000  # a config names every class
# In order of preference. An index lists the files of weights that are split into several.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# How a `config.json` names dtrain's tasks. One that names none is for classification.
PROBLEM_TYPES = {"multi-label": "multi_label_classification", "regression": "regression"}
_may_fetch_weights = ContextVar("may_fetch_weights", default=True)


@contextmanager
def leaving_weights_on_the_hub() -> Iterator[None]:
    """For a dry run. Within this block, weights are not downloaded just for their digest, which is then empty."""
    token = _may_fetch_weights.set(False)
    try:
        yield
    finally:
        _may_fetch_weights.reset(token)


class Repository:
    """What `--model name` points to.

    The hub is asked only for files that its cache lacks. So a job on a node without a network finds what `dtrain
    submit` fetched, and a run that is continued is not surprised by a newer upload. All files are of one commit.

    Attributes:
        name: The value of `--model`.
        folder: Where the files are, or will be once they are fetched.
        config: The contents of `config.json`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        folder = names.folder_of(name)
        self._is_local = folder is not None
        if folder is None:
            config_file = self._download("config.json", revision=names.hub_id(name)[1])
            if config_file is None:
                raise UserError(f"--model {name} has no config.json, so neither timm nor transformers can build it.")
            folder = config_file.parent
        elif not (folder / "config.json").is_file():
            raise UserError(
                f"--model {name}: there is no {folder / 'config.json'}. Check the path. A run's folder or a weights "
                "file goes to --pretrained."
            )
        self.folder = folder
        self.config = read_json(folder / "config.json")

    def file(self, file_name: str) -> Path | None:
        """The path of one file, which is fetched if need be; or None if the repository has no such file."""
        path = self.folder / file_name
        if path.is_file():
            return path
        if self._is_local:
            return None
        return self._download(file_name, revision=self.folder.name)  # the cache names a folder after its commit

    def weights_digest(self) -> str:
        """What tells these weights from any others."""
        if self._is_local or self._weights_at_hand() or _may_fetch_weights.get():
            return file_digest(self.weights_files())
        return ""

    def _weights_at_hand(self) -> list[str]:
        return [name for name in _WEIGHTS if (self.folder / name).is_file()]

    def weights_files(self) -> list[Path]:
        """The file of the weights, or all of them if there are several."""
        found = next(filter(None, map(self.file, self._weights_at_hand() or _WEIGHTS)), None)
        if found is None:
            raise UserError(
                f"--model {self.name} has no weights: neither model.safetensors nor pytorch_model.bin. To train its "
                "architecture from random ones, give --no-pretrained."
            )
        if found.suffix != ".json":
            return [found]

        weight_map = read_json(found).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise UserError(f"{found} lists no files. Download the model again.")
        files = []
        for file_name in sorted(set(map(str, weight_map.values()))):
            path = self.file(file_name) if re.fullmatch(r"\w[\w.-]*", file_name) else None
            if path is None:
                raise UserError(f"{found} lists {file_name}, which is not beside it. Download the model again.")
            files.append(path)
        return files

    def _download(self, file_name: str, revision: str | None) -> Path | None:
        return from_hub(names.hub_id(self.name)[0], file_name, revision, self.name)


def from_hub(repository: str, file_name: str, revision: str | None, model: str) -> Path | None:
    """A file in the hub's cache, fetched if it is not there; or None if `repository` has no such file."""
    import huggingface_hub  # it takes a while, and many runs need no hub
    from huggingface_hub import errors

    cached = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None:  # the cache has noted that there is no such file
        return None
    try:
        with slow_call(f"Fetching {file_name} of {repository}"):
            return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise UserError(
            f"--model {model}: the hub has no such model or revision, or it is private or gated. Check the "
            "name. If the model is gated, accept its terms on its page, and run `hf auth login`."
        ) from None
    except Exception as error:  # the hub's client also lets the errors of its HTTP library through
        raise UserError(
            f"--model {model}: {file_name} is not in the hub's cache, and cannot be fetched "
            f"({type(error).__name__}). Check the name and the network. For a machine without one, first run "
            f"`hf download {repository}` on another that shares its $HF_HOME, or give --model a folder with those "
            "files. --no-pretrained starts from random weights."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in the file `path`."""
    text = read_text(path, _MAX_JSON_BYTES, "model's config")
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Download the model again.") from None
    if not isinstance(contents, dict):
        raise UserError(f"{path} does not hold a JSON object. Download the model again.")
    return contents


def file_digest(files: Sequence[Path]) -> str:
    """One digest of the files' contents, wherever they lie."""
    hashes = []
    for path in files:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(*hashes)


def unreadable_weights(repository: Repository, error: Exception) -> UserError:
    """The message for a failure of safetensors or torch, which raise nearly anything on a damaged file."""
    return UserError(
        f"The weights in {repository.folder} are damaged, do not fit its config.json and --model-args, or hold "
        f"objects that dtrain will not unpickle ({type(error).__name__}: {str(error)[:150].strip()}). Leave out any "
        "--model-args that change the layers, or download the model again."
    )
