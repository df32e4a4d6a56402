"""Loading pretrained tensors into a model that may differ in its head, its channels or its size of image."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from dtrain.errors import UserError, abbreviate
from dtrain.models import position_embedding
from dtrain.models.head_and_stem import fit_channels, stem_of
from dtrain.models.prefixes import with_models_names
from dtrain.models.weights import Weights
from dtrain.runtime.logs import log

_NUMBER = re.compile(r"\d+")
_NUMBERED_BLOCK = re.compile(r"(|.*?\.)(\d+)\.")
# Either side may lack these: auxiliary heads, counters, and tables that a model works out for itself.
_WITHOUT_EFFECT = re.compile(
    r"^aux|(num_batches_tracked|n_averaged|total_ops|total_params|mask_token|attn_mask|position_ids"
    r"|relative_position_index|relative_coords_table)$",
    re.IGNORECASE,
)


def load_what_fits(
    model: nn.Module, weights: Weights, renewed: set[str], image_size: tuple[int, int], is_frozen: bool = False
) -> None:
    """Load the whole backbone of `weights` into the whole backbone of `model`, or refuse.

    Args:
        model: The model to load into.
        weights: Weights whose `state` is present.
        renewed: The names of a new head's parameters, which keep their initial values. With a new head, either side
            may have layers of its own around the backbone, such as a projection. Without one, the model is meant to
            be the very one that was trained.
        image_size: The (height, width) for which the model was built.
        is_frozen: Whether nothing but the head will be trained, so that no other layer may be random.
    """
    everything = model.state_dict()
    own = {name: tensor for name, tensor in everything.items() if isinstance(tensor, Tensor)}
    given = with_models_names(weights.state or {}, own, weights.name)
    _fit_stem(given, model, own, weights.is_bgr)
    given |= position_embedding.resampled(given, model, image_size, weights)

    misshapen = [name for name in own if name in given and given[name].shape != own[name].shape]
    fitting = {name: given[name] for name in own if name in given and name not in renewed and name not in misshapen}
    missing = [name for name in own if name not in fitting and name not in renewed and not _WITHOUT_EFFECT.search(name)]
    known = {*everything, *dict(model.named_buffers())}
    unused = [name for name in given if name not in known and not _WITHOUT_EFFECT.search(name)]

    lacking, surplus = missing, unused
    if renewed and sum(own[name].numel() for name in missing) < sum(tensor.numel() for tensor in fitting.values()):
        surplus = in_blocks_of(fitting, unused)
        lacking = in_blocks_of(fitting, missing) or _among(list(fitting), missing, list(own))
        if is_frozen and not lacking:
            lacking = [name for name in missing if own[name].ndim > 1]  # a new norm's values are not random
    _refuse_any(weights.name, [f"{name} {list(own[name].shape)}" for name in lacking], surplus)
    # What a module's `get_extra_state` returns need not be a tensor.
    extra_state = {name: given[name] for name in everything.keys() - own.keys() if name in given}
    model.load_state_dict(fitting | extra_state, strict=False)

    if renewed:
        new_head = [name for name in own if name in renewed or name in missing]
        replaced = f", in place of {abbreviate(unused)}" if unused else ""
        log.info(f"New head: {abbreviate(new_head)}{replaced}")


def check_same_blocks(model: nn.Module, published: nn.Module, name: str) -> None:
    """Refuse a `model` of another depth than the `published` one. With a new head, timm itself loads whatever fits."""
    own, theirs = model.state_dict().keys(), published.state_dict().keys()
    shared = own & theirs
    _refuse_any(name, in_blocks_of(shared, sorted(own - theirs)), in_blocks_of(shared, sorted(theirs - own)))


def _refuse_any(name: str, lacking: list[str], surplus: list[str]) -> None:
    faults = [f"it has nothing for {abbreviate(lacking, 3)}"] if lacking else []
    faults += [f"the model has no place for {abbreviate(surplus, 3)}"] if surplus else []
    if faults:
        raise UserError(
            f"{name} does not fit this model: {', and '.join(faults)}. Give the --model, --model-args, --image-size "
            "and --classes FILE that it was made with. `dtrain train --pretrained` gives it a head for other classes."
        )


def in_blocks_of(loaded: Collection[str], names: Iterable[str]) -> list[str]:
    """Those `names` that belong to numbered blocks of which a part is `loaded`.

    If `blocks.0.weight` is loaded, `blocks.7.weight` is such a name, and `decoder.blocks.0.weight` is not. In a series
    of several blocks, so is `blocks.0.scale`.
    """
    patterns = {_NUMBER.sub("#", name) for name in loaded}
    blocks = {block.groups() for block in map(_NUMBERED_BLOCK.match, loaded) if block}
    lengths = Counter(series for series, _ in blocks)

    def belongs(name: str) -> bool:
        block = _NUMBERED_BLOCK.match(name)
        return _NUMBER.sub("#", name) in patterns or (block is not None and lengths[block[1]] > 1)

    return list(filter(belongs, names))


def _among(loaded: list[str], names: list[str], order: list[str]) -> list[str]:
    """Those `names` that are in the module which holds all that is `loaded`, and come before the last of it."""
    module = os.path.commonpath([name.replace(".", "/") for name in loaded]).replace("/", ".")
    earlier = set(order[: order.index(loaded[-1])])
    return [name for name in names if name in earlier and name.startswith(module)]


def _fit_stem(given: dict[str, Tensor], model: nn.Module, own: Mapping[str, Tensor], is_bgr: bool) -> None:
    """Convert the first convolution's weight in `given` to the model's channels."""
    found = stem_of(model)
    if found is None:
        return
    stem_name, _ = found
    name = f"{stem_name}.weight"
    if name in given and given[name].ndim == 4:
        if is_bgr:
            given[name] = given[name].flip(1)
        channels = own[name].shape[1]
        if given[name].shape[1] != channels:
            given[name] = fit_channels(given[name], channels)
