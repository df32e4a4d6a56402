"""What `--shard-optimizer` refuses, on any number of ranks. tests/distributed/test_big_models.py shards."""

import pytest
import torch
from support.big_models import conv_net, train

from dtrain.errors import UserError


@pytest.mark.parametrize("name", ["lamb", "timm/lookahead_adam"])
def test_an_optimizer_that_may_look_across_parameters_is_refused(name):
    with pytest.raises(UserError, match=r"--shard-optimizer cannot shard (Lamb|Lookahead)"):
        train(conv_net(), optimizer=name, lr=1e-3, shard_optimizer=True)


def test_the_callers_own_optimizer_is_refused_with_a_cure_that_works():
    model = conv_net()
    with pytest.raises(UserError, match="Pass a function"):
        train(model, {"optimizer": torch.optim.AdamW(model.parameters())}, shard_optimizer=True)
    function = {"optimizer": lambda groups, lr: torch.optim.AdamW(groups, lr)}
    assert train(model, function, shard_optimizer=True).status == "finished"
