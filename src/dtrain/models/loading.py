"""Loading pretrained tensors into a model that may differ in its head, its channels or its size of image."""

from collections.abc import Mapping

from torch import Tensor, nn

from dtrain.errors import UserError, abbreviate
from dtrain.models import position_embedding
from dtrain.models.head_and_stem import fit_channels, stem_of
from dtrain.models.prefixes import with_models_names
from dtrain.models.weights import Weights
from dtrain.runtime.logs import log


def load_what_fits(model: nn.Module, weights: Weights, renewed: set[str], image_size: tuple[int, int]) -> None:
    """Load each tensor whose name and shape match the model's, and log what was left out on either side.

    Args:
        model: The model to load into.
        weights: Weights whose `state` is present.
        renewed: The names of a new head's parameters, which keep their initial values. If there are none, the
            model is meant to be the very one that was trained, so all of its tensors must load.
        image_size: The (height, width) for which the model was built.

    Raises:
        UserError: If less than half of the model would load, or anything is missing while `renewed` is empty.
    """
    everything = model.state_dict()
    own = {name: tensor for name, tensor in everything.items() if isinstance(tensor, Tensor)}
    given = with_models_names(weights.state or {}, own, weights.name)
    _fit_stem(given, model, own)
    given |= position_embedding.resampled(given, model, image_size, weights)

    misshapen = [name for name in own if name in given and given[name].shape != own[name].shape]
    fitting = {name: given[name] for name in own if name in given and name not in renewed and name not in misshapen}
    # Older weights files lack batch norm's count of batches, which does not affect the output.
    missing = [name for name in own if name not in fitting and not name.endswith("num_batches_tracked")]
    new_head = [name for name in missing if name in renewed]
    not_loaded = [name for name in missing if name not in renewed]
    unused = [name for name in given if name not in everything]

    if not_loaded and not renewed:
        _refuse_another_head(weights, not_loaded, given, own)
    if not fitting or sum(own[name].numel() for name in not_loaded) > sum(own[name].numel() for name in fitting):
        instead = f", and has {abbreviate(unused, 3)}" if unused else ""
        raise UserError(
            f"{weights.name} does not fit this model: it lacks {abbreviate(missing)}{instead}. "
            "Check --model and --model-args."
        )
    positions = [name for name in misshapen if position_embedding.depends_on_size(name)]
    if positions:
        raise UserError(
            f"{weights.name} is for another size of image, and dtrain cannot resample its {abbreviate(positions, 2)}. "
            "Give the --image-size that it was trained with."
        )
    if not_loaded and not renewed:
        raise UserError(
            f"{weights.name} has nothing that fits {abbreviate(not_loaded)}. Check --model and --num-classes."
        )
    # What a module's `get_extra_state` returns need not be a tensor.
    extra_state = {name: given[name] for name in everything.keys() - own.keys() if name in given}
    model.load_state_dict(fitting | extra_state, strict=False)

    if new_head:
        log.info(f"New head: {abbreviate(new_head)}")
    if not_loaded:
        log.warning(f"Not loaded from {weights.name}, and left as initialised: {abbreviate(not_loaded, 10)}")
    if unused:
        log.warning(f"In {weights.name} but not in the model: {abbreviate(unused, 10)}")


def _refuse_another_head(
    weights: Weights, not_loaded: list[str], given: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> None:
    """Explain the case in which all that keeps the weights from loading is their number of outputs."""
    widths = set()
    for name in not_loaded:
        if name not in given or given[name].shape[1:] != own[name].shape[1:]:
            return
        widths.add((given[name].shape[:1], own[name].shape[:1]))
    if len(widths) == 1:
        ((theirs, ours),) = widths
        raise UserError(
            f"The head of {weights.name} has its own {theirs.numel()} classes, and this model has {ours.numel()}. "
            "Give --classes FILE with the head's classes in order, a name a line, or --num-classes if the labels are "
            "the head's own numbers; or fine-tune with `dtrain train --pretrained`."
        )


def _fit_stem(given: dict[str, Tensor], model: nn.Module, own: Mapping[str, Tensor]) -> None:
    """Convert the first convolution's weight in `given` if the model takes another number of channels."""
    found = stem_of(model)
    if found is None:
        return
    stem_name, _ = found
    name = f"{stem_name}.weight"
    if name in given and given[name].ndim == 4:
        channels = own[name].shape[1]
        if given[name].shape[1] != channels:
            given[name] = fit_channels(given[name], channels)
