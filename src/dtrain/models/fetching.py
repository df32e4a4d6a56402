"""Downloading published weights once for a job, and not once for each rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torchvision

from dtrain.config import Config
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models import hub
from dtrain.models.hub import names
from dtrain.models.hub.repository import Repository, from_hub
from dtrain.models.weights import published, timm_cfg
from dtrain.runtime.logs import slow_call


def fetch_weights(config: Config, world: World) -> None:
    """Every rank must call this. It puts the model's and the teacher's published weights into each node's cache.

    Rank 0 goes first. Where the nodes share their home folder, the others then find the files there.
    """
    wanted = [(config.model or "resnet18", names.pretrained_of(config))]
    if config.teacher and not Path(config.teacher).exists():
        wanted.append((config.teacher, True))
    wanted = [(name, variant) for name, variant in wanted if _is_published(name, variant)]
    if not world.any(bool(wanted)):
        return
    for is_my_turn in (world.rank == 0, world.rank > 0 and world.local_rank == 0):
        for name, variant in wanted if is_my_turn else ():
            _fetch(name, variant)
        world.barrier()


def _is_published(name: str, variant: bool | str) -> bool:
    is_file_or_run = isinstance(variant, str) and Path(variant).expanduser().exists()
    is_known = name.startswith(("hf/", "timm/")) or name in torchvision.models.list_models(torchvision.models)
    return bool(variant) and is_known and not is_file_or_run


def _fetch(name: str, variant: bool | str) -> None:
    if names.is_repository(name):
        hub.describe(name)
        Repository(name).weights_files()
        return
    weights = published(name, variant)
    if name.startswith("timm/"):
        if timm_weights_file(weights.name) is None:
            import timm

            with explain_failed_download(name), slow_call(f"Fetching {name}"):
                timm.create_model(weights.name, pretrained=True)
        return
    url = torchvision.models.get_model_weights(name)[weights.name].url
    with explain_failed_download(name), slow_call(f"Fetching {name}"):
        torch.hub.load_state_dict_from_url(url, progress=False, weights_only=True)


def timm_weights_file(name: str) -> Path | None:
    """The file of the weights that timm lists as `name`, fetched if need be. None if only timm can find them.

    timm itself would ask the hub for a newer upload at every start, from every rank.
    """
    source = timm_cfg(name)
    if not source.hf_hub_id or source.hf_hub_filename or source.file:
        return None
    repository, _, revision = source.hf_hub_id.partition("@")
    return from_hub(repository, "model.safetensors", revision or None, f"timm/{name}")


@contextmanager
def explain_failed_download(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot fetch the weights of {name} ({error}). Run the command once where there is a network, "
            "or give --pretrained a weights file. --no-pretrained starts from random weights."
        ) from error
