"""`--shard-optimizer`: each rank keeps the optimizer's state for its own share of the parameters (ZeRO, stage 1).

DDP still gives every rank all the gradients, so clipping and the verdict on a non-finite step are as ever. Each rank
then updates only its *shard* of the parameters, and broadcasts the new values. The weights are those of plain DDP.

torch's `ZeroRedundancyOptimizer` divides the parameters and broadcasts them. Saving and loading are written here. Its
own `consolidate_state_dict` pickles every shard through every GPU, and its `load_state_dict` moves the step counts to
the CPU, where fused optimizers cannot use them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.optim.muon import Muon, NormalizedMuon
from dtrain.optim.skipping import step_if_finite

# These update each parameter from its own gradient and state alone. LAMB, for one, first takes the norm of them all.
_SHARDABLE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, Muon, NormalizedMuon),
)


def check_shardable(optimizer: Optimizer, is_the_callers: bool) -> None:
    """Refuse an optimizer whose shards might not add up to the whole. `is_the_callers` if it was passed in as it is."""
    if is_the_callers:
        raise UserError(
            "--shard-optimizer would leave the optimizer that you passed with a part of its parameters. Pass a "
            "function instead, as in optimizer=lambda groups, lr: torch.optim.AdamW(groups, lr)."
        )
    if type(optimizer) not in _SHARDABLE:
        raise UserError(
            f"--shard-optimizer cannot shard {type(optimizer).__name__}, whose update of one parameter may depend on "
            "the others. Leave it out, or give --optimizer adamw, sgd or muon."
        )
    dtypes = {str(parameter.dtype) for parameter in _parameters_of(optimizer)}
    if len(dtypes) > 1:
        raise UserError(
            f"--shard-optimizer needs parameters of one dtype, but they have {' and '.join(sorted(dtypes))}. Leave it "
            "out, or convert the model with .float()."
        )


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """Every rank must build one, and call its methods together. Its state dict is that of the plain optimizer.

    Args:
        plain: The optimizer of all parameters. It becomes `self.local`, the optimizer of this rank's shard.
        world: The ranks.
    """

    def __init__(self, plain: Optimizer, world: World) -> None:
        self.local = plain
        self._world = world
        groups = [dict(group) for group in plain.param_groups]
        super().__init__(groups, lambda own_groups: _Shard(plain, own_groups))  # type: ignore[arg-type]
        self._numbers = {parameter: number for number, parameter in enumerate(_parameters_of(self))}

    def state_dict(self, is_wanted: bool = True) -> dict[str, Any]:
        """The whole state, on the CPU. A rank that does not want it only hands over its part, and gets no moments."""
        own = {self._numbers[parameter]: entries for parameter, entries in self.local.state.items()}
        outline = {number: {name: _outline(value) for name, value in own[number].items()} for number in own}
        whole = {}
        for owner, of_owner in enumerate(self._world.all_gather(outline)):
            for number, entries in of_owner.items():
                for name, value in entries.items():
                    if isinstance(value, Tensor) and value.is_meta:
                        # One tensor at a time, so that a full device needs room for no more than that.
                        is_own = owner == self._world.rank
                        moment = own[number][name] if is_own else torch.empty_like(value, device=self._world.device)
                        dist.broadcast(moment, owner)
                        if is_wanted:
                            entries[name] = moment.cpu()
                if is_wanted:
                    whole[number] = entries
        return {"state": dict(sorted(whole.items())), "param_groups": Optimizer.state_dict(self)["param_groups"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of a whole state, which any number of ranks may have saved."""
        own = self.local.state_dict()
        numbers = [self._numbers[parameter] for parameter in _parameters_of(self.local)]
        moments = state_dict["state"]
        own["state"] = {place: moments[number] for place, number in enumerate(numbers) if number in moments}
        groups = zip(self.param_groups, own["param_groups"], state_dict["param_groups"], strict=True)
        for group, own_group, saved_group in groups:
            settings = {name: value for name, value in saved_group.items() if name != "params"}
            group.update(settings)
            own_group.update(settings)
        self.local.load_state_dict(own)


class _Shard:
    """The plain optimizer, cut down to this rank's `groups`, as ZeRO steps it.

    A non-finite step is skipped in here, so that every rank takes part in the broadcasts that follow in any case.
    """

    def __init__(self, optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
        self._optimizer = optimizer
        optimizer.param_groups = [dict(group) for group in groups]
        for parameter in optimizer.state.keys() - set(_parameters_of(optimizer)):
            del optimizer.state[parameter]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def step(self, is_finite: Tensor) -> None:
        step_if_finite(self._optimizer, is_finite)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _outline(value: Any) -> Any:
    """A moment's shape and layout without its values. A count is small enough to be sent as it is."""
    if not isinstance(value, Tensor):
        return value
    return torch.empty_like(value, device="meta") if value.ndim else value.cpu()
